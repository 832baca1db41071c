"""Saves passes over memory in a transposed graph.

Transposing a difference negates the whole tangent first, and transposing a mean divides after summing. Neither needs
a pass of its own.
"""

from collections import Counter

from engine.build.builder import current
from engine.build.editor import editing, pruned
from engine.build.tensors import reduce_mean
from engine.build.value import Value, named, op
from engine.ir.definitions import MULTIPLICATIVE, REARRANGING, TOTALLING
from engine.ir.dims import product
from engine.ir.graph import Graph, Node, inputs_of
from engine.ir.model import Model
from engine.ir.types import DOUBLE, FLOAT
from engine.ops.batching import again


def with_fewer_passes(model: Model, graph: Graph) -> Graph:
    readers = Counter([*inputs_of(graph.nodes), *graph.outputs])
    opposites: dict[str, Value] = {}
    """Tensors whose negation costs no more than they do. Those that no sum takes up are pruned."""
    with editing(model, graph) as editor:
        for node in graph.nodes:
            result = node.outputs[0]
            if node.proto or graph.types[result].dtype not in (FLOAT, DOUBLE):
                editor.keep(node)
                continue
            inputs = editor.inputs_of(node)
            if (better := _difference(node, opposites) or _mean(node, inputs)) is not None:
                editor.replace(node, better)
            else:
                editor.keep(node)
            if node.op == "Neg":
                opposites[result] = named(node.inputs[0])
            elif readers[result] == 1 and (at := _odd_input(node, opposites)) is not None:
                inputs[at] = opposites[node.inputs[at]]
                opposites[result] = _mean(node, inputs) or again(node, inputs)[0]
        return pruned(editor.finish())


def _odd_input(node: Node, opposites: dict[str, Value]) -> int | None:
    """The position of an input among `opposites` whose negation negates the result."""
    count = 2 if node.op in MULTIPLICATIVE else int(node.op in REARRANGING or node.op in TOTALLING)
    if node.op == "Mul" and node.inputs[0] == node.inputs[1]:
        return None
    return next((at for at in range(count) if node.inputs[at] in opposites), None)


def _difference(node: Node, opposites: dict[str, Value]) -> Value | None:
    if node.op == "Add":
        for kept, other in (node.inputs, node.inputs[::-1]):
            if other in opposites:
                return op.Sub(named(kept), opposites[other])
    return None


def _mean(node: Node, inputs: list[Value | None]) -> Value | None:
    """For a sum that is divided by the number of its terms."""
    if node.op != "Div":
        return None
    total, divisor = filter(None, inputs)
    source = current().producers.get(total.name)
    if not source or source.op != "ReduceSum" or len(source.inputs) < 2 or divisor.type.shape != ():
        return None
    x, axes = map(named, source.inputs)
    if not axes.constant or not x.type.shape or divisor.constant != (product(x.shape[a] for a in axes.constant),):
        return None
    return reduce_mean(x, axes.constant, keepdims=bool(source.attributes.get("keepdims", 1)))
