"""A recomputed tensor need not equal the forward run's bit for bit.

ONNX Runtime folds BatchNorm into a convolution whose weights are built in, which it cannot do in a backward
graph, where they are inputs. A rule that finds winners by comparing a recomputed input with a saved output
then finds none. Networks that end in ReLU6 or in a maximum over points have exactly this shape.
"""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.models.running import STRATEGIES, Pair, Session, session_options
from tests.support.gradients import autodiff

MODEL = """
<ir_version: 9, opset_import: ["": 18]>
main (float[2, 3, 5] x) => (float y) {{
    zero = Constant <value_float = 0.0> ()
    six = Constant <value_float = 6.0> ()
    last = Constant <value_ints = [2]> ()
    filtered = Conv (x, w)
    h = BatchNormalization (filtered, scale, bias, mean, variance)
    {ending}
}}
"""
ENDINGS = {
    "Clip": "y = Clip (h, zero, six)",
    "Clip below": "y = Clip (h, zero)",
    "Max": "y = Max (h, zero)",
    "Min": "y = Min (h, six)",
    "ReduceMax": "y = ReduceMax (h, last)",
    "ReduceMin": "y = ReduceMin (h, last)",
    "GlobalMaxPool": "y = GlobalMaxPool (h)",
    "MaxPool": "y = MaxPool <kernel_shape = [2]> (h)",
    "ScatterElements": """
        shape = Shape (h)
        floor = ConstantOfShape (shape)
        first = Cast <to = 7> (floor)
        y = ScatterElements <axis = 2, reduction = "max"> (floor, first, h)
    """,
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("ending", ENDINGS)
def test_an_output_that_selects_from_a_fused_convolution(ending, strategy):
    random = np.random.default_rng(1)
    model = onnx.parser.parse_model(MODEL.format(ending=ENDINGS[ending]))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    weights = {name: random.uniform(0.5, 1.5, 4) for name in ("scale", "bias", "mean", "variance")}
    for name, value in (weights | {"w": random.normal(size=(4, 3, 1))}).items():
        model.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
    forward = Session(model, session_options())
    x, direction = random.normal(size=(2, 2, 3, 5)).astype(np.float32)
    above, below = (forward({"x": x + step * direction})["y"] for step in (1e-3, -1e-3))
    seed = random.normal(size=above.shape).astype(np.float32)

    gradient = Pair(autodiff(model, stitchStrategy=strategy, gradsRequired=["x"]))({"x": x}, {"y": seed})["x"]

    assert np.vdot(gradient, direction) == pytest.approx(np.vdot(above - below, seed) / 2e-3, abs=5e-3)
