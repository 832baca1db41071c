"""Gradients of convolutions that mix many channels, as a few large matrix products."""

from engine.build.tensors import matrix_transpose, move_axis, reduce_sum, reshape, transpose
from engine.build.value import Value, op
from engine.ir.dims import divide, product
from engine.rules.conv.windows import Slides, is_pointwise, patches, selection


def _planes(x: Value) -> Value:
    return reshape(x, (*x.shape[:2], product(x.shape[2:])))


def _channel_rows(x: Value) -> Value:
    """A matrix with one row for each channel, across the whole batch."""
    batch, channels, *sizes = x.shape
    return reshape(move_axis(x, 1, 0), (channels, batch * product(sizes)))


def spread_pointwise(g: Value, w: Value) -> Value:
    return op.Conv(g, move_axis(w, 1, 0))


def spread_whole_batch(g: Value, w: Value, slides: Slides) -> Value:
    """One product for all images, so that the weights are read once; another puts each tap in its place."""
    batch, channels = g.shape[0], w.shape[1]
    windows, taps = product(g.shape[2:]), product(w.shape[2:])
    shares = op.Gemm(_channel_rows(g), reshape(w, (w.shape[0], channels * taps)), transA=1)
    shares = move_axis(reshape(shares, (batch, windows, channels, taps)), 2, 1)
    if not is_pointwise(slides):
        shares = reshape(shares, (batch * channels, windows * taps)) @ selection(slides, g)
    return reshape(shares, (batch, channels, *[s.size for s in slides]))


def correlate_each_image(x: Value, g: Value) -> Value:
    """For a pointwise convolution. The images stay where they are, and the small results are summed."""
    total = reduce_sum(_planes(g) @ matrix_transpose(_planes(x)), [0])
    return reshape(total, (*total.shape, *[1] * (x.rank - 2)))


def correlate_patches(x: Value, g: Value, slides: Slides, groups: int) -> Value:
    """`g` times the patches of `x`: one product for each group."""
    (batch, channels, *sizes), filters = x.shape, g.shape[1]
    each, kernel = divide(channels, groups), [s.taps for s in slides]
    rows, left = batch * product(g.shape[2:]), _channel_rows(g)
    if groups == 1:
        result = left @ reshape(patches(move_axis(x, 1, -1), slides), (rows, product(kernel) * each))
    else:
        x = transpose(reshape(x, (batch, groups, each, *sizes)), [1, 0, *range(3, x.rank + 1), 2])
        right = reshape(patches(x, slides), (groups, rows, product(kernel) * each))
        result = reshape(left, (groups, divide(filters, groups), rows)) @ right
    return move_axis(reshape(result, (filters, *kernel, each)), -1, 1)
