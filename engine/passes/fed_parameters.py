"""Decomposes a node whose parameters have become inputs, as in a step or a pair: tract and MNN need constants."""

from engine.ir.definitions import DEQUANTIZING
from engine.ir.graph import Graph, Node, nodes_with
from engine.ir.model import Model
from engine.ir.types import UINT8
from engine.passes.legalize import legalize

_OPERATORS = frozenset({"BatchNormalization", "DequantizeLinear"})


def decompose_fed_parameters(model: Model, root: Graph) -> Graph:
    """One that the model itself feeds stays as it is."""
    if not (candidates := [node for node in nodes_with(_OPERATORS, root.nodes) if _may_go(node, root)]):
        return root
    source = model.source.graph
    declared = {entry.name for entry in source.input}.difference(tensor.name for tensor in source.initializer)
    fed = set(root.inputs) - declared
    for node in root.nodes:
        if not fed.isdisjoint(node.inputs):
            fed.update(filter(None, node.outputs))
    chosen = {node for node in candidates if not fed.isdisjoint(node.inputs[1:])}
    return legalize(model, root, lambda node: node not in chosen) if chosen else root


def _may_go(node: Node, graph: Graph) -> bool:
    """A normalization that is not in training mode, or the end of our own unpacking of a weight."""
    if node.op not in DEQUANTIZING:
        return not node.attributes.get("training_mode")
    is_ours = node.proto is None and not node.recomputed
    return is_ours and graph.types[node.inputs[0]].dtype == UINT8 and not node.attributes.get("block_size")
