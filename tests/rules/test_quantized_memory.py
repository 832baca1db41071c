"""A weight is unpacked only once the gradient has reached its layer, so the float model is never held whole."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.support.gradients import assert_close, assert_valid, autodiff, parse, run, run_pair

WIDTH = 256
LAYERS = {
    "DequantizeLinear": ("d = DequantizeLinear(w, s)  y = MatMul(x, d)", (WIDTH, WIDTH), (WIDTH,)),
    "BitShift": (
        f"y = com.microsoft.MatMulNBits <K = {WIDTH}, N = {WIDTH}, block_size = 32> (x, w, s)",
        (WIDTH, 8, 16),
        (WIDTH, 8),
    ),
}


@pytest.mark.parametrize("unpacking", LAYERS)
def test_unpacking_waits_for_the_gradient(unpacking):
    body, packed, scales = LAYERS[unpacking]
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    model, rng = (
        parse(f"{header} g (float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) {{ {body} }}"),
        np.random.default_rng(0),
    )
    model.graph.initializer.append(numpy_helper.from_array(rng.integers(0, 256, packed, np.uint8), "w"))
    model.graph.initializer.append(numpy_helper.from_array(rng.random(scales, np.float32), "s"))
    reply = autodiff(model)
    assert_valid(reply["bwdGraph"])

    later = {"Gradient___y"}
    for node in reply["bwdGraph"].graph.node:
        if node.op_type != "Shape" and later.intersection(node.input):
            later.update(node.output)
    assert {node.output[0] in later for node in reply["bwdGraph"].graph.node if node.op_type == unpacking} == {True}

    feeds = {"x": np.eye(WIDTH, dtype=np.float32)}
    weight = run(model, feeds, optimize=False)["y"]
    assert_close(run_pair(reply, feeds, {"y": feeds["x"]})[1], {"x": weight.T}, 1e-5)
