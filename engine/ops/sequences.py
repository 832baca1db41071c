"""Sequences and optionals. A sequence's gradient is a sequence of the same shapes; an optional's is its element's."""

from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

from engine.build.builder import current
from engine.build.control import inline, loop, map_sequences
from engine.build.tensors import full, reshape, zeros_like
from engine.build.value import Value, in_forward, named, op, retyped, scalar, vector
from engine.ir.attributes import Attributes
from engine.ir.calls import Site
from engine.ir.definitions import CALLS_GRAPHS, EVERY, FREE, SELECTING
from engine.ir.graph import Node
from engine.ir.types import (
    DOUBLE,
    FLOAT,
    INT64,
    Type,
    common_type,
    dtype_name,
    gradient_type,
    map_sizes,
    normal_axis,
    tensor,
    with_symbols,
)
from engine.ops.define import Gradients, composite, no_gradient, rule
from engine.ops.indexing.adjoints import index_add
from engine.ops.shapes import like_input


def _sequence_of(*elements: Type) -> Type:
    return reduce(common_type, [Type(x.dtype, x.shape, None, "sequence") for x in elements])


def _empty_type(attributes: Attributes) -> Type:
    dtype_name(dtype := attributes.get("dtype", FLOAT))  # Raises for a number that is no type.
    return Type(dtype, None, (), "sequence")


no_gradient("SequenceEmpty", "it has no inputs", FREE, result=_empty_type)
_BY_COUNT = "it does not depend on the values in its input"
no_gradient("SequenceLength", _BY_COUNT, FREE, result=lambda *_: Type(INT64, ()))
no_gradient("OptionalHasElement", _BY_COUNT, FREE)


def _optional_type(_: Attributes, x: Type | None = None) -> Type | None:
    return x and x.plain._replace(container=f"optional {x.container}".strip())


def _content_type(_: Attributes, x: Type) -> Type:
    return x.plain._replace(container=x.container.removeprefix("optional").strip())


@rule("Optional", result=_optional_type)
@rule("OptionalGetElement", result=_content_type)
def optional(g: Value, y: Value, x: Value) -> Value:
    return g


@rule("SequenceConstruct", wrt=EVERY, result=lambda _, *elements: _sequence_of(*elements))
def constructed(g: Value, y: Value, *elements: Value) -> Gradients:
    return [partial(op.SequenceAt, g, position) for position in range(len(elements))]


def _length(sequence: Value) -> Value:
    return in_forward("SequenceLength", 1, sequence)[0]


def _from_start(position: Value, length: Value) -> Value:
    position = reshape(position.cast(INT64), ())
    if position.constant and position.constant[0] >= 0:
        return position
    return op.Where(position < 0, position + length, position)


def is_stackable(sequence: Type) -> bool:
    """Whether its elements have one known shape."""
    return sequence.shape is not None and None not in sequence.shape


def stacked_zeros(sequence: Value) -> Value:
    """The zero gradient as one tensor, of a type that can be summed. The sequence is not saved for it."""
    sizes = op.Concat(op.Unsqueeze(_length(sequence), [0]), vector(sequence.shape), axis=0)
    return full(sizes, 0, DOUBLE if sequence.dtype == DOUBLE else FLOAT)


def unstacked(x: Value, like: Value) -> Value:
    static_type = gradient_type(like.type)
    return retyped(op.SplitToSequence(x.cast(static_type.dtype), keepdims=0), static_type)


def is_unstacking(node: Node) -> bool:
    given = node.attributes
    return node.op == "SplitToSequence" and len(node.inputs) == 1 and given == {"keepdims": 0}


_ONE_ELEMENT, _ADDED = Attributes(one_element=True), Attributes(added=True)
"""They mark SequenceInserts, and no graph is written with them."""


def _marked_insert(sequence: Value, x: Value, position: Value, mark: Attributes) -> Value:
    inputs = op.SequenceErase(sequence, position).name, x.name, position.name
    return named(current().emit("SequenceInsert", inputs, mark).outputs[0])


def single_elements(gradient: str, producers: Mapping[str, Node]) -> list[tuple[str, str]]:
    """If a gradient is a sum of single elements, each with its position, which does not count from the end."""
    elements = []
    while (node := producers.get(gradient)) and node.attributes is _ADDED:
        others, total, position = node.inputs
        elements.append((producers[total].inputs[1], position))
        gradient = producers[others].inputs[0]
    return [*elements, (node.inputs[1], node.inputs[2])] if node and node.attributes is _ONE_ELEMENT else []


def add_sequences(a: Value, b: Value) -> Value:
    if not (elements := single_elements(b.name, current().producers)):
        return map_sequences(op.Add, a, b, dtype=a.dtype)
    for x, at in (map(named, element) for element in elements):
        a = _marked_insert(a, op.SequenceAt(a, at) + x, at, _ADDED)
    return a


