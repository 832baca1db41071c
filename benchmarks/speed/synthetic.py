"""A residual network of any length, for the smallest and the largest graphs."""

import onnx
from onnx import helper

NODES_A_BLOCK = 10
WIDTH = 16


def residual_network(nodes: int) -> bytes:
    """Blocks of a normalization, a gated layer and a mixing layer, each with weights of its own as inputs."""
    shapes = {"x0": ["batch", WIDTH]}
    body = []
    blocks = nodes // NODES_A_BLOCK
    for i in range(blocks):
        shapes |= {
            f"scale{i}": [WIDTH],
            f"bias{i}": [WIDTH],
            f"w{i}": [WIDTH, WIDTH],
            f"v{i}": [WIDTH, WIDTH],
        }
        body += [
            helper.make_node("LayerNormalization", [f"x{i}", f"scale{i}"], [f"normal{i}"]),
            helper.make_node("MatMul", [f"normal{i}", f"w{i}"], [f"product{i}"]),
            helper.make_node("Add", [f"product{i}", f"bias{i}"], [f"linear{i}"]),
            helper.make_node("Sigmoid", [f"linear{i}"], [f"gate{i}"]),
            helper.make_node("Mul", [f"linear{i}", f"gate{i}"], [f"gated{i}"]),
            helper.make_node("Softmax", [f"gated{i}"], [f"shares{i}"]),
            helper.make_node("Transpose", [f"v{i}"], [f"mixer{i}"]),
            helper.make_node("MatMul", [f"shares{i}", f"mixer{i}"], [f"mixed{i}"]),
            helper.make_node("Tanh", [f"mixed{i}"], [f"update{i}"]),
            helper.make_node("Add", [f"x{i}", f"update{i}"], [f"x{i + 1}"]),
        ]
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shapes[name]) for name in shapes]
    output = helper.make_tensor_value_info(f"x{blocks}", onnx.TensorProto.FLOAT, shapes["x0"])
    graph = helper.make_graph(body, "main", inputs, [output])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9).SerializeToString()
