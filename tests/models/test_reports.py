"""Small models, each after a fault reported in another tool, against PyTorch's gradients in double precision."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.gradients import STRATEGIES, assert_valid, autodiff, run_pair

REPORTS = json.loads((Path(__file__).parents[1] / "cases/reports.json").read_text())


def arrays(tensors):
    return {name: np.array(t["values"], t["dtype"]).reshape(t["shape"]) for name, t in tensors.items()}


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report["name"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gradients_are_pytorchs(report, strategy):
    options = {"gradsRequired": report["gradsRequired"], "gradsProvided": list(report["seeds"])}
    reply = autodiff(report["model"], stitchStrategy=strategy, **options | report.get("options", {}))
    assert_valid(reply["fwdGraph"])
    assert_valid(reply["bwdGraph"])
    _, gradients = run_pair(reply, arrays(report["inputs"]), arrays(report["seeds"]))
    for name, expected in arrays(report["expected"]).items():
        margin = 1e-5 * np.median(np.abs(expected))
        np.testing.assert_allclose(gradients[name], expected, rtol=2e-4, atol=margin, strict=True, err_msg=name)