@rule("SequenceAt", SELECTING, result=lambda _, sequence, position: Type(sequence.dtype, sequence.shape))
def element(g: Value, y: Value, sequence: Value, position: Value) -> Value:
    """Both forms are ones that a sum or a loop can take apart, and never build: see autodiff/scattered.py."""
    if is_stackable(sequence.type):
        row = reshape(g, (1, *sequence.shape))
        return unstacked(index_add(stacked_zeros(sequence), reshape(position.cast(INT64), [1]), row, 0), sequence)
    zeros = map_sequences(zeros_like, sequence, dtype=g.dtype)
    return _marked_insert(zeros, g, _from_start(position, _length(sequence)), _ONE_ELEMENT)


def _inserted_type(_: Attributes, sequence: Type, x: Type, position: Type | None = None) -> Type:
    if sequence.dtype and x.dtype and sequence.dtype != x.dtype:
        raise ValueError(f"a {sequence} cannot hold a {x}")
    return _sequence_of(x) if sequence.value == () else _sequence_of(sequence, x)


@rule("SequenceInsert", SELECTING, wrt=(0, 1), result=_inserted_type)
def inserted(g: Value, y: Value, sequence: Value, x: Value, position: Value | None = None) -> Gradients:
    position = position and _from_start(position, op.SequenceLength(g) - 1)
    return lambda: op.SequenceErase(g, position), lambda: op.SequenceAt(g, position or -1)


@rule("SequenceErase", result=like_input)
def erased(g: Value, y: Value, sequence: Value, position: Value | None = None) -> Value:
    gone = in_forward("SequenceAt", 1, sequence, position or scalar(-1, INT64))[0]
    zero = full(in_forward("Shape", 1, gone)[0], 0, g.dtype)
    return op.SequenceInsert(g, zero, position and _from_start(position, op.SequenceLength(g) + 1))


def _split_type(attributes: Attributes, x: Type, lengths: Type | None = None) -> Type:
    if x.shape is None:
        return _sequence_of(x)
    dims: list[Any] = list(x.shape)
    axis = normal_axis(attributes.get("axis", 0), len(dims))
    if lengths is None:
        dims[axis : axis + 1] = [1] * bool(attributes.get("keepdims", 1))
    else:
        sizes, whole = set(lengths.constant or ()), dims[axis]
        size = sizes.pop() if len(sizes) == 1 else None
        even = lengths.shape != () or size == 1 or (size and isinstance(whole, int) and whole % size == 0)
        dims[axis] = size if even else None
    return _sequence_of(tensor(x.dtype, dims))


@rule("SplitToSequence", result=_split_type)
def split_to_sequence(
    g: Value, y: Value, x: Value, lengths: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    return op.ConcatFromSequence(g, axis=axis, new_axis=int(lengths is None and not keepdims))


def _joined_type(attributes: Attributes, sequence: Type) -> Type:
    if sequence.shape is None:
        return Type(sequence.dtype, None)
    added = bool(attributes.get("new_axis"))
    axis = normal_axis(attributes["axis"], len(sequence.shape) + added)
    return tensor(sequence.dtype, (*sequence.shape[:axis], None, *sequence.shape[axis + (not added) :]))


@rule("ConcatFromSequence", result=_joined_type)
def joined(g: Value, y: Value, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if new_axis:
        return op.SplitToSequence(g, axis=axis, keepdims=0)
    return op.SplitToSequence(g, lengths_along(sequence, axis), axis=axis)


def lengths_along(sequence: Value, axis: int) -> Value:
    """Each element's size along that axis."""
    count = _length(sequence)
    if sequence.type.shape and (size := sequence.type.shape[axis]) is not None:
        return op.Expand(size, op.Unsqueeze(count, [0]))
    return loop(count, [], lambda index, _: [op.Gather(op.Shape(op.SequenceAt(sequence, index)), axis)])[0]


def _mapped_types(inputs: list[Type], *, body: Site) -> list[Type]:
    results = body.read([with_symbols(Type(static_type.dtype, static_type.shape)) for static_type in inputs])
    return [map_sizes(static_type.plain, lambda _: None)._replace(container="sequence") for static_type in results]


@composite("SequenceMap", CALLS_GRAPHS, wrt=EVERY, flops=1, read_graphs=_mapped_types)
def mapped(*inputs: Value, node: Node) -> list[Value]:
    body = (node.graphs or {})["body"]

    def append(index: Value, so_far: list[Value]) -> list[Value]:
        given = [op.SequenceAt(x, index) if x.type.container else x for x in inputs[: len(body.declared_inputs)]]
        results = inline(body, [*given, *inputs[len(given) :]])
        return list(map(op.SequenceInsert, so_far, results))

    types = [named(name).type for name in node.outputs]
    return loop(
        op.SequenceLength(inputs[0]),
        [op.SequenceEmpty(dtype=static_type.dtype) for static_type in types],
        append,
        types,
    )
