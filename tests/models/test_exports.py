"""Tiny exports of real architectures against PyTorch's gradients. benchmarks/fixtures.py writes them."""

from pathlib import Path

import onnx
import pytest

from tests.models.running import STRATEGIES, Pair, Session, session_options
from tests.models.samples import Sample
from tests.support.gradients import autodiff

EXPORTS = sorted(Path(__file__).with_name("exports").glob("*.onnx"))
KEY_BIASES = ("key.bias", "k_proj.bias")

each_export = pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)


def differentiate(path, **options):
    return autodiff(onnx.load(path), **options)


def out_of_tolerance(sample, gradients):
    return {name: error for name, error in sample.errors(gradients).items() if error > 1}


@each_export
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_gradient_is_pytorchs(path, strategy):
    sample = Sample.load(path.with_suffix(".npz"))
    pair = Pair(differentiate(path, stitchStrategy=strategy))
    assert out_of_tolerance(sample, pair(sample.inputs, sample.seeds)) == {}


@each_export
def test_the_joint_graph_gives_them_too(path):
    sample = Sample.load(path.with_suffix(".npz"))
    joint = differentiate(path, gradsRequired=list(sample.gradients), include=["jointGraph"])["jointGraph"]
    onnx.checker.check_model(joint)
    session = Session(joint, session_options())
    _, *gradients = session(sample.inputs | {session.inputs[-1]: sample.seeds["output"]}).values()
    assert out_of_tolerance(sample, dict(zip(sample.gradients, gradients, strict=True))) == {}


@each_export
def test_the_comparison_notices_a_gradient_that_is_one_percent_off(path):
    sample = Sample.load(path.with_suffix(".npz"))
    noticed = out_of_tolerance(sample, {name: 1.01 * value for name, value in sample.gradients.items()})
    # Attention's key biases have no gradient to be off from.
    assert [name for name in sample.gradients if name not in noticed and not name.endswith(KEY_BIASES)] == []
