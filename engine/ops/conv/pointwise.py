"""Gradients of convolutions that read one pixel at a time, and so are matrix products."""

from engine.build.tensors import flatten, matrix_transpose, move_axis, reduce_sum, reshape
from engine.build.value import Value, op
from engine.ir.dims import product
from engine.ops.conv.layouts import as_kernel, channel_rows, flat_images, is_crowded, pixel_rows, with_spare_row


def spread_each_image(g: Value, w: Value) -> Value:
    return op.Conv(g, move_axis(w, 1, 0))


def spread_whole_batch(g: Value, w: Value) -> Value:
    """One product for all images, so that the weights are read once."""
    (batch, _, *sizes), channels = g.shape, w.shape[1]
    total = reshape(pixel_rows(g) @ flatten(w), (batch, product(sizes), channels))
    return reshape(matrix_transpose(total), (batch, channels, *sizes))


def correlate_each_image(x: Value, g: Value) -> Value:
    """The images stay where they are, and the small results are summed."""
    if is_crowded(x) or is_crowded(g):
        x, g = with_spare_row(x), with_spare_row(g)
    return as_kernel(reduce_sum(flat_images(g) @ matrix_transpose(flat_images(x)), [0]), x)


def correlate_whole_batch(x: Value, g: Value) -> Value:
    if product(x.shape[2:]) == 1:
        return as_kernel(op.Gemm(pixel_rows(g), pixel_rows(x), transA=1), x)
    return as_kernel(op.Gemm(channel_rows(g), channel_rows(x), transB=1), x)
