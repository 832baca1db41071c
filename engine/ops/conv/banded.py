"""A depthwise convolution of narrow 2-D images and its two gradients, each as one matrix product for a channel.

The rows that a window covers are laid side by side. A banded matrix of the weights then slides along them.
"""

from typing import cast

from engine.build.builder import current
from engine.build.tensors import flatten, matrix_transpose, move_axis, reshape, transpose
from engine.build.value import Value, integers, op
from engine.ir.dims import Dim, divide
from engine.ops.conv.layouts import channel_rows, with_spare_row
from engine.ops.conv.windows import Windows, reads, selection
from engine.ops.windows import Window

NARROW = 12
"""Rows shorter than this are slow to move."""


def convolve(x: Value, w: Value, windows: Windows) -> Value:
    down, across = windows
    return _images(_covered(x, down), w, move_axis(selection([across], x), -1, 0), x, down.count)


def input_gradient(g: Value, w: Value, windows: Windows) -> Value:
    down, across = windows
    return _images(_readers(g, down), w, transpose(selection([across], g), [2, 1, 0]), g, down.size)


def correlate(x: Value, g: Value, windows: Windows, *, shares_readers: bool) -> Value:
    """The gradient of the band, summed along its diagonals. It can share the rows of `g` with `input_gradient`."""
    down, across = windows
    rows, images, widths = (_readers(g, down), x, [1, 0]) if shares_readers else (_covered(x, down), g, [0, 1])
    batch, channels, height, width = images.shape
    images = reshape(channel_rows(images), (channels, batch * height, width))
    if cast(int, width) < NARROW:
        band = matrix_transpose(rows) @ images
    else:  # Runtimes are slow to transpose a factor, so the smaller one is, and then the band.
        band = reshape(matrix_transpose(images) @ rows, (channels, width, down.taps, divide(rows.shape[2], down.taps)))
        band, widths = move_axis(band, 2, 1), widths[::-1]
    diagonals = flatten(transpose(selection([across], g), [2, *widths]))
    totals = op.Gemm(reshape(band, (channels * down.taps, across.count * across.size)), diagonals, transB=1)
    return reshape(totals, (channels, 1, down.taps, across.taps))


def _covered(x: Value, down: Window) -> Value:
    """For each window and tap, the row of `x` that it reads."""
    return _side_by_side(x, reads([down]))


def _readers(g: Value, down: Window) -> Value:
    """For each row of the image and each tap, the row of `g` whose window reads it there, or else zeros."""

    def build() -> Value:
        size, count, taps, before = cast(list[int], [down.size, down.count, down.taps, down.before])
        window_at = {window * down.stride - before: window for window in range(count)}
        listed = [window_at.get(row - tap * down.dilation, count) for row in range(size) for tap in range(taps)]
        return integers(listed, (size, taps))

    return _side_by_side(g, current().shared((_readers, down), build))


def _side_by_side(x: Value, chosen: Value) -> Value:
    """From [batch, channels, height, width] and [rows, taps] to [channels, batch * rows, taps * width]."""
    (batch, channels, height, width), (rows, taps) = x.shape, chosen.shape
    x = reshape(channel_rows(with_spare_row(x)), (channels, batch, height + 1, width))
    return reshape(op.Gather(x, chosen, axis=2), (channels, batch * rows, taps * width))


def _images(rows: Value, w: Value, diagonals: Value, source: Value, height: Dim) -> Value:
    """`diagonals` is [taps, width of `source`, new width]."""
    (batch, channels, *_), width = source.shape, diagonals.shape[-1]
    band = reshape(flatten(w, 3) @ flatten(diagonals), (channels, rows.shape[-1], width))
    return move_axis(reshape(rows @ band, (channels, batch, height, width)), 1, 0)
