"""Sends a gradient back to where its elements were copied from."""

from collections.abc import Callable, Sequence

from engine.build.tensors import arange, expand, full, indicator, reshape, reshape_like, scatter_add, shape_of, widened
from engine.build.value import Value, op, retyped, scalar
from engine.ir.dims import Dim, if_large, product
from engine.ir.types import INT64, Shape, Type

FEW_ROWS = 128
"""Up to here, a product with one-hot rows is quicker than ScatterElements, which moves one element at a time."""
LEAST_TABLE_ROWS = 1024


def is_few(count: Dim, among: Dim) -> bool:
    """Whether that many slices are a small part of a tensor. An open number of rows of a table is a batch."""
    is_batch = not isinstance(count, int) and isinstance(among, int) and among >= LEAST_TABLE_ROWS
    return is_batch or 4 * if_large(count) <= if_large(among)


def with_size(shape: Sequence[Dim], axis: int, *sizes: Dim) -> Shape:
    """`shape` with `sizes` in place of the size of `axis`, which is not negative."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(vector: Value, axis: int, rank: int) -> Value:
    """`vector` shaped to broadcast along `axis` of a tensor of that rank."""
    return reshape(vector, vector.shape + (1,) * (rank - 1 - axis % rank))


def shaped(x: Value, shape: Sequence[Dim]) -> Value:
    """`x`, which the caller knows to have that shape."""
    return retyped(x, Type(x.dtype, tuple(shape)))


def numbered(shape: Sequence[Dim]) -> Value:
    """Each element's position in row-major order."""
    return reshape(arange(product(shape)), shape)


def from_the_front(indices: Value, size: Dim | Value) -> Value:
    """`indices` as int64, with none that counts from the end."""
    indices = indices.cast(INT64)
    return op.Where(indices < 0, indices + size, indices)


def diagonals(rows: Dim, columns: Dim) -> Value:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return arange(columns) - along(arange(rows), 0, 2)


def index_add(into: Value, indices: Value, slices: Value, axis: int) -> Value:
    """`into` with each of `slices` added at its index along `axis`."""
    return scatter_add(into, expand(along(indices, axis, slices.rank), slices.shape), slices, axis)


def ungather(g: Value, indices: Value, axis: int, size: Dim) -> Value:
    """The gradient of gathering the vector `indices` along an axis of that size."""
    match with_size(g.shape, axis, size):
        case (int(rows), int(width)) if axis == 0 and 0 < rows <= min(width, FEW_ROWS):
            chosen = op.Equal(along(arange(rows), 0, 2), from_the_front(indices, rows))
            return (indicator(chosen, widened(g)) @ widened(g)).cast(g.dtype)
    return among_zeros(g, indices, axis, size)


def among_zeros(slices: Value, indices: Value, axis: int, size: Dim) -> Value:
    """`index_add` to zeros that have `size` along the axis."""
    wide = widened(slices)
    return index_add(full(with_size(wide.shape, axis, size), 0, wide.dtype), indices, wide, axis).cast(slices.dtype)


def uncopy(g: Value, x: Value, copy: Callable[[Value], Value]) -> Value:
    """The gradient of any function that only copies elements of `x`, of any rank.

    Applied to the elements' positions, it tells where each came from. This is the slow, general way.
    """
    sizes = shape_of(x)
    count = op.ReduceProd(sizes, keepdims=0) if x.type.shape is None else scalar(product(x.shape), INT64)
    sources = copy(op.Reshape(arange(count), sizes, allowzero=1))
    zeros = full(op.Unsqueeze(count, [0]), 0, g.dtype)
    return reshape_like(scatter_add(zeros, op.Reshape(sources, [-1]), op.Reshape(g, [-1]), 0), x)
