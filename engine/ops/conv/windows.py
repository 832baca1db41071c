"""Windows spelled out as tensors, so that Gather and matrix products can stand in for a convolution."""

import itertools
from collections.abc import Sequence
from math import prod
from typing import Any, cast

import numpy as np

from engine.build.builder import current
from engine.build.tensors import END, arange, indicator, pad, portable, reshape, shape_of
from engine.build.value import Value, constant, integers, op, retyped, typed
from engine.ir.dims import Dim, Sym, product
from engine.ir.types import INT32, INT64, Type
from engine.ops.windows import Window

Windows = Sequence[Window]

MAX_LISTED = 512
"""A longer list of positions is computed in the graph, which keeps the reply small."""


def ranked(x: Value, like: Value) -> Value:
    """`x`, known to have the rank of `like`: a kernel tells the rank even where inference has lost it."""
    return x if x.type.shape is not None else op.Reshape(x, op.Reshape(shape_of(x), [like.rank]), allowzero=1)


def is_pointwise(windows: Windows) -> bool:
    return all(s.taps == 1 and s.stride == 1 and s.before == 0 and s.after == 0 for s in windows)


def padded(x: Value, windows: Windows, first_axis: int) -> Value:
    return pad(x, {axis: (s.before, s.after) for axis, s in enumerate(windows, first_axis)})


def shifted(x: Value, windows: Windows, first_axis: int) -> list[Value]:
    """For each tap, what it reads of the padded `x` in all the windows. The number of taps is known."""
    axes, steps = range(first_axis, first_axis + len(windows)), [s.stride for s in windows]
    static_type = Type(x.dtype, (*x.shape[: axes.start], *[s.count for s in windows], *x.shape[axes.stop :]))
    if all(s.taps == s.stride == 1 for s in windows):
        return [x]
    extents = cast(list[int], [s.extent for s in windows])
    # tract fails on a Slice with a step where the size is open, or where it spans a whole axis of a Reshape.
    by_gather = portable() and any(s.stride > 1 and (s.taps == 1 or not isinstance(s.size, int)) for s in windows)

    def read_from(starts: Sequence[int]) -> Value:
        if not by_gather:  # Counted from the far end, the bounds are the same for any size.
            ends = [start + 1 - extent or END for start, extent in zip(starts, extents)]
            return typed(static_type, "Slice", x, starts, ends, axes, steps)
        part = x
        for axis, start, s in zip(axes, starts, windows):
            part = op.Gather(part, arange(s.count) * s.stride + start, axis=axis)
        return retyped(part, static_type)

    offsets = [range(0, extent, s.dilation) for extent, s in zip(extents, windows)]
    return list(map(read_from, itertools.product(*offsets)))


def _along(window: Window, axis: int, rank: int) -> list[Any]:
    shape: list[Any] = [1] * 2 * rank
    shape[axis], shape[rank + axis] = window.count, window.taps
    return shape


def _listed(window: Window) -> list[int] | None:
    """Where each tap of each window reads, if that is known and short."""
    _, count, taps, stride, dilation, before, _ = window
    if isinstance(count, Sym) or isinstance(taps, Sym) or isinstance(before, Sym) or not 0 < count * taps <= MAX_LISTED:
        return None
    listed = [0] * (count * taps)
    for tap in range(taps):
        first = tap * dilation - before
        listed[tap::taps] = range(first, first + count * stride, stride)
    return listed


def positions(window: Window, axis: int = 0, rank: int = 1) -> Value:
    """Where each tap of each window reads, laid out as [*windows, *taps] for `rank` axes."""
    shape = _along(window, axis, rank)
    if listed := _listed(window):
        return integers(listed, shape)
    starts = reshape(arange(window.count) * window.stride - window.before, (window.count, 1))
    return reshape(starts + arange(window.taps) * window.dilation, shape)


