"""Writing elements by index, with each reduction."""

from dataclasses import dataclass
from math import prod
from typing import Protocol

from engine.build.builder import current
from engine.build.tensors import (
    arange,
    expand,
    full,
    indicator,
    only_where,
    portable,
    reshape,
    shape_of,
    widened,
    zeros_like,
)
from engine.build.value import Value, named, op
from engine.errors import CannotDifferentiate
from engine.ir.definitions import DROPPING, USES_HEAP
from engine.ir.dims import product
from engine.ir.graph import Node
from engine.ir.types import FLOAT, INT64
from engine.ir.upgrade import Rewrite
from engine.ops.batching import Batch, Batched, along_axes, as_batch, batch_size, member_shape
from engine.ops.define import Gradients, define, rule
from engine.ops.indexing.adjoints import FEW_ROWS, along, numbered, with_size
from engine.ops.indexing.gathers import by_position
from engine.ops.shapes import indices_along_axis, leading_indices, like_input


class Places(Protocol):
    """Where a scatter writes."""

    def read(self, x: Value) -> Value: ...

    def write(self, x: Value, updates: Value, reduction: str) -> Value: ...

    def surviving(self, x: Value, g: Value) -> Value:
        """`g`, which has the updates' shape, less the updates that a later one overwrites in `x`."""


@dataclass
class Elements:
    indices: Value
    axis: int

    def read(self, x: Value) -> Value:
        if portable() and x.type.shape and self.indices.type.shape:
            axis = self.axis % x.rank
            if with_size(x.shape, axis) != with_size(self.indices.shape, axis):  # OpenVINO needs them equal.
                return by_position(x, self.indices, axis=axis)
        return op.GatherElements(x, self.indices, axis=self.axis)

    def write(self, x: Value, updates: Value, reduction: str) -> Value:
        result = op.ScatterElements(widened(x), self.indices, widened(updates), axis=self.axis, reduction=reduction)
        return result.cast(x.dtype)

    def surviving(self, x: Value, g: Value) -> Value:
        shape = self.indices.shape
        if shape[self.axis] == 1:
            return g
        turn = expand(along(arange(shape[self.axis]), self.axis, len(shape)), shape)
        last = self.read(self.write(full(shape_of(x), 0, INT64), turn, "none"))
        return only_where(op.Equal(last, turn), g)


@dataclass
class Slices:
    indices: Value

    def read(self, x: Value) -> Value:
        return op.GatherND(x, self.indices)

    def write(self, x: Value, updates: Value, reduction: str) -> Value:
        if reduction == "none":
            return op.ScatterND(x, self.indices, updates)
        # ONNX Runtime's ScatterND loses repeated indices when it reduces on several threads.
        rows = self._rows(x)
        table = product(x.shape[: self._depth]), product(x.shape[self._depth :])
        shape = (*rows.shape, table[1])
        places = Elements(expand(along(rows, 0, 2), shape), 0)
        return reshape(places.write(reshape(x, table), reshape(updates, shape), reduction), x.shape)

    def surviving(self, x: Value, g: Value) -> Value:
        leading = self.indices.shape[:-1]
        if product(leading) == 1:
            return g
        rows, turn = self._rows(x), arange(product(leading))
        last = op.Gather(op.ScatterElements(full([product(x.shape[: self._depth])], 0, INT64), rows, turn), rows)
        return only_where(reshape(op.Equal(last, turn), leading + (1,) * (x.rank - self._depth)), g)

    @property
    def _depth(self) -> int:
        if not isinstance(depth := self.indices.shape[-1], int):
            raise CannotDifferentiate("the last size of its indices must be fixed")
        return depth

    def _rows(self, x: Value) -> Value:
        """Each index as one number, in a vector."""
        return reshape(self.read(numbered(x.shape[: self._depth])), [product(self.indices.shape[:-1])])


define("Scatter", successor="ScatterElements", upgrades={11: Rewrite.to_successor})


