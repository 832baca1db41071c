"""What finite differences on one node cannot show of Dropout and BatchNormalization."""

import numpy as np
import pytest

from tests.support.gradients import STRATEGIES, assert_close, autodiff, check_gradients, run_pair

rng = np.random.default_rng(0)

DROPOUT = "g (float[N,8] x, float ratio, bool training) => (float[N,8] y) { y = Dropout(x, ratio, training) }"

# ONNX Runtime updates the running statistics in place, so they are made anew for each run.
BATCH_NORM = """g (float[N,2,3] x, float[2] scale, float[2] bias, float[2] m, float[2] v)
    => (float[N,2,3] y, float[2] next_mean, float[2] next_var) {
    mean = Neg(m)
    var = Exp(v)
    y, next_mean, next_var = BatchNormalization <training_mode = 1, momentum = 0.6> (x, scale, bias, mean, var)
}"""


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("training", [True, False])
def test_dropout_whose_settings_come_at_run_time(strategy, training):
    x, seed = rng.uniform(1, 2, (2, 30, 8)).astype(np.float32)
    feeds = {"x": x, "ratio": np.array(0.3, np.float32), "training": np.array(training)}
    outputs, gradients = run_pair(autodiff(DROPOUT, stitchStrategy=strategy), feeds, {"y": seed})
    assert outputs["y"].all() != training
    assert_close(gradients, {"x": seed * outputs["y"] / x}, 1e-6)


def test_gradients_through_the_running_statistics():
    shapes = {"x": (3, 2, 3), "scale": 2, "bias": 2, "m": 2, "v": 2}
    check_gradients(BATCH_NORM, {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()})


def test_running_statistics_are_not_trained_by_default():
    model = """g (float[N,2] x, float[2] scale, float[2] bias, float[2] mean, float[2] var) => (float[N,2] y)
        { y = BatchNormalization(x, scale, bias, mean, var) }"""
    assert [entry["fwdId"] for entry in autodiff(model)["bwdGraphInfo"]["expectedOutputs"]] == ["x", "scale", "bias"]