def _plain_positions(window: Window, axis: int, rank: int) -> Value:
    """tract keeps int64 numbers that come from open sizes symbolic, and then cannot multiply or clip them."""
    return positions(window, axis, rank).cast(INT32 if portable() else INT64)


def _offsets(window: Window, pitch: Dim, axis: int, rank: int, outside: Dim) -> Value:
    """`positions` times `pitch`, with `outside` wherever a tap meets the padding."""
    size = window.size
    if isinstance(size, int) and isinstance(pitch, int) and isinstance(outside, int) and (listed := _listed(window)):
        return integers([at * pitch if 0 <= at < size else outside for at in listed], _along(window, axis, rank))
    read = _plain_positions(window, axis, rank)
    offsets = op.Where((read >= 0) & (read < size), read * pitch, outside) if window.is_padded else read * pitch
    return offsets.cast(INT64)


def reads(windows: Windows) -> Value:
    """[*windows, *taps]: the pixel that each tap reads. The padding is one more pixel, after the last."""

    def build() -> Value:
        sizes, rank = [s.size for s in windows], len(windows)
        area = product(sizes)
        first, *others = (_offsets(s, product(sizes[axis + 1 :]), axis, rank, area) for axis, s in enumerate(windows))
        total = sum(others, first)
        return op.Min(total, area) if others and any(s.is_padded for s in windows) else total

    return current().shared((reads, *windows), build)


def _offsets_inside(window: Window, pitch: Dim, axis: int, rank: int) -> Value:
    last, step = window.size - 1, window.dilation
    if isinstance(last, int) and isinstance(pitch, int) and step == 1 and (listed := _listed(window)):
        return integers([min(max(at, 0), last) * pitch for at in listed], _along(window, axis, rank))
    read = _plain_positions(window, axis, rank)
    if step > 1:
        early, late = op.Max(-read, 0), op.Max(read - last, 0)
        read += ((early + (step - 1)) / step - (late + (step - 1)) / step) * step
    return (op.Min(op.Max(read, 0), last) * pitch).cast(INT64)


def reads_inside(windows: Windows) -> Value:
    """As `reads`, with each tap that meets the padding moved to the window's nearest tap that does not."""
    sizes, rank = [s.size for s in windows], len(windows)
    first, *others = (_offsets_inside(s, product(sizes[axis + 1 :]), axis, rank) for axis, s in enumerate(windows))
    return sum(others, first)


def holders(windows: Windows) -> Value:
    """[pixels, candidates]: the windows that may hold each pixel, or else one after the last. Sizes are known."""
    known: Any = windows
    none, pitch, total = prod(s.count for s in known), 1, np.zeros((1, 1), np.int64)
    for s in reversed(known):
        window = (np.arange(s.size)[:, None] + s.before) // s.stride - np.arange(-(-s.extent // s.stride))
        offsets = np.where((window >= 0) & (window < s.count), window * pitch, none)
        total, pitch = (offsets[:, None, :, None] + total[:, None]).reshape(s.size * len(total), -1), pitch * s.count
    return constant(total.clip(max=none))


def patches(x: Value, windows: Windows) -> Value:
    """From [..., *sizes, channels] to [..., *windows, *taps, channels]. With channels last, long runs are copied."""
    axis = x.rank - 1 - len(windows)
    flat = reshape(x, (*x.shape[:axis], product(x.shape[axis:-1]), x.shape[-1]))
    if any(s.is_padded for s in windows):
        flat = pad(flat, {axis: (0, 1)})
    return op.Gather(flat, reads(windows), axis=axis)


def selection(windows: Windows, like: Value) -> Value:
    """[pixels, *windows, *taps]: 1 where that tap reads that pixel. Sizes are known."""

    def build() -> Value:
        area = cast(int, product(s.size for s in windows))
        return op.Equal(integers(range(area), (area, *[1] * 2 * len(windows))), reads(windows))

    return indicator(current().shared((selection, *windows), build), like)
