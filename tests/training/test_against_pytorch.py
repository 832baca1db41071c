"""Twenty steps, against what torch.optim gave. benchmarks.training.optimizers writes the fixtures."""

import numpy as np
import onnx
import pytest

from engine.limits import Limits
from engine.training.write_back import write_back
from tests.support.gradients import run as run_model
from tests.training.runs import FIXTURES, RUNS, repeat


@pytest.mark.parametrize("name", RUNS)
def test_twenty_steps_follow_pytorch(name):
    run, stored = RUNS[name], dict(np.load(FIXTURES / f"{name}.npz"))
    losses, state = repeat(run, stored)
    np.testing.assert_allclose(losses, stored["losses"], atol=1e-5)

    model = onnx.load(FIXTURES / f"{run.model}.onnx")
    write_back(model, state, Limits())
    onnx.checker.check_model(model, full_check=True)
    for tensor in model.graph.initializer:
        # The exporter's made-up names aside, every weight and statistic, frozen or not, is as PyTorch's.
        if tensor.name in stored:
            np.testing.assert_allclose(onnx.numpy_helper.to_array(tensor), stored[tensor.name], atol=1e-5)
    np.testing.assert_allclose(run_model(model, {"x": stored["x"][0]})["y"], stored["y"], atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_step_is_standard_onnx(name):
    step = RUNS[name].compile()["stepGraph"]
    onnx.checker.check_model(step, full_check=True)
    assert {node.domain for node in step.graph.node} == {""}
