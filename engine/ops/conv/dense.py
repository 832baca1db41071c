"""Gradients of convolutions that mix many channels, as a few large matrix products."""

from engine.build.tensors import concat, flatten, matrix_transpose, move_axis, reshape
from engine.build.value import Value, op
from engine.ir.dims import divide, product
from engine.ops.conv.layouts import batch_last, by_group, channel_rows, channels_last
from engine.ops.conv.windows import Windows, padded, reads, selection, shifted
from engine.ops.windows import Window


def spread_whole_batch(g: Value, w: Value, windows: Windows) -> Value:
    """One product for all images, so that the weights are read once; another puts each tap in its place."""
    batch, channels = g.shape[0], w.shape[1]
    n_windows, taps = product(g.shape[2:]), product(w.shape[2:])
    shares = op.Gemm(channel_rows(g), flatten(w), transA=1)
    shares = move_axis(reshape(shares, (batch, n_windows, channels, taps)), 2, 1)
    shares = op.Gemm(flatten(shares, axis=2), flatten(selection(windows, g)), transB=1)
    return reshape(shares, (batch, channels, *[s.size for s in windows]))


def correlate_whole_batch(x: Value, g: Value, windows: Windows) -> Value:
    """A product picks the patches in the weights' own order, so the result, which is larger, needs no transposing."""
    (batch, channels, *sizes), kernel = x.shape, [s.taps for s in windows]
    area, n_windows, taps = product(sizes), product(g.shape[2:]), product(kernel)
    chosen = move_axis(reshape(selection(windows, g), (1, area, n_windows, taps)), 2, 1)
    columns = reshape(reshape(x, (batch, 1, channels, area)) @ chosen, (batch * n_windows, channels * taps))
    return reshape(channel_rows(g) @ columns, (g.shape[1], channels, *kernel))


def _patches(x: Value, windows: Windows, groups: int) -> Value:
    """[groups, batch * windows, taps * channels of each]. With channels last, Gather copies long runs."""
    images = channels_last(x, groups, padded=any(s.is_padded for s in windows))
    batch, _, each = images.shape[-3:]
    shape = by_group(groups, batch * product(s.count for s in windows), product(s.taps for s in windows) * each)
    return reshape(op.Gather(images, reads(windows), axis=images.rank - 2), shape)


def correlate_patches(x: Value, g: Value, windows: Windows, groups: int) -> Value:
    """`g` times the patches of `x`."""
    total = channel_rows(g, groups) @ _patches(x, windows, groups)
    return move_axis(reshape(total, (g.shape[1], *[s.taps for s in windows], divide(x.shape[1], groups))), -1, 1)


def _readers(g: Value, windows: Windows, groups: int) -> Value:
    """At stride 1, the windows that read a pixel are a patch of `g`, with its taps in reverse."""
    turned = [Window(s.count, s.size, s.taps, 1, -s.dilation, -s.before, after=s.extent) for s in windows]
    return _patches(g, turned, groups)


def spread_readers(g: Value, w: Value, windows: Windows, groups: int) -> Value:
    """The patches of `g` times the weights."""
    readers, (filters, each, *kernel) = _readers(g, windows, groups), w.shape
    batch, sizes = g.shape[0], [s.size for s in windows]
    by_tap = matrix_transpose(reshape(w, by_group(groups, divide(filters, groups) * each, product(kernel))))
    total = readers @ reshape(by_tap, by_group(groups, readers.shape[-1], each))
    total = reshape(move_axis(total, -2, 0), (batch, product(sizes), groups * each))
    return reshape(matrix_transpose(total), (batch, groups * each, *sizes))


def correlate_readers(x: Value, g: Value, windows: Windows, groups: int) -> Value:
    """`x` times the patches of `g`, which it shares with `spread_readers`."""
    filters, each, kernel = g.shape[1], divide(x.shape[1], groups), [s.taps for s in windows]
    total = channel_rows(x, groups) @ _readers(g, windows, groups)
    total = reshape(total, by_group(groups, each * product(kernel), divide(filters, groups)))
    return reshape(matrix_transpose(total), (filters, each, *kernel))


def correlate_taps(x: Value, g: Value, windows: Windows, groups: int) -> Value:
    """One product for each tap and group. Nothing larger than `x` is made."""
    filters, each, length = g.shape[1], divide(x.shape[1], groups), g.shape[0] * product(g.shape[2:])
    rows = reshape(batch_last(g), (groups, divide(filters, groups), length))
    parts = shifted(padded(batch_last(x), windows, 1), windows, 1)
    totals = concat([rows @ matrix_transpose(reshape(part, (groups, each, length))) for part in parts], 2)
    return move_axis(reshape(totals, (filters, *[s.taps for s in windows], each)), -1, 1)
