"""The opset 9 networks that come with the onnx package. Their weights are constants that they fill in themselves."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.gradients import assert_valid, autodiff, run_pair

MODELS = sorted(Path(onnx.__file__).with_name("backend").glob("test/data/light/*.onnx"))
SMALL_WEIGHTS = ("squeezenet", "shufflenet", "inception_v1")


def image_of(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    return next(entry.name for entry in model.graph.input if entry.name not in weights)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_they_differentiate_and_the_small_ones_run(path):
    model = onnx.load(path)
    image, output = image_of(model), model.graph.output[0]
    reply = autodiff(model, gradsRequired=[image])
    assert_valid(reply["fwdGraph"])
    assert_valid(reply["bwdGraph"])
    if path.stem.endswith(SMALL_WEIGHTS):
        x = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
        seed = np.ones([dim.dim_value for dim in output.type.tensor_type.shape.dim], np.float32)
        _, gradients = run_pair(reply, {image: x}, {output.name: seed})
        assert gradients[image].shape == x.shape
        assert np.isfinite(gradients[image]).all()
