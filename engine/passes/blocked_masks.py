"""Keeps a convolutional network's tangents in ONNX Runtime's blocked layout (NCHWc)."""

from engine.build.editor import Editor, pruned, rewrite
from engine.build.value import Value, named, op
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.ir.types import FLOAT
from engine.ops.activations import STEP_SLOPE


def block_masks(model: Model, root: Graph) -> Graph:
    """Each Relu's mask as a HardSigmoid that is steep enough to be a step.

    That runs in the blocked layout. For a comparison, the runtime would reorder the image and its tangent.
    """
    if not any(node.op == "Conv" for node in root.nodes):
        return root
    images = {node.outputs[0] for node in root.nodes if node.op == "Relu"}
    images = {name for name in images if root.types[name].dtype == FLOAT and len(root.types[name].shape or ()) == 4}
    tested = {
        node.outputs[0]: node.inputs[0]
        for node in root.nodes
        if node.op == "Greater"
        and not node.proto
        and node.inputs[0] in images
        and root.types[node.inputs[1]].constant == (0,)
    }

    def applies(node: Node, graph: Graph) -> bool:
        return graph is root and node.op == "Cast" and node.inputs[0] in tested and node.attributes["to"] == FLOAT

    def change(editor: Editor, node: Node) -> Value:
        return op.HardSigmoid(named(tested[node.inputs[0]]), alpha=STEP_SLOPE, beta=0.0)

    return pruned(rewrite(model, root, applies, change))
