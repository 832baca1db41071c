"""Quantized activations. The oracle is the same model without rounding, at inputs that need none."""

import numpy as np
import pytest
from onnx import TensorProto

from engine.errors import Refused
from tests.support.gradients import (
    STRATEGIES,
    assert_close,
    autodiff,
    finite_differences,
    parse,
    random_seeds,
    run,
    run_pair,
)

WEIGHTS = """<float s = {0.125}, uint8 z = {100}, float out = {0.015625}, int8[2,2] w = {3, -1, 2, 5}, int8 wz = {1},
    float[2] ws = {0.125, 0.25}, int8[2] wzs = {1, -2}, int8[2] same = {1, 1},
    float[2,2] real = {0.25, 0.25, 0.125, 1.75},
    int8[2,1,2] k = {3, -1, 2, 5}, int32[2] kb = {4, -2}, float[2] shift = {0.0625, -0.0625},
    float[2,1,2] centered = {2, -2, 1, 4}, float[2,1,2] kernel = {0.25, -0.25, 0.25, 1},
    float[2,2] less = {2, -2, 1, 4}>"""

PAIRS = {
    "QuantizeLinear": ("q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)", "y = Identity(x)"),
    "MatMulInteger": (
        "q = QuantizeLinear(x, s, z)  p = MatMulInteger(q, w, z, wz)  f = Cast <to = 1> (p)  y = Mul(f, s)",
        "y = MatMul(x, less)",
    ),
    "DynamicQuantizeLinear": (
        "q, t, u = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, u, wz)  f = Cast <to = 1> (p)  y = Mul(f, t)",
        "y = MatMul(x, less)",
    ),
    "QLinearMatMul": (
        "q = QuantizeLinear(x, s, z)  p = QLinearMatMul(q, s, z, w, ws, wzs, out, z)  y = DequantizeLinear(p, out, z)",
        "y = MatMul(x, real)",
    ),
    "ConvInteger": (
        "q = QuantizeLinear(x, s, z)  p = ConvInteger <pads = [1, 0]> (q, k, z, wz)"
        "  f = Cast <to = 1> (p)  y = Mul(f, s)",
        "y = Conv <pads = [1, 0]> (x, centered)",
    ),
    "QLinearConv": (
        "q = QuantizeLinear(x, s, z)  p = QLinearConv <pads = [0, 1]> (q, s, z, k, ws, same, out, z, kb)"
        "  y = DequantizeLinear(p, out, z)",
        "y = Conv <pads = [0, 1]> (x, kernel, shift)",
    ),
}
X = np.array([[[0.25, -0.375]], [[0.125, 0.5]], [[-0.25, 0.0]]], np.float32)


def model_of(body):
    return parse(f"g (float[N,1,2] x) => (float[] y) {WEIGHTS} {{ {body} }}")


@pytest.mark.parametrize(("quantized", "exact"), PAIRS.values(), ids=PAIRS)
def test_the_gradient_is_that_of_the_float_model(quantized, exact):
    seeds = random_seeds(run(model_of(exact), {"x": X}))
    expected = finite_differences(model_of(exact), {"x": X}, seeds, ["x"])
    for strategy in STRATEGIES:
        reply = autodiff(model_of(quantized), gradsRequired=["x"], straightThrough=True, stitchStrategy=strategy)
        assert_close(run_pair(reply, {"x": X}, seeds, optimize=False)[1], expected, 1e-3)


@pytest.mark.parametrize("op", PAIRS)
def test_without_the_option_it_is_refused_even_beside_a_float_path(op):
    model = model_of(PAIRS[op][0].replace("y = ", "r = ") + "  a = ReduceSum(r)  y = Add(a, x)")
    with pytest.raises(Refused, match=f"{op} .*straightThrough"):
        autodiff(model, gradsRequired=["x"])


@pytest.mark.parametrize(("dtype", "lowest", "highest"), [("int8", -128, 127), ("uint8", 0, 255), ("int4", -8, 7)])
def test_saturated_elements_pass_nothing_and_the_scale_learns(dtype, lowest, highest):
    """The scale's gradient is that of learned step size quantization."""
    text = f"""g (float[N,2] x, float[2] s) => (float[N,2] y) {{ n = Constant <value_ints = [1, 2]> ()
        z = Cast <to = {getattr(TensorProto, dtype.upper())}> (n)
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }}"""
    scale, zero = np.array([0.5, 0.25], np.float32), np.array([1, 2])
    level = np.array([lowest - 3, lowest - 0.7, lowest - 0.3, 2.2, highest + 0.3, highest + 0.7])[:, None]
    feeds = {"x": ((level - zero) * scale).astype(np.float32), "s": scale}
    reply = autodiff(
        parse(text, opset=21), gradsRequired=["x", "s"], straightThrough=True, stitchStrategy="RecomputeMinimal"
    )
    _, gradients = run_pair(reply, feeds, {"y": np.ones((6, 2), np.float32)}, optimize=False)
    inside = np.array([0, 0, 1, 1, 1, 0])[:, None] * np.ones(2)
    per_element = np.clip(level.round(), lowest, highest) - zero - inside * (level - zero)
    assert_close(gradients, {"x": inside, "s": per_element.sum(0)}, 1e-4)
