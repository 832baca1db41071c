"""A depthwise convolution of narrow 2-D images and its two gradients, each as one matrix product for a channel.

The rows that a window covers are laid side by side. A banded matrix of the weights then slides along them.
"""

from typing import cast

from engine.build.builder import current
from engine.build.tensors import flatten, matrix_transpose, move_axis, reshape, transpose
from engine.build.value import Value, integers, op
from engine.ir.dims import Dim
from engine.ops.conv.layouts import channel_rows, with_spare_row
from engine.ops.conv.windows import Windows, reads, selection
from engine.ops.windows import Window


def convolve(x: Value, w: Value, windows: Windows) -> Value:
    down, across = windows
    return _images(_covered(x, down), w, move_axis(selection([across], x), -1, 0), x, down.count)


def input_gradient(g: Value, w: Value, windows: Windows) -> Value:
    down, across = windows
    return _images(_readers(g, down), w, transpose(selection([across], g), [2, 1, 0]), g, down.size)


def correlate(x: Value, g: Value, windows: Windows) -> Value:
    """The gradient of the band, summed along its diagonals. It shares the rows of `g` with `input_gradient`."""
    down, across = windows
    band = matrix_transpose(_readers(g, down)) @ _rows(x)
    return _diagonal_sums(band, transpose(selection([across], g), [2, 1, 0]), down)


def correlate_wide(x: Value, g: Value, windows: Windows) -> Value:
    """As `correlate`, from the rows of `x`, so that a stride adds no zeros. The smaller factor is transposed."""
    down, across = windows
    band = reshape(matrix_transpose(_rows(g)) @ _covered(x, down), (x.shape[1], across.count, down.taps, across.size))
    return _diagonal_sums(move_axis(band, 2, 1), transpose(selection([across], g), [2, 1, 0]), down)


def _diagonal_sums(band: Value, diagonals: Value, down: Window) -> Value:
    """`diagonals` is [taps, windows, width]."""
    channels, (taps, count, width) = band.shape[0], diagonals.shape
    totals = op.Gemm(reshape(band, (channels * down.taps, count * width)), flatten(diagonals), transB=1)
    return reshape(totals, (channels, 1, down.taps, taps))


def _rows(x: Value) -> Value:
    batch, channels, height, width = x.shape
    return reshape(channel_rows(x), (channels, batch * height, width))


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
