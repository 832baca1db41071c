"""What quantizers and float16 converters make of a model. The plain forms of some crash ONNX Runtime."""

import numpy as np
import pytest

from tests.support.gradients import assert_close, autodiff, finite_differences, run, run_pair
from tests.training.runs import compile_step, train, tuned, with_weights

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def joint_gradient(model, feeds, seed, **options):
    joint = autodiff(model, gradsRequired=["x"], include=["jointGraph"], **options)["jointGraph"]
    return run(joint, feeds | {"Gradient___y": seed})["Gradient___x"]


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_a_recurrent_layer_in_float16_behind_a_transpose(target):
    text = """g ({0}[T,3,2] x) => ({0}[3,1,T,2] y) {{
      t = Transpose <perm = [1, 0, 2]> (x)  y = RNN <hidden_size = 2> (t, w, r) }}"""
    x, seed, w, r = normal(2, 3, 2), normal(3, 1, 2, 2), normal(1, 2, 2), normal(1, 2, 2)
    expected = finite_differences(with_weights(text.format("float"), w=w, r=r), {"x": x}, {"y": seed}, ["x"])
    halves = with_weights(text.format("float16"), w=w.astype(np.float16), r=r.astype(np.float16))
    gradient = joint_gradient(halves, {"x": x.astype(np.float16)}, seed.astype(np.float16), target=target)
    np.testing.assert_allclose(gradient, expected["x"], atol=0.03)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_a_recurrent_layer_behind_a_dequantized_weight(target):
    text = """g (float[T,1,2] x, float[1,2,2] r) => (float[T,1,1,2] y) {
      q = QuantizeLinear(r, scale, zero)  d = DequantizeLinear(q, scale, zero)  y = RNN <hidden_size = 2> (x, w, d) }"""
    model = with_weights(text, w=normal(1, 2, 2), scale=np.float32(0.1), zero=np.int8(0))
    feeds, seed = {"x": normal(3, 1, 2), "r": normal(1, 2, 2)}, normal(3, 1, 1, 2)
    expected = finite_differences(model, feeds, {"y": seed}, ["x"])
    assert_close({"x": joint_gradient(model, feeds, seed, target=target)}, expected, 1e-2)


def test_resizing_a_quantized_tensor_has_the_gradient_of_resizing_floats():
    head, resize = "g (float[1,1,2,3] x) => (float[1,1,4,6] y) ", 'Resize <mode = "linear"> ({}, , scales)'
    steps = f"q = QuantizeLinear(x, s, z)  r = {resize.format('q')}  y = DequantizeLinear(r, s, z)"
    arrays = {"scales": np.array([1, 1, 2, 2], np.float32), "s": np.float32(0.05), "z": np.uint8(128)}
    feeds, seeds = {"x": normal(1, 1, 2, 3)}, {"y": normal(1, 1, 4, 6)}
    reply = autodiff(with_weights(f"{head} {{ {steps} }}", **arrays), gradsRequired=["x"], straightThrough=True)
    floats = with_weights(f"{head} {{ y = {resize.format('x')} }}", **arrays)
    assert_close(run_pair(reply, feeds, seeds)[1], finite_differences(floats, feeds, seeds, ["x"]), 1e-2)


def test_scales_behind_a_cast_are_no_weight():
    text = """g (float[1,1,2,3] x) => (float[1,1,?,?] y) {
      y = Resize <mode = "linear"> (x, , wide)  wide = Cast <to = 1> (scales) }"""
    model = with_weights(text, scales=np.array([1, 1, 2, 2], np.float16))
    feeds, seeds = {"x": normal(1, 1, 2, 3)}, {"y": normal(1, 1, 4, 6)}
    gradients = run_pair(autodiff(model, target="static"), feeds, seeds)[1]
    assert_close(gradients, finite_differences(model, feeds, seeds, ["x"]), 1e-2)


def test_an_adapter_stays_beside_a_float_weight_that_is_quantized_on_its_way():
    text = """g (float[N,4] x) => (float[N,3] y) {
      q = QuantizeLinear("fc.weight", s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(x, d) }"""
    weight, x = normal(4, 3), normal(5, 4)
    model = with_weights(text, **{"fc.weight": weight}, s=np.float32(0.5), z=np.int8(0))
    reply = compile_step(model, None, adapters={"modules": ["*fc*"], "rank": 2, "alpha": 2})
    losses, state = train(reply, [{"x": x, reply["targetInput"]: normal(5, 3)}] * 3)
    expected = x @ (np.round(weight * 2) / 2 + state["fc.lora_A"] @ state["fc.lora_B"])
    assert state["fc.lora_B"].any() and losses[-1] != losses[0]
    np.testing.assert_allclose(run(tuned(model, state), {"x": x}, optimize=False)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("product", ["y = MatMul(d, w)", "e = Mul(one, d)  y = MatMul(e, w)"])
@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "static"])
def test_a_step_on_signed_activations_of_opset_21(target, product):
    text = f"""g (float[2,3,2] x) => (float[2,3,2] y) {{
      one = Constant <value = float {{1}}> ()
      q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  {product} }}"""
    x, w, wanted = normal(2, 3, 2), normal(2, 2), normal(2, 3, 2)
    reply = compile_step(with_weights(text, w=w, s=np.float32(0.25), z=np.int8(0)), ["w"], target=target)
    _, state = train(reply, [{"x": x, reply["targetInput"]: wanted}])
    rows = np.round(x * 4).reshape(6, 2) / 4
    np.testing.assert_allclose(state["w"], w - 0.1 * rows.T @ (rows @ w - wanted.reshape(6, 2)) / 6, atol=1e-5)
