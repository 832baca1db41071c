"""Rewrites a node whose parameters have become inputs, as in a step or a pair, if some runtime needs them constant.

tract and MNN refuse such nodes. OpenVINO refuses fed zero points, and pads with 0 in place of a fed value.
"""

from engine.build.editor import Editor, rewrite
from engine.build.tensors import full, reshape, shape_of
from engine.build.value import Value, op
from engine.ir.definitions import DEQUANTIZING
from engine.ir.graph import Graph, Node, nodes_with
from engine.ir.model import Model
from engine.ir.types import FLOAT, UINT8
from engine.passes.legalize import legalize

_N_BITS = "com.microsoft::MatMulNBits"
_PARAMETERS = {
    "BatchNormalization": slice(1, 5),
    "DequantizeLinear": slice(1, 3),
    "Pad": slice(2, 3),
    "STFT": slice(2, 3),
    _N_BITS: slice(2, 4),
}
"""Where they stand among each operator's inputs."""


def rewrite_fed_parameters(model: Model, root: Graph) -> Graph:
    """A node whose parameters the model itself feeds stays as it is."""
    if not (candidates := [node for node in nodes_with(_PARAMETERS, root.nodes) if _may_go(node, root)]):
        return root
    fed = set(root.inputs) - model.posted_inputs
    for node in root.nodes:
        if not fed.isdisjoint(node.inputs):
            fed.update(filter(None, node.outputs))

    def stays(node: Node) -> bool:
        # A product whose packed weight is fed too is not being trained, and is far quicker as it is.
        return fed.isdisjoint(node.inputs[_PARAMETERS[node.op]]) or (node.op == _N_BITS and node.inputs[1] in fed)

    if not (chosen := {node for node in candidates if not stays(node)}):
        return root
    result = rewrite(model, root, lambda node, _: node.op == "Pad" and node in chosen, _filled_afterwards)
    result = legalize(model, result, lambda node: node not in chosen)
    return root if result is root else rewrite_fed_parameters(model, result)  # A decomposition may hold more.


def _may_go(node: Node, graph: Graph) -> bool:
    """No normalization that is in training mode, and no dequantization but the end of our own unpacking of a weight."""
    if node.op not in DEQUANTIZING:
        return any(node.inputs[_PARAMETERS[node.op]]) and not node.attributes.get("training_mode")
    is_ours = node.proto is None and not node.recomputed
    return is_ours and graph.types[node.inputs[0]].dtype == UINT8 and not node.attributes.get("block_size")


def _filled_afterwards(editor: Editor, node: Node) -> Value:
    x, pads, fill, axes = (*editor.inputs_of(node), None)[:4]
    assert x and fill
    inside, padded = (op.Pad(part, pads, None, axes, **node.attributes) for part in (full(shape_of(x), 1, FLOAT), x))
    return op.Where(inside > 0, padded, reshape(fill, ()))
