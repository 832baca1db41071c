"""Pooling over regions of interest.

Regions differ in size, so each gets as many samples as the largest needs, and its spare ones do not count.
"""

from collections.abc import Sequence
from math import inf

from engine.build.builder import current
from engine.build.tensors import move_axis, only_where, reduce, reshape, widened
from engine.build.value import Value, op, scalar
from engine.ir.dims import Dim
from engine.ir.types import INT64
from engine.ops.define import composite
from engine.ops.indexing.adjoints import along
from engine.ops.sampling.taps import Taps, column, counting, linear_taps, nearest_taps, neighbourhoods

RANK = 5
"""Points have the axes: region, row of bins, column of bins, row within a bin, column within a bin."""


def _field(rois: Value, position: int) -> Value:
    return along(op.Gather(widened(rois), position, axis=1), 0, RANK)


def _takes_any_region(rois: Value) -> bool:
    """With fixed sizes, there must be samples enough for whatever regions the run brings."""
    return current().model.fixes_sizes and rois.constant is None


def _within_bin(count: Dim | Value, axis: int, dtype: int) -> Value:
    """0, 1, 2 and so on along `axis` of a bin. Of a tensor of counts, the largest is taken."""
    most = op.Max(reduce("ReduceMax", count), 1).cast(INT64) if isinstance(count, Value) else count
    return along(counting(most, dtype), 3 + axis, RANK)


def _largest(values: Value, used: Sequence[Value]) -> Value:
    """An empty bin gives zero."""
    inside = column(column(used[0] & used[1]))
    largest = reduce("ReduceMax", op.Where(inside, values, -inf), [3, 4, 5])
    return only_where(reduce("ReduceMax", inside.cast(values.dtype), [3, 4, 5]) > 0, largest)


@composite(
    "RoiAlign",
    wrt=(0, 1),
    statistics=(1,),
    flops=8,
    upgrades={16: lambda node: node.attributes.update(coordinate_transformation_mode="output_half_pixel")},
)
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    centred = coordinate_transformation_mode == "half_pixel"
    taps, used = [], []
    for axis, (bins, size) in enumerate(zip((output_height, output_width), x.shape[2:], strict=True)):
        start, end = (_field(rois, corner - axis) * spatial_scale - 0.5 * centred for corner in (1, 3))
        width = (end - start if centred else op.Max(end - start, 1)) / bins
        first = start + along(counting(bins, width.dtype), 1 + axis, RANK) * width
        count = scalar(sampling_ratio, width.dtype) if sampling_ratio > 0 else op.Ceil(width)
        if sampling_ratio <= 0 and _takes_any_region(rois):
            # Samples are over half a pixel apart, so these reach from just before the image to just behind it.
            skipped = op.Floor((-1 - first) / op.Max(width / op.Max(count, 1), 0.5) - 1.5)
            turn = op.Max(op.Min(skipped, count - 1), 0) + _within_bin(2 * size + 8, axis, width.dtype)
        else:
            turn = _within_bin(sampling_ratio if sampling_ratio > 0 else count, axis, width.dtype)
        used.append(turn < count)
        count = op.Max(count, 1)
        points = first + (turn + 0.5) * width / count
        indices, weights = linear_taps(op.Clip(points, 0, size - 1)).repeating_edges(size)
        weights = only_where(column((points >= -1) & (points <= size) & used[axis]), weights)
        taps.append(Taps(indices, weights / column(count) if mode == "avg" else weights))
    images = along(images, 0, RANK)
    if mode == "avg":
        return move_axis(_weighted_sums(widened(x), images, *taps), -1, 1).cast(x.dtype)
    # ONNX's max mode takes the largest weighted neighbour, not the largest interpolated value.
    return move_axis(_largest(neighbourhoods(widened(x), images, taps), used), -1, 1).cast(x.dtype)


def _weighted_sums(x: Value, images: Value, rows: Taps, columns: Taps) -> Value:
    """Two matrix products, down and then across: their size does not grow with the number of samples."""
    batch, channels, height, width = x.shape
    regions, bins_down, bins_across = rows.indices.shape[0], rows.indices.shape[1], columns.indices.shape[2]
    down = Taps(rows.indices + column(images) * height, rows.weights).matrix(batch * height, 3)
    strips = down @ reshape(move_axis(x, 1, -1), (batch * height, width * channels))
    across = reshape(columns.matrix(width, 3), (regions, 1, bins_across, width))
    return across @ reshape(strips, (regions, bins_down, width, channels))


@composite("MaxRoiPool", flops=1)
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    taps, used = [], []
    for axis, (bins, size) in enumerate(zip(pooled_shape, x.shape[2:], strict=True)):
        start, end = (_rounded(_field(rois, corner - axis) * spatial_scale) for corner in (2, 4))
        width, number = op.Max(end - start + 1, 1) / bins, along(counting(bins, start.dtype), 1 + axis, RANK)
        first = op.Clip(start + op.Floor(number * width), 0, size)
        stop = op.Clip(start + op.Ceil((number + 1) * width), 0, size)
        points = first + _within_bin(size if _takes_any_region(rois) else stop - first, axis, first.dtype)
        used.append(points < stop)
        taps.append(nearest_taps(points, start.dtype).repeating_edges(size))
    values = neighbourhoods(widened(x), _field(rois, 0).cast(INT64), taps)
    return move_axis(_largest(values, used), -1, 1).cast(x.dtype)


def _rounded(x: Value) -> Value:
    """Halves go away from zero, where Round takes them to the even number."""
    return op.Sign(x) * op.Floor(op.Abs(x) + 0.5)
