"""Stand-ins for the gradients of linear operators, in a backward graph that is only to be transposed.

Such an operator is the transpose of its own gradient, so forward mode runs the very operator that the model does.
"""

from engine.build.builder import current
from engine.build.editor import Editor, rewrite
from engine.build.tensors import full, shape_of
from engine.build.value import Value, named
from engine.ir.attributes import Attributes
from engine.ir.definitions import DEFINITIONS, INTERNAL_DOMAIN, LINEAR
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.ops.batching import again
from engine.ops.define import rule

ADJOINT = f"{INTERNAL_DOMAIN}::Adjoint"
"""The stand-in. It takes a cotangent, the sizes of its result, and the operator's other inputs."""
_ADDED = 2
"""The position of a bias, or of a value to fill with."""


def adjoint(node: Node, g: Value, x: Value) -> Value | None:
    """In place of the gradient of the first input `x`, if the node is linear in it."""
    if node.op not in LINEAR or "padding_idx" in node.attributes:
        return None
    adds = _ADDED in DEFINITIONS[node.op].wrt
    others = ["" if adds and at == _ADDED else name for at, name in enumerate(node.inputs)][1:]
    inputs = (g.name, shape_of(x).name, *others)
    return named(current().emit(ADJOINT, inputs, Attributes(of=node), 1, [x.type.plain]).outputs[0])


@rule(ADJOINT)
def _transposed(tangent: Value, y: Value, g: Value, sizes: Value, *others: Value | None, of: Node) -> Value:
    return again(of, [tangent, *others])[0]


def without_adjoints(model: Model, graph: Graph) -> Graph:
    """Once a graph is transposed, nothing reads more of a stand-in than its shape."""

    def zeros(editor: Editor, node: Node) -> Value:
        return full(named(node.inputs[1]), 0, editor.graph.types[node.outputs[0]].dtype)

    return rewrite(model, graph, lambda node, _: node.op == ADJOINT, zeros)
