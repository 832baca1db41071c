"""Interpolation as taps: the few elements that a point is made of, and their weights."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.build.tensors import (
    arange,
    concat,
    full,
    indicator,
    move_axis,
    only_where,
    reduce_sum,
    reshape,
    scatter_add,
)
from engine.build.value import Value, as_number, op, vector
from engine.ir.dims import Dim, product
from engine.ir.types import INT64
from engine.ops.indexing.adjoints import along


class Taps(NamedTuple):
    """Along one axis. Both tensors have the points' shape and then one axis for the taps."""

    indices: Value
    weights: Value

    def repeating_edges(self, size: Dim) -> "Taps":
        return Taps(op.Clip(self.indices, 0, as_number(size - 1)), self.weights)

    def zero_outside(self, size: Dim) -> "Taps":
        inside = self.repeating_edges(size).indices
        return Taps(inside, only_where(op.Equal(inside, self.indices), self.weights))

    def matrix(self, size: Dim, point_axes: int = 1) -> Value:
        """A row of weights for each point. The axes after the first `point_axes` all count as taps."""
        shape = product(self.indices.shape[:point_axes]), product(self.indices.shape[point_axes:])
        indices, weights = (reshape(part, shape) for part in self)
        return scatter_add(full((shape[0], size), 0, weights.dtype), indices, weights, 1)

    def normalized(self) -> "Taps":
        total = reduce_sum(self.weights, [-1], keepdims=True)
        return Taps(self.indices, self.weights / (total + indicator(op.Equal(total, 0), total)))


def column(points: Value) -> Value:
    return reshape(points, (*points.shape, 1))


def counting(count: Dim | Value, dtype: int) -> Value:
    """0, 1, 2 and so on, as floats."""
    return arange(count).cast(dtype)


def nearest_taps(indices: Value, dtype: int) -> Taps:
    indices = column(indices).cast(INT64)
    return Taps(indices, full(indices.shape, 1, dtype))


def linear_taps(points: Value) -> Taps:
    below = op.Floor(points := column(points))
    return Taps(below.cast(INT64) + vector([0, 1]), concat([1 - (points - below), points - below], -1))


def neighbours(points: Value, reach: int | Value) -> tuple[Value, Value]:
    """The indices of the `reach` elements on each side of each point, and how far away they are."""
    below = op.Floor(points := column(points))
    offsets = arange(reach * 2) + 1 - reach
    return below.cast(INT64) + offsets, op.Abs(points - below - offsets.cast(points.dtype))


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return op.Where(distance < 1, near, only_where(distance < 2, far))


def neighbourhoods(x: Value, images: Value, taps: Sequence[Taps]) -> Value:
    """The weighted neighbours of each point, with shape [*points, neighbours, channels].

    `x` is [images, channels, *space], `images` says which image each point lies in, and there are
    taps for each axis of space. The points' shapes broadcast.
    """
    batch, channels, *space = x.shape
    rows, weights = column(images), None
    for (indices, own), size in zip(taps, space, strict=True):
        rows = _pairs(column(rows * size) + _row(indices))
        weights = own if weights is None else _pairs(column(weights) * _row(own))
    assert weights
    pixels = reshape(move_axis(x, 1, -1), (batch * product(space), channels))
    return op.Gather(pixels, rows) * column(weights)


def sample(x: Value, taps: Sequence[Taps]) -> Value:
    """`x` at points of shape [images, ...], with the channels last."""
    images = along(arange(x.shape[0]), 0, taps[0].indices.rank - 1)
    return reduce_sum(neighbourhoods(x, images, taps), [-2])


def _row(x: Value) -> Value:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def _pairs(x: Value) -> Value:
    return reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