def _batched_elements(
    x: Value, indices: Value, updates: Value, *, node: Node, axis: int = 0, reduction: str = "none"
) -> Batched:
    """Whole rows that all members add to the same few places are summed by a product, which is many times as fast."""
    source, shape = current().producers.get(indices.name), member_shape(x)
    if (
        reduction == "add"
        and isinstance(updates, Batch)
        and not isinstance(indices, Batch)
        and source
        and source.op == "Expand"
    ):
        match shape, named(source.inputs[0]).type.shape, updates.each:
            case (int(rows), width), (count, 1), each if (
                axis in (0, -2) and rows <= FEW_ROWS and each == (count, width)
            ):
                places = reshape(named(source.inputs[0]), [count]).cast(INT64) % rows
                chosen = indicator(op.Equal(along(arange(rows), 0, 2), places), widened(updates))
                return x + (chosen @ widened(updates)).cast(x.dtype)
    return along_axes((0, 1, 2), default=0)(x, indices, updates, node=node)


@rule(
    "ScatterElements",
    USES_HEAP,
    DROPPING,
    wrt=(0, 2),
    bounds=indices_along_axis,
    result=like_input,
    batching=_batched_elements,
    scratch=lambda x, indices, updates: 8 * prod(indices.shape or ()),  # It copies the indices.
)
def scatter_elements(
    g: Value, y: Value, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Gradients:
    return _scattered(g, x, updates, Elements(indices, axis), reduction)


def _batched_slices(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Batched:
    """Each index is preceded by its member's number."""
    size = batch_size([x, indices, updates])
    x, indices, updates = (as_batch(given, size) for given in (x, indices, updates))
    members = expand(along(arange(size), 0, indices.rank), (*indices.shape[:-1], 1))
    places = Slices(op.Concat(members, indices, axis=-1))
    return places.write(x, updates, reduction)


@rule("ScatterND", DROPPING, wrt=(0, 2), bounds=leading_indices, result=like_input, batching=_batched_slices)
def scatter_nd(g: Value, y: Value, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Gradients:
    return _scattered(g, x, updates, Slices(indices), reduction)


def _scattered(g: Value, x: Value, updates: Value, at: Places, reduction: str) -> Gradients:
    match reduction:
        case "none":
            return lambda: at.write(g, zeros_like(updates), "none"), None, lambda: at.surviving(x, at.read(g))
        case "add":
            return g, None, lambda: at.read(g)
        case "mean":
            counts = at.write(full(shape_of(x), 1, FLOAT), full(shape_of(updates), 1, FLOAT), "add")
            part = (widened(g) / counts.cast(widened(g).dtype)).cast(g.dtype)
            return part, None, lambda: at.read(part)
        case "mul":
            return lambda: at.write(g, updates, "mul"), None, lambda: at.read(g) * _other_factors(x, updates, at)
        case "max" | "min":  # Those that tie share the gradient.
            best, wide = at.write(x, updates, reduction), widened(g)
            kept, taken = op.Equal(x, best), op.Equal(updates, at.read(best))
            share = (wide / at.write(indicator(kept, wide), indicator(taken, wide), "add")).cast(g.dtype)
            return lambda: only_where(kept, share), None, lambda: only_where(taken, at.read(share))
    raise CannotDifferentiate(f"ONNX has no reduction {reduction!r}")


def _other_factors(x: Value, updates: Value, at: Places) -> Value:
    """The product of all else that meets each update, without dividing by a zero."""

    def sum_of_others(terms: Value) -> Value:
        return at.read(at.write(zeros_like(x), terms, "add")) - terms

    is_zero = op.Equal(updates, 0)
    nonzero, zeros = op.Where(is_zero, 1.0, updates), indicator(is_zero, updates)
    count = sum_of_others(zeros)
    # A lone other zero stays a factor, rather than becoming a mask, so that second derivatives see it.
    zero_factor = op.Where(op.Equal(count, 0), 1.0, only_where(op.Equal(count, 1), sum_of_others(zeros * updates)))
    return at.read(at.write(x, nonzero, "mul")) / nonzero * zero_factor
