"""Computes some columns of a tensor, such as the logits, from only those parts of the weights that they need."""

from collections.abc import Callable
from copy import copy
from math import prod
from typing import NamedTuple

from onnx import TensorProto

from engine.build.editor import Editor
from engine.build.tensors import alias, indicator, narrow, reshape, transpose
from engine.build.value import Value, as_list, named
from engine.errors import CannotDifferentiate
from engine.ir.definitions import COPYING, DEFINITIONS, ELEMENTWISE, PRODUCT, RESHAPING
from engine.ir.dims import product
from engine.ir.graph import Node
from engine.ir.types import FLOAT, NIBBLES, UINT8, Type
from engine.ops.contrib.packing import unpacked
from engine.ops.int8 import INT8_PRODUCT

MOST_DEPTH = 48
"""A head is a few nodes. Past this many, a tensor is taken whole and sliced."""


class Span(NamedTuple):
    axis: int
    start: int
    stop: int

    def on(self, axis: int) -> "Span":
        return self._replace(axis=axis)


class Leaf(NamedTuple):
    """A tensor of the graph that a chunk reads."""

    source: str
    axis: int | None
    """Along which the chunk reads only a part. None if it reads all."""


class Chunk:
    """Moves a slice up through the nodes that make a tensor, until it reaches stored tensors or an opaque node.

    It reads each leaf under a name of its own, so no node is shared with another chunk.
    """

    def __init__(self, editor: Editor, is_opaque: Callable[[Node], bool]) -> None:
        self._editor, self._is_opaque = editor, is_opaque
        self._parts: dict[tuple[str, Span | None], Value] = {}
        self._depth = 0
        self.leaves: dict[str, Leaf] = {}
        """By the name under which the chunk reads them."""

    def part(self, x: Value, span: Span | None) -> Value:
        """With no span, all of `x`."""
        if (x.name, span) not in self._parts:
            self._depth += 1
            node = self._editor.producers.get(x.name)
            is_open = node and not self._is_opaque(node) and self._depth < MOST_DEPTH
            moved = self._through(node, x, span) if node and span and is_open else None
            self._parts[x.name, span] = moved or self._leaf(x, span)
            self._depth -= 1
        return self._parts[x.name, span]

    def _leaf(self, x: Value, span: Span | None) -> Value:
        if span is None and x.constant is not None:
            return x
        if span and x.dtype in NIBBLES:
            return self._nibbles(x, span)
        leaf = narrow(alias(x), span.axis, span.start, span.stop - span.start) if span else alias(x)
        self.leaves[leaf.name] = Leaf(x.name, span.axis if span else None)
        return leaf

    def _through(self, node: Node, x: Value, span: Span) -> Value | None:
        inputs = self._editor.inputs_of(node)
        if not inputs or not (first := inputs[0]) or any(y and y.type.shape is None for y in inputs):
            return None
        if not all(self._can_slice(y) for y in inputs if y and y.dtype in NIBBLES):
            return None
        shape = (*x.shape[: span.axis], span.stop - span.start, *x.shape[span.axis + 1 :])
        if node.op == "Identity":
            return self.part(first, span)
        if node.op == "Transpose":
            order = node.attributes.get("perm") or range(x.rank)[::-1]
            return transpose(self.part(first, span.on(order[span.axis])), order)
        if node.op in RESHAPING:
            inner = _before_reshaping(first, x, span)
            return reshape(self.part(first, inner), shape) if inner else None
        if (
            "::" in node.op
            and node.op != INT8_PRODUCT
            and DEFINITIONS[node.op].decomposition
            and x.name == node.outputs[0]
        ):
            simpler = self._editor.shared(node, lambda: _decomposed(node, inputs))
            return self.part(simpler, span) if simpler else None
        if (spans := _input_spans(node, inputs, x, span)) is None:
            return None
        parts = [self.part(y, inner) if y else None for y, inner in zip(inputs, spans)]
        # Runtimes take its blocks only with fixed shapes, which barriers hide. A 4-bit part is floats by now.
        if node.op == "DequantizeLinear" and (node.attributes.get("block_size") or first.dtype in NIBBLES):
            return _decomposed(node, parts)
        names = tuple([part.name if part else "" for part in parts])
        return named(self._editor.emit(node.op, names, node.attributes, 1, [Type(x.dtype, shape)]).outputs[0])

    def _can_slice(self, nibbles: Value) -> bool:
        """Whether it is a stored matrix, each of whose rows is whole bytes."""
        stored = self._editor.graph.initializers.get(nibbles.name)
        return bool(stored and len(stored.dims) == 2 and stored.dims[-1] % 2 == 0)

    def _nibbles(self, x: Value, span: Span) -> Value:
        """A part of a 4-bit tensor, as floats. No operator slices that type, so its bytes are declared as uint8."""
        stored, last = self._editor.graph.initializers[x.name], span.axis == x.rank - 1

        def as_bytes() -> Value:
            tensor = copy(stored)
            tensor.name, tensor.data_type, tensor.dims[-1] = f"{x.name}.bytes", UINT8, stored.dims[-1] // 2
            return self._editor.add_weight(tensor, trainable=False)

        halved = Span(span.axis, span.start // 2, span.stop // 2) if last else span
        packed = self._leaf(self._editor.shared((x.name, UINT8), as_bytes), halved)
        codes = unpacked(packed, 4).cast(FLOAT)
        return codes - indicator(codes > 7, codes) * 16 if x.dtype == TensorProto.INT4 else codes


def _decomposed(node: Node, inputs: list[Value | None]) -> Value | None:
    try:
        return as_list(DEFINITIONS[node.op].decompose(node, *inputs))[0]
    except CannotDifferentiate:
        return None


def _input_spans(node: Node, inputs: list[Value | None], x: Value, span: Span) -> list[Span | None] | None:
    """What the node needs of each input for that span of its result `x`. None if that is not known."""

    def broadcast(y: Value | None) -> Span | None:
        axis = span.axis - x.rank + y.rank if y else -1
        return span.on(axis) if y and axis >= 0 and y.shape[axis] == x.shape[span.axis] else None

    first, second = (*inputs, None)[:2]
    if node.op == "CastLike":
        return [span, None]
    if node.op == "Concat" and node.attributes["axis"] % x.rank != span.axis:
        return [span] * len(inputs)
    if node.op in ELEMENTWISE or node.op in COPYING:
        # A size that only the run knows may be the axis's or 1.
        sizes = [y.shape[at] for y in inputs if y and (at := span.axis - x.rank + y.rank) >= 0]
        return list(map(broadcast, inputs)) if all(isinstance(size, int) for size in sizes) else None
    if node.op in PRODUCT and "::" not in node.op and second and second.rank == 2 and span.axis == x.rank - 1:
        return [None, span.on(0 if node.attributes.get("transB") else 1), *map(broadcast, inputs[2:])]
    if node.op == INT8_PRODUCT and span.axis == x.rank - 1:
        return [None, span.on(1), span.on(0)]
    if node.op == "Gather" and first and second and first.rank == 1:  # A table of the values that codes stand for.
        return [None, span]
    if node.op == "DequantizeLinear" and second:
        is_along, block = node.attributes.get("axis", 1) % x.rank == span.axis, node.attributes.get("block_size", 0)
        if not block:
            scales = span.on(0) if is_along and second.shape not in ((), (1,)) else None
        elif is_along and span.start % block:
            return None
        else:
            scales = Span(span.axis, span.start // block, -(-span.stop // block)) if is_along else span
        return [span, scales, scales]
    return None


def _before_reshaping(source: Value, result: Value, span: Span) -> Span | None:
    """The same elements in `source`, if they are a span there too."""
    size, after = result.shape[span.axis], result.shape[span.axis + 1 :]
    if not isinstance(size, int) or not all(isinstance(dim, int) for dim in after):
        return None
    step = prod(dim for dim in after if isinstance(dim, int))
    for axis in reversed(range(source.rank)):
        inner = product(source.shape[axis + 1 :])
        if isinstance(inner, int) and inner and source.shape[axis] * inner == size * step:
            (start, lead), (stop, rest) = divmod(span.start * step, inner), divmod(span.stop * step, inner)
            return None if lead or rest else Span(axis, start, stop)
    return None
