"""The gradient of a sequence whose elements differ in size along one axis, as that of all of them joined."""

from collections.abc import Sequence
from functools import cached_property

from engine.build.builder import current
from engine.build.tensors import arange, concat, full, reduce, reduce_sum, reshape
from engine.build.value import Value, op, retyped, vector
from engine.ir.dims import Dim
from engine.ir.types import Shape, Type, gradient_type
from engine.ops.indexing.adjoints import along, among_zeros, shaped, with_size
from engine.ops.sequences import lengths_along

MOST_PADDING = 4
"""By this factor, padding all elements to the longest may enlarge them."""


def uneven_axis(sequence: Type) -> int | None:
    """A target that fixes sizes needs none of this: it follows a sequence as a list."""
    if current().model.fixes_sizes:
        return None
    axes = [axis for axis, size in enumerate(sequence.shape or ()) if size is None]
    return axes[0] if len(axes) == 1 and sequence.container == "sequence" else None


class Uneven:
    def __init__(self, sequence: Value, axis: int) -> None:
        self._sequence, self.axis = sequence, axis
        self._lengths = lengths_along(sequence, axis)
        self._starts = op.CumSum(self._lengths, 0, exclusive=1)
        self._total = reduce_sum(self._lengths)
        self._longest = reduce("ReduceMax", concat([self._lengths, vector([0])], 0))
        self._within = arange(self._longest)

    def gradient(self, reads: Sequence[tuple[Value, Value]]) -> Value:
        """From some elements' gradients, each with its position."""
        rows = [arange(op.Gather(self._lengths, at)) + op.Gather(self._starts, at) for _, at in reads]
        return self._split(concat([part for part, _ in reads], self.axis), concat(rows, 0))

    def is_worth_padding(self) -> Value:
        return (self._longest * op.Size(self._lengths) <= self._total * MOST_PADDING) & (self._total > 0)

    @cached_property
    def padded_shape(self) -> Shape:
        return with_size(self._sequence.shape, self.axis, self._within.shape[0])

    def padded(self, part: Value) -> Value:
        """An element's gradient, with zeros after it up to the longest one's size."""
        missing: Dim = self.padded_shape[self.axis] - part.shape[self.axis]
        zeros = full(with_size(part.shape, self.axis, missing), 0, part.dtype)
        return shaped(concat([part, zeros], self.axis), self.padded_shape)

    def gradient_of_padded(self, slices: Value, positions: Value) -> Value:
        """From `padded` gradients that are joined along the axis. Their zeros may be added anywhere."""
        rows = along(op.Gather(self._starts, positions), 0, 2) + self._within
        return self._split(slices, reshape(op.Min(rows, self._total - 1), [slices.shape[self.axis]]))

    def _split(self, slices: Value, rows: Value) -> Value:
        size = arange(self._total).shape[0]
        whole = among_zeros(slices, shaped(rows, [slices.shape[self.axis]]), self.axis, size)
        return retyped(op.SplitToSequence(whole, self._lengths, axis=self.axis), gradient_type(self._sequence.type))
