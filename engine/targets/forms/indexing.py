"""Forms of gathers and scatters. Left are Gather and a ScatterElements that does not add, with no negative index."""

from collections.abc import Callable
from math import prod

import numpy as np
from onnx import helper

from engine.build.tensors import arange, concat, expand, inverse_permutation, narrow, reshape, transpose
from engine.build.value import Value, constant, op, several
from engine.ir.types import FLOAT, FLOATS, INT64, Type
from engine.ops.indexing.adjoints import from_the_front
from engine.ops.indexing.gathers import addressed_rows
from engine.passes.specialize.dialect import Call, array_of, before, native, sizes
from engine.targets.forms import PLAIN

_EXACT_IN_FLOAT = 1 << 24
_COMBINE: dict[str, Callable[[Value, Value], Value]] = {"add": op.Add, "mul": op.Mul, "max": op.Max, "min": op.Min}


def unsigned(indices: Value, size: int) -> Value:
    """`from_the_front`, worked out here for a constant of any size."""
    array = array_of(indices)
    return from_the_front(indices, size) if array is None else constant(array + size * (array < 0))


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """Gather, for indices that are not negative."""
    shape = sizes(x)
    return native("Gather", Type(x.dtype, (*shape[:axis], *sizes(indices), *shape[axis + 1 :])), x, indices, axis=axis)


@PLAIN.of("Gather")
def gather(call: Call, x: Value, indices: Value) -> Value:
    axis = call.get("axis", 0) % x.rank
    return take(x, unsigned(indices, sizes(x)[axis]), axis)


@PLAIN.of("Compress")
def compress(call: Call, x: Value, condition: Value) -> Value | None:
    if (kept := array_of(condition)) is None:
        return None
    x, axis = (reshape(x, [prod(sizes(x))]), 0) if call.get("axis") is None else (x, call.get("axis") % x.rank)
    return take(x, constant(np.flatnonzero(kept[: sizes(x)[axis]])), axis)


def _put(into: Value, indices: Value, updates: Value, axis: int) -> Value:
    return native("ScatterElements", into.type, into, expand(indices, sizes(updates)), updates, axis=axis)


@PLAIN.of("ScatterND")
def scatter_nd(call: Call, x: Value, indices: Value, updates: Value) -> Value:
    if 0 in sizes(updates):
        return x
    matrix, rows = addressed_rows(x, indices)
    count, width = sizes(matrix)
    rows, updates = reshape(rows, (1, *sizes(rows), 1)), reshape(updates, (1, *sizes(rows), width))
    if (how := call.get("reduction", "none")) == "none":
        return reshape(_put(reshape(x, (1, count, width)), rows, updates, 1), call.shape)
    return _combined(x, reshape(_reduce_rows(rows, updates, count, how), call.shape), how)


@PLAIN.of("ScatterElements")
def scatter_elements(call: Call, x: Value, indices: Value, updates: Value) -> Value:
    shape, given, axis = sizes(x), sizes(updates), call.get("axis", 0) % x.rank
    if 0 in given:
        return x
    if (how := call.get("reduction", "none")) == "none":
        return _put(x, unsigned(indices, shape[axis]), updates, axis)
    # Along an axis where the indices only repeat, as an embedding's do, whole rows move together.
    indices = before("Expand", indices)
    across = [other for other in range(x.rank) if other != axis and sizes(indices)[other] == 1]
    batch = [other for other in range(x.rank) if other != axis and other not in across]
    indices = expand(indices, [1 if other in across else size for other, size in enumerate(given)])
    order = [*batch, axis, *across]

    def grouped(y: Value) -> Value:
        return reshape(transpose(y, order), [prod(sizes(y)[at] for at in axes) for axes in (batch, [axis], across)])

    totals = _reduce_rows(unsigned(grouped(indices), shape[axis]), grouped(updates), shape[axis], how)
    totals = transpose(
        reshape(totals, [shape[at] if at == axis else given[at] for at in order]), inverse_permutation(order)
    )
    margins = [0] * x.rank + [size - covered for size, covered in zip(shape, sizes(totals))]
    return _combined(x, op.Pad(totals, margins, _neutral(how, x.dtype)), how)


def _neutral(how: str, dtype: int) -> Value:
    if how in ("add", "mul"):
        return constant(how == "mul", dtype)
    if dtype in FLOATS:
        return constant(np.inf if how == "min" else -np.inf, dtype)
    bounds = np.iinfo(helper.tensor_dtype_to_np_dtype(dtype))
    return constant(bounds.max if how == "min" else bounds.min, dtype)


def _combined(x: Value, totals: Value, how: str) -> Value:
    array = array_of(before("Expand", x))
    return totals if how == "add" and array is not None and not array.any() else _COMBINE[how](x, totals)


def _reduce_rows(indices: Value, updates: Value, count: int, how: str) -> Value:
    """From indices [batch, m, 1] and updates [batch, m, width] to [batch, count, width], in O(m log m).

    Sorting brings equal indices together, and doubling steps leave each run's total in its last row. Only those
    rows are written, so none collide. A product with a one-hot matrix would take m * count elements.
    """
    batch, length, width = sizes(updates)
    keys, order = several("TopK", 2, indices.cast(FLOAT) if count <= _EXACT_IN_FLOAT else indices, [length], axis=1)
    keys, order = keys.cast(INT64), order + reshape(arange(batch) * length, (batch, 1, 1))
    totals = take(reshape(updates, (batch * length, width)), reshape(order, (batch, length)))

    def same_as_later(gap: int) -> Value:
        return op.Equal(narrow(keys, 1, 0, length - gap), narrow(keys, 1, gap, length - gap))

    for gap in (1 << power for power in range((length - 1).bit_length())):
        earlier, later = narrow(totals, 1, 0, length - gap), narrow(totals, 1, gap, length - gap)
        totals = concat(
            [narrow(totals, 1, 0, gap), op.Where(same_as_later(gap), _COMBINE[how](earlier, later), later)], 1
        )
    if length > 1:  # The other rows go to a spare one at the end.
        keys = concat(
            [op.Where(same_as_later(1), count, narrow(keys, 1, 0, length - 1)), narrow(keys, 1, length - 1, 1)], 1
        )
    empty = op.Expand(_neutral(how, updates.dtype), (batch, count + 1, width))
    return narrow(_put(empty, keys, totals, 1), 1, 0, count)
