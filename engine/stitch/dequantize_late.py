"""Keeps a runtime from dequantizing every weight at the start of a backward graph.

ONNX Runtime runs a node as soon as it likes, and would hold the whole float model at once. So each scale
has an empty sum added to it, taken from the gradient that has been computed last.
"""

from engine.ir.attributes import shared_attributes
from engine.ir.backward import Backward
from engine.ir.dims import product
from engine.ir.graph import Node, ops_of
from engine.ir.model import Model
from engine.ir.types import FLOAT, FLOAT16, INT64, Type

SMALLEST = 2**16
"""In elements: below this, the order is not worth the added nodes."""


def dequantize_late(model: Model, backward: Backward) -> None:
    graph = backward.graph
    if "DequantizeLinear" not in ops_of(graph.nodes):
        return
    types = graph.types
    nodes: list[Node] = []
    provided = [name for name, connection in zip(graph.inputs, backward.inputs) if connection.is_gradient]
    flowing, latest = set(provided), next((name for name in provided if _is_float_array(types[name])), "")

    def emit(op: str, inputs: tuple[str, ...], known: Type, **attributes: object) -> str:
        types[name := model.new_name("wait")] = known
        nodes.append(Node(op, inputs, (name,), shared_attributes(**attributes)))
        return name

    def delayed(scale: str) -> str:
        known, dtype = types[latest], types[scale].dtype
        start = emit("Constant", (), Type(INT64, (1,), (0,)), value_ints=(0,))
        empty = emit("Slice", (latest, start, start), Type(known.dtype, (0, *(known.shape or ())[1:])))
        zero = emit("ReduceSum", (empty,), Type(known.dtype, ()), keepdims=0)
        return emit("Add", (scale, emit("Cast", (zero,), Type(dtype, ()), to=dtype)), types[scale].plain)

    for node in graph.nodes:
        if not flowing.isdisjoint(node.inputs):
            results = [name for name in node.outputs if _is_float_array(types[name])]
            flowing.update(results)
            latest = results[0] if results else latest
        elif latest and node.op == "DequantizeLinear" and _is_large(types[node.outputs[0]]):
            node = node.renamed({node.inputs[1]: delayed(node.inputs[1])}) if _is_float(types[node.inputs[1]]) else node
        nodes.append(node)
    graph.nodes = nodes


def _is_float(known: Type) -> bool:
    return known.dtype in (FLOAT, FLOAT16) and not known.container


def _is_float_array(known: Type) -> bool:
    return _is_float(known) and bool(known.shape)


def _is_large(known: Type) -> bool:
    return isinstance(size := product(known.shape or ()), int) and size >= SMALLEST
