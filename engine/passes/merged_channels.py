"""Keeps OpenVINO from scrambling an image that becomes a signal, as between a Conv of images and one of signals.

Where sizes are fixed, it takes three nodes for one change of layout: a Transpose that puts channels last, a Reshape
that merges them with an axis before, and a Transpose that puts that axis second. The result is wrong, without an error.
"""

from collections.abc import Mapping

from engine.build.editor import Editor, pruned, rewrite
from engine.build.tensors import reshape
from engine.build.value import Value, named, op
from engine.ir.definitions import RESHAPING
from engine.ir.dims import product
from engine.ir.graph import Graph, Node, nodes_with
from engine.ir.model import Model


def transpose_merged_channels(model: Model, root: Graph) -> Graph:
    """One Transpose of the image and a Reshape do the same."""
    found: dict[Node, tuple[str, list[int]]] = {}
    for graph in root.family():
        swaps = [node for node in nodes_with({"Transpose"}, graph.nodes) if node.attributes.get("perm") == (0, 2, 1)]
        swaps = [node for node in swaps if graph.types[node.outputs[0]].is_sized]
        producers = graph.producers() if swaps else {}
        found |= {node: direct for node in swaps if (direct := _direct(node, graph, producers))}

    def at_once(editor: Editor, node: Node) -> Value:
        image, order = found[node]
        return reshape(op.Transpose(named(image), perm=order), editor.graph.types[node.outputs[0]].shape or ())

    return pruned(rewrite(model, root, lambda node, _: node in found, at_once)) if found else root


def _direct(swap: Node, graph: Graph, producers: Mapping[str, Node]) -> tuple[str, list[int]] | None:
    """The image that `swap` comes from in that way, and the order of its axes in the result."""
    source = producers.get(swap.inputs[0])
    while source and (source.op in RESHAPING or source.op == "Identity"):
        source = producers.get(source.inputs[0])
    if not source or source.op != "Transpose" or not (image := graph.types[source.inputs[0]]).is_sized:
        return None
    shape, signal = image.shape or (), graph.types[swap.inputs[0]].shape or ()
    if source.attributes.get("perm") != (0, *range(2, len(shape)), 1):
        return None
    for merged in range(3, len(shape)):
        if signal[:2] == (shape[0], product(shape[2:merged])):
            return source.inputs[0], [0, *range(merged, len(shape)), 1, *range(2, merged)]
    return None
