"""The weights' gradient for a target that fixes every size, tap by tap and in the plainest operators.

OpenVINO, like most accelerators, keeps the channels of images last. With fixed sizes, a Transpose that says so costs it
nothing. Images keep their rank until then, as a Reshape would copy them.
"""

import itertools
from collections.abc import Callable
from typing import Any

from engine.build.tensors import concat, matrix_transpose, move_axis, reduce_sum, reshape, transpose
from engine.build.value import Value, op
from engine.ir.dims import Dim, divide, product
from engine.ops.conv.layouts import as_kernel, flat_images
from engine.ops.conv.windows import Windows, padded, shifted


def correlate_pointwise(x: Value, g: Value) -> Value:
    """One product. Transposing a factor copies it, so with many pixels the narrower one is transposed."""
    x_rows, g_rows = _pixel_rows(x), _pixel_rows(g)
    sizes: Any = (*x_rows.shape, g.shape[1])
    pixels, channels, filters = sizes
    if channels < min(filters, pixels // 4):
        total = matrix_transpose(matrix_transpose(x_rows) @ g_rows)
    else:
        total = matrix_transpose(g_rows) @ x_rows
    return as_kernel(total, x)


def correlate_depthwise(x: Value, g: Value, windows: Windows) -> Value:
    """An elementwise product and a sum for each tap."""
    totals = [reduce_sum(g * part, [0, *range(2, g.rank)], keepdims=True) for part in _taps(x, windows)]
    return reshape(concat(totals, 2), (g.shape[1], 1, *[s.taps for s in windows]))


def correlate_groups(x: Value, g: Value, windows: Windows, groups: int) -> Value:
    """A matrix product for each tap and group."""
    each, filters, length = divide(x.shape[1], groups), divide(g.shape[1], groups), g.shape[0] * product(g.shape[2:])
    rows = reshape(_in_blocks(g, filters), (groups, length, filters))
    parts = _taps(x, windows, lambda images: _in_blocks(images, each), axis=0)
    totals = concat([matrix_transpose(rows) @ reshape(part, (groups, length, each)) for part in parts], -1)
    return move_axis(reshape(totals, (g.shape[1], *[s.taps for s in windows], each)), -1, 1)


def correlate_stem(x: Value, g: Value, windows: Windows) -> Value:
    """With few channels, all taps are stacked for one product an image."""
    (batch, filters, *counts), taps = g.shape, [s.taps for s in windows]
    products = flat_images(concat(_taps(x, windows), 1)) @ reshape(_pixel_rows(g), (batch, product(counts), filters))
    total = reshape(reduce_sum(products, [0]), (product(taps), x.shape[1], filters))
    return reshape(transpose(total, [2, 1, 0]), (filters, x.shape[1], *taps))


def _pixel_rows(x: Value) -> Value:
    """[batch * pixels, channels]."""
    batch, channels, *sizes = x.shape
    return reshape(move_axis(x, 1, -1), (batch * product(sizes), channels))


def _in_blocks(x: Value, each: Dim) -> Value:
    """[blocks, batch, *sizes, channels of each]."""
    batch, channels, *sizes = x.shape
    blocks = divide(channels, each)
    rows = reshape(_pixel_rows(x), (batch * product(sizes), blocks, each))
    return reshape(move_axis(rows, 1, 0), (blocks, batch, *sizes, each))


def _taps(x: Value, windows: Windows, arranged: Callable[[Value], Value] = lambda x: x, axis: int = 1) -> list[Value]:
    """What each tap reads in all the windows. `arranged` may move the channels, in blocks, to `axis`."""
    if len(windows) != 2 or not 1 < (stride := windows[0].stride) == windows[1].stride:
        return shifted(arranged(padded(x, windows, 2)), windows, 2)
    # Once the pixels are dealt out by their remainders, no stride is left.
    known: Any = windows
    whole = [s._replace(after=(s.count + (s.extent - 1) // stride) * stride - s.before - s.size) for s in known]
    dealt = arranged(op.SpaceToDepth(padded(x, whole, 2), blocksize=stride))
    lengths, parts = [divide(dealt.shape[axis], stride**2), *[s.count for s in windows]], []
    for down, across in itertools.product(*[range(0, s.extent, s.dilation) for s in known]):
        starts = [(down % stride * stride + across % stride) * lengths[0], down // stride, across // stride]
        parts.append(op.Slice(dealt, starts, [start + n for start, n in zip(starts, lengths)], [axis, 2, 3]))
    return parts
