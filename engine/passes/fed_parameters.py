"""Rewrites a node whose parameters have become inputs, as in a step or a pair, if some runtime needs them constant.

tract and MNN refuse such nodes. OpenVINO refuses fed zero points, and pads with 0 in place of a fed value.
"""

from functools import cache

from engine.build.editor import Editor, rewrite
from engine.build.tensors import full, reshape, shape_of
from engine.build.value import Value, op
from engine.ir.definitions import DEFINITIONS, DEQUANTIZING, PRODUCT
from engine.ir.graph import Graph, Node, nodes_with
from engine.ir.model import Model
from engine.ir.types import FLOAT, UINT8
from engine.passes.legalize import legalize


def rewrite_fed_parameters(model: Model, root: Graph) -> Graph:
    """A node whose parameters the model itself feeds stays as it is."""
    once = _rewritten(model, root)
    return root if once is root else _rewritten(model, once)  # An unpacked weight's dequantization has some too.


def _rewritten(model: Model, root: Graph) -> Graph:
    candidates = [node for node in nodes_with(operators_with_parameters(), root.nodes) if _may_go(node, root)]
    if not candidates:
        return root
    fed = set(root.inputs) - model.posted_inputs
    for node in root.nodes:
        if not fed.isdisjoint(node.inputs):
            fed.update(filter(None, node.outputs))

    def stays(node: Node) -> bool:
        # A product whose packed weight is fed too is not being trained, and is far quicker as it is.
        return fed.isdisjoint(_parameters(node)) or (node.op in PRODUCT and node.inputs[1] in fed)

    if not (chosen := {node for node in candidates if not stays(node)}):
        return root
    root = rewrite(model, root, lambda node, _: node.op == "Pad" and node in chosen, _filled_afterwards)
    return legalize(model, root, lambda node: node not in chosen)


@cache
def operators_with_parameters() -> set[str]:
    return {name for name, definition in DEFINITIONS.items() if definition.parameters}


def _parameters(node: Node) -> list[str]:
    return [node.inputs[at] for at in DEFINITIONS[node.op].parameters if at < len(node.inputs)]


def _may_go(node: Node, graph: Graph) -> bool:
    """No normalization that is in training mode, and no dequantization but the end of our own unpacking of a weight."""
    if node.op not in DEQUANTIZING:
        return any(_parameters(node)) and not node.attributes.get("training_mode")
    is_ours = node.proto is None and not node.recomputed
    return is_ours and graph.types[node.inputs[0]].dtype == UINT8 and not node.attributes.get("block_size")


def _filled_afterwards(editor: Editor, node: Node) -> Value:
    x, pads, fill, axes = (*editor.inputs_of(node), None)[:4]
    assert x and fill
    inside, padded = (op.Pad(part, pads, None, axes, **node.attributes) for part in (full(shape_of(x), 1, FLOAT), x))
    return op.Where(inside > 0, padded, reshape(fill, ()))
