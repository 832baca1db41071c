"""Collapses each chain of elementwise products in a linear graph into one product with one slope.

The slope is computed once, where each product would be for every unit vector of a Jacobian.
"""

from collections import Counter

from engine.build.editor import editing, pruned
from engine.build.tensors import expand
from engine.build.value import Value, named, scalar
from engine.ir.definitions import MULTIPLICATIVE
from engine.ir.graph import Graph, Node, inputs_of
from engine.ir.model import Model
from engine.ir.types import DOUBLE, FLOAT

Terms = dict[str, Value | None]
"""A sum of tensors that depend on the vector, each times a slope. None stands for 1."""


def with_single_slopes(model: Model, graph: Graph, vectors: int) -> Graph:
    """`graph` is linear in its first `vectors` inputs."""
    readers = Counter([*inputs_of(graph.nodes), *graph.outputs])
    varied, sums = set(graph.inputs[:vectors]), dict[str, Terms]()

    def terms(name: str, scaled: bool) -> Terms:
        """A sum of several is worked out where it is scaled, or is shared, as that takes fewer products."""
        found = sums.get(name, {})
        return found if len(found) == 1 or (found and not scaled and readers[name] == 1) else {name: None}

    with editing(model, graph) as editor:
        for node in graph.nodes:
            depends, result = [name in varied for name in node.inputs], graph.types[node.outputs[0]]
            if any(depends):
                varied.update(node.outputs)
            found = None
            if result.dtype in (FLOAT, DOUBLE) and result.shape is not None and any(depends):
                found = _combined(node, depends, [terms(name, node.op in MULTIPLICATIVE) for name in node.inputs])
            if found is None:
                editor.keep(node)
            else:
                sums[node.outputs[0]] = found
                editor.replace(node, expand(_total(found), result.shape or ()))
        return pruned(editor.finish())


def _combined(node: Node, depends: list[bool], operands: list[Terms]) -> Terms | None:
    match node.op, depends:
        case "Neg", _:
            return _negated(operands[0])
        case "Mul", [True, False] | [False, True]:
            factor = named(node.inputs[depends[0]])
            return {x: factor if slope is None else slope * factor for x, slope in operands[depends[1]].items()}
        case "Div", [True, False]:
            return {x: (slope or 1) / named(node.inputs[1]) for x, slope in operands[0].items()}
        case "Add" | "Sub", [True, True]:
            total = dict(operands[0])
            for x, slope in (_negated(operands[1]) if node.op == "Sub" else operands[1]).items():
                total[x] = _or_one(total[x], x) + _or_one(slope, x) if x in total else slope
            return total
    return None


def _or_one(slope: Value | None, x: str) -> Value:
    return slope or scalar(1, named(x).dtype)


def _negated(terms: Terms) -> Terms:
    return {x: -slope if slope else scalar(-1, named(x).dtype) for x, slope in terms.items()}


def _total(terms: Terms) -> Value:
    def is_negation(slope: Value | None) -> bool:
        return slope is not None and slope.type.shape == () and slope.constant == (-1,)

    (x, slope), *others = sorted(terms.items(), key=lambda term: is_negation(term[1]))
    total = named(x) * (slope or 1)
    for x, slope in others:
        total = total - named(x) if is_negation(slope) else total + named(x) * (slope or 1)
    return total
