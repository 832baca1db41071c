"""Keeps ONNX Runtime from repeating a DequantizeLinear behind the reshapes, slices and MaxPools of its result.

It crashes if a branch or body reads such a view. From opset 21 it also refuses the graph if the codes are int8 and
anything but a QuantizeLinear reads one, as a gradient does. A Sum of one term stops it, and no optimizer drops that.
"""

from engine.build.editor import Editor, rewrite
from engine.build.value import Value, named, op
from engine.ir.definitions import ARITHMETIC, DEQUANTIZING, PICKING, ROUNDING
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.ir.types import INT8, QUANTIZED_TYPES

TYPED_CODES_OPSET = 21


def shield_dequantized(model: Model, root: Graph) -> Graph:
    if QUANTIZED_TYPES.isdisjoint(model.inference.dtypes):
        return root
    risky = {node for graph in root.family() for node in _risky_views(graph, model.opset >= TYPED_CODES_OPSET)}
    return rewrite(model, root, lambda node, _: node in risky, _behind_a_sum) if risky else root


def _risky_views(graph: Graph, types_codes: bool) -> set[Node]:
    """The first node of each chain of views that would end badly."""
    codes: dict[str, int] = {}
    firsts: dict[str, Node] = {}
    captured, read = set[str](), set(graph.outputs)
    for node in graph.nodes:
        source = node.inputs[0] if node.inputs else ""
        if node.op in DEQUANTIZING and _is_repeated(node, graph):
            codes[node.outputs[0]] = graph.types[source].dtype
        elif (kept := _unchanged_input(node, graph)) in codes:
            codes[node.outputs[0]] = codes[kept]
        elif kept in firsts:
            firsts[node.outputs[0]] = firsts[kept]
        elif (node.op in PICKING or node.op == "MaxPool") and (source in codes or source in firsts):
            firsts[node.outputs[0]] = firsts.get(source, node)
        elif node.op not in ROUNDING:
            read.update(node.inputs)
            captured.update(node.inputs[len(node.own_inputs) :] if node.graphs else ())
    return {
        first
        for name, first in firsts.items()
        if name in captured or (name in read and types_codes and codes[first.inputs[0]] == INT8)
    }


def _is_repeated(node: Node, graph: Graph) -> bool:
    """Only one with a single scale is, and not that of a stored weight."""
    has_one_scale = len(node.inputs) > 1 and graph.types[node.inputs[1]].shape in ((), (1,))
    return has_one_scale and node.inputs[0] not in graph.initializers


def _unchanged_input(node: Node, graph: Graph) -> str:
    """That of a node which the optimizer may drop first, such as a product with 1."""
    others = [name for name in node.inputs if graph.types[name].value not in ((0,), (1,))]
    return others[0] if node.op in ARITHMETIC and len(others) == len(node.inputs) - 1 == 1 else ""


def _behind_a_sum(editor: Editor, node: Node) -> list[Value]:
    editor.keep(node.changed(inputs=(op.Sum(named(node.inputs[0])).name, *node.inputs[1:])))
    return []
