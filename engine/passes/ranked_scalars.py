"""Keeps arithmetic fast on a tensor whose last axis has size 1, such as the weights of a 1x1 convolution.

ONNX Runtime applies a scalar to one run of the last axis at a time, which is thirty times as slow there. A factor of
the tensor's own rank is applied to the whole at once.
"""

from engine.build.editor import Editor, rewrite
from engine.build.tensors import reshape
from engine.build.value import Value, named, op
from engine.ir.definitions import COMBINING
from engine.ir.dims import product
from engine.ir.graph import Graph, Node
from engine.ir.model import Model

FEWEST_ELEMENTS = 256


def rank_scalars(model: Model, root: Graph) -> Graph:
    """For the nodes that `root` has added to the model's main graph."""

    def applies(node: Node, graph: Graph) -> bool:
        if graph is not root or node.op not in COMBINING or node.outputs[0] in model.main.types:
            return False
        shape = graph.types[node.outputs[0]].shape
        if not shape or shape[-1] != 1 or not isinstance(size := product(shape), int) or size < FEWEST_ELEMENTS:
            return False
        return any(graph.types[name].shape == () for name in node.inputs)

    def change(editor: Editor, node: Node) -> Value:
        ones = [1] * len(root.types[node.outputs[0]].shape or ())
        inputs = [reshape(x, ones) if x.type.shape == () else x for x in map(named, node.inputs)]
        result: Value = getattr(op, node.op)(*inputs)
        return result

    return rewrite(model, root, applies, change)
