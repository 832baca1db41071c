"""How a model ends, which decides what a loss of its output means: logits or probabilities, and along which axis."""

from collections.abc import Iterator
from typing import NamedTuple

from engine.ir.definitions import (
    ATTENDING,
    CAUSAL,
    CHANNELS_FIRST,
    CHANNELS_LAST,
    ELEMENTWISE,
    KEEPS_RANGE,
    LAYOUT,
    LOOKUP,
    MIXING,
    MOVING,
    NEARLY_COPYING,
    ORDERING,
    PROBABILITY,
    REDUCING,
    RESAMPLING,
    RESHAPING,
)
from engine.ir.dims import product
from engine.ir.graph import CALLEE, Graph, Node, is_random
from engine.ir.types import FLOATS, INT32, INT64, Type


class Activation(NamedTuple):
    op: str
    logits: str | None = None
    """Its input. None if that lies in a called graph, or if more than `moves` is done to its result."""
    axis: int = -1
    moves: tuple[Node, ...] = ()
    """The nodes that rearrange its result into the tensor in question, in order."""


def final_activation(graph: Graph, name: str) -> Activation | None:
    """The Softmax, LogSoftmax or Sigmoid that the tensor is the result of."""
    producers, moves, source = graph.producers(), [], name
    while (node := producers.get(source)) and not is_random(node, graph.types):
        if node.op not in LAYOUT and node.op not in NEARLY_COPYING:
            break
        moves += [node] if node.op in LAYOUT else []
        source = node.inputs[0]
    if node and node.op in PROBABILITY:
        return Activation(node.op, node.inputs[0], node.attributes.get("axis", -1), tuple(reversed(moves)))
    kinds = set(_sources(graph, name, set()))
    return Activation(kinds.pop()) if len(kinds) == 1 and kinds <= PROBABILITY else None


def _sources(graph: Graph, name: str, seen: set[tuple[Graph, str]]) -> Iterator[str]:
    """The operators that made the tensor's values, past those that turn probabilities into probabilities."""
    producers, pending = graph.producers(), [name]
    while pending:
        if (graph, name := pending.pop()) in seen:
            continue
        seen.add((graph, name))
        if (node := producers.get(name)) is None:
            yield ""
        elif node.op in KEEPS_RANGE:
            pending.append(node.inputs[0])
        elif node.op in MIXING:
            pending += node.inputs
        elif node.graphs and (node.op == "If" or CALLEE in node.graphs):
            for called in node.graphs.values():
                yield from _sources(called, called.outputs[node.outputs.index(name)], seen)
        else:
            yield "Softmax" if _is_written_out_softmax(node, producers) else node.op


def _is_written_out_softmax(node: Node, producers: dict[str, Node]) -> bool:
    if node.op != "Div":
        return False
    powers, total = map(producers.get, node.inputs)
    return bool(powers and total and (powers.op, total.op, total.inputs[0]) == ("Exp", "ReduceSum", node.inputs[0]))


def class_axis(graph: Graph, name: str) -> int | None:
    """Where the axis of the last softmax, or the channels of the last layer, lie in the tensor."""
    producers, passed = graph.producers(), []
    axis: int | None = None
    while node := producers.get(name):
        if node.op in PROBABILITY and node.op not in ELEMENTWISE:
            axis = node.attributes.get("axis", -1)
        elif node.graphs and (node.op == "If" or CALLEE in node.graphs):
            called = next(iter(node.graphs.values()))
            axis = class_axis(called, called.outputs[node.outputs.index(name)])
        elif node.op in CHANNELS_FIRST:
            axis = 1
        elif node.op in CHANNELS_LAST:
            axis = -2 if node.op == "MatMul" and node.inputs[0] in graph.initializers else -1
        elif source := _data_input(graph, node, name):
            passed.append((node, graph.types[source], graph.types[name]))
            name = source
            continue
        break
    for node, before, after in reversed(passed):
        axis = None if axis is None else _followed(graph, node, axis, before, after)
    return axis


def _data_input(graph: Graph, node: Node, output: str) -> str | None:
    """The input that the node rearranges or resamples, or that it works on element by element."""
    if any(node.op in trait for trait in (NEARLY_COPYING, MOVING, RESAMPLING, REDUCING)):
        return node.inputs[0]
    shape, types = graph.types[output].shape, graph.types
    alike = (name for name in node.inputs if types[name].shape == shape and name not in graph.initializers)
    return next((name for name in alike if types[name].dtype in FLOATS | {INT32}), None)


def _followed(graph: Graph, node: Node, axis: int, before: Type, after: Type) -> int | None:
    """Where an axis of the node's input lies in its output."""
    if before.shape is None or after.shape is None:
        return None if node.op in LAYOUT or node.op in REDUCING else axis
    if not before.shape:
        return None
    axis, gained = axis % len(before.shape), len(after.shape) - len(before.shape)
    if node.op == "Transpose":
        return list(node.attributes.get("perm") or reversed(range(len(before.shape)))).index(axis)
    if node.op in RESHAPING:
        # An axis survives if it keeps its size, and as many elements lie before it or after it.
        size, leading, trailing = before.shape[axis], product(before.shape[:axis]), product(before.shape[axis + 1 :])
        places = (
            at
            for at, kept in enumerate(after.shape)
            if kept == size and (product(after.shape[:at]) == leading or product(after.shape[at + 1 :]) == trailing)
        )
        return next(places, None)
    if node.op == "Gather" and gained:
        along = node.attributes.get("axis", 0) % len(before.shape)
        return None if along == axis else axis + gained * (along < axis)
    if node.op in REDUCING and gained:
        given = graph.types[node.inputs[1]].constant if node.inputs[1:] else node.attributes.get("axes")
        gone = [int(at) % len(before.shape) for at in given or (axis,)]
        return None if axis in gone else axis - sum(at < axis for at in gone)
    return axis + gained


def looks_like_causal_lm(graph: Graph, logits: Type) -> bool:
    """Whether the logits score a vocabulary for each token that is fed, and no token sees a later one."""
    if logits.shape is None or len(logits.shape) != 3:
        return False
    if not any(
        static_type.dtype in (INT64, INT32) and len(static_type.shape or ()) == 2
        for static_type in graph.types_of(graph.inputs)
    ):
        return False
    if any(name.startswith("past") for name in graph.inputs):
        return True
    nodes = [(node, member.types_of(node.inputs)) for member in graph.family() for node in member.nodes]
    if not any(node.op in LOOKUP and (types[0].shape or ())[:1] == logits.shape[2:] for node, types in nodes):
        return False
    attends = any(node.op in ATTENDING for node, _ in nodes)
    return not attends or any(_hides_the_future(node, types) for node, types in nodes) or _stores_a_mask(graph)


def _hides_the_future(node: Node, inputs: list[Type]) -> bool:
    if node.op in ORDERING:  # Of the queries' and the keys' positions.
        return all(
            static_type.dtype in (INT64, INT32) and static_type.shape not in ((), (1,)) for static_type in inputs
        )
    flagged = node.attributes.get("is_causal") or node.attributes.get("unidirectional")
    return bool(flagged) or node.op in CAUSAL


def _stores_a_mask(graph: Graph) -> bool:
    stored = [*graph.initializers, *(node.outputs[0] for node in graph.nodes if node.op == "Constant")]
    shapes = (static_type.shape or () for static_type in graph.types_of(stored))
    return any(len(shape) == 4 and shape[1] == 1 and shape[2] == shape[3] != 1 for shape in shapes)
