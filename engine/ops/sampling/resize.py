"""Resize as ONNX defines it, one axis after another. `departures` says where ONNX Runtime does otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from engine.build.tensors import arange, full, narrow, only_where, reduce_sum, reshape, shape_of, widened
from engine.build.value import Value, named, op, scalar
from engine.errors import CannotDifferentiate
from engine.ir.definitions import RESAMPLING
from engine.ir.dims import Dim, divide, product
from engine.ir.graph import Node
from engine.ir.types import FLOAT, INT32, INT64, normal_axes
from engine.ops.batching import Batch, Batched, as_rows_of_one, only
from engine.ops.define import Decomposed, Gradients, rule
from engine.ops.indexing.adjoints import shaped, uncopy, with_size
from engine.ops.sampling import resize_departures as departures
from engine.ops.sampling.resize_sizes import CROP, Resizing, resize_type
from engine.ops.sampling.resize_upgrades import from_opset_10, from_opset_11
from engine.ops.sampling.taps import Taps, counting, cubic_weight, linear_taps, nearest_taps, neighbours

LONGEST_DENSE = 1024
"""Up to this length, a product with an axis's whole matrix is quicker than scattering each tap."""


@dataclass
class Axis:
    """How one axis is resized. `scale` is a scalar, and `region` is the start and end of a crop."""

    index: int
    old: Dim
    new: Dim
    scale: Value
    region: Value | None = None


def _batched_resize(x: Value, *settings: Value | None, node: Node, axes: Sequence[int] = ()) -> Batched:
    """Images that keep their number go through one node."""
    roi, scales, sizes = (*settings, None, None, None)[:3]
    how = Resizing(node.attributes, named(node.outputs[0]), x, roi, scales, sizes)
    if not only([0], [x, *settings]) or not isinstance(x, Batch) or how.coordinates == CROP:
        return None
    if 0 not in normal_axes(axes, len(x.each)) if axes else scales and (scales.constant or ())[:1] == (1,):
        return as_rows_of_one(node, [x, *settings])
    if not axes and sizes and (sizes.type.value or ())[:1] == x.each[:1] and not how.keeps_aspect_ratio:
        rows = op.Concat([x.size * x.each[0]], narrow(sizes, 0, 1, len(x.each) - 1), axis=0)
        return as_rows_of_one(node, [x, roi, scales, rows])
    return None


@rule(
    "Resize",
    RESAMPLING,
    wrt=(0, 1),
    statistics=(1,),
    settings=(1, 2),
    result=resize_type,
    flops=8,
    upgrades={11: from_opset_10, 13: from_opset_11},
    batching=_batched_resize,
)
def resize(
    g: Value,
    y: Value,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    node: Node,
    mode: str = "nearest",
) -> Gradients | Decomposed:
    how = Resizing(node.attributes, y, x, roi, None if sizes else scales, sizes)
    departures.refuse_departures(how)
    if mode == "nearest":
        if x.type.shape is None or how.coordinates == CROP or departures.may_be_skipped(how):
            return _by_positions(g, how), None
        if factors := _repeats(how):
            # tract pools only a known number of channels.
            planes = g if isinstance(g.shape[1], int) else reshape(g, (product(g.shape[:2]), 1, *g.shape[2:]))
            means = op.AveragePool(widened(planes), kernel_shape=factors, strides=factors)
            totals = (means * product(factors)).cast(g.dtype)
            return totals if planes is g else reshape(totals, x.shape), None
    real = g.dtype  # A quantized tensor is blended as floats.
    return Decomposed(lambda x, roi=None, *_: _resized(how._replace(x=widened(x.cast(real)), roi=roi), mode).cast(real))


def _by_positions(g: Value, how: Resizing) -> Value:
    """The gradient of any nearest Resize: the same node, run on the elements' positions, tells where each went."""
    inputs = how.roi and widened(how.roi), how.scales, how.sizes

    def resized(numbers: Value) -> Value:
        return op.Resize(numbers, *inputs, **how.attributes | {"extrapolation_value": None})

    if how.coordinates == CROP:
        g = only_where(resized(full(shape_of(how.x), 1, INT32)) > 0, g)
    return uncopy(g, how.x, lambda positions: resized(positions.cast(INT32)))


def _repeats(how: Resizing) -> list[int] | None:
    """How often each element is repeated along each axis of space, if that is all that happens."""
    x, y, coordinates = how.x, how.y, how.coordinates
    rounding = how.attributes.get("nearest_mode", "round_prefer_floor")
    in_blocks = rounding == "floor" if coordinates == "asymmetric" else "half" in coordinates and "round" in rounding
    whole = not (how.scales and any(scale % 1 for scale in how.scales.constant or ()))
    if not (in_blocks and whole and 3 <= x.rank <= 5) or 0 in x.shape:
        return None
    factors = [n for old, new in zip(x.shape, y.shape) if isinstance(n := divide(new, old), int) and n * old == new]
    return factors[2:] if len(factors) == x.rank and factors[:2] == [1, 1] and all(factors) else None


def _resized(how: Resizing, mode: str) -> Value:
    result, axes = how.x, _axes(how)
    for axis in axes:
        taps = _nearest(axis, how) if mode == "nearest" else _blended(axis, mode, how)
        # An image's sides are short beside the image; a signal of unknown length may have millions of samples.
        dense = axis.old <= LONGEST_DENSE if isinstance(axis.old, int) else len(axes) > 1 and result.rank > 3
        result = (_by_matrix if dense else _by_taps)(result, axis, taps)
    if how.coordinates == CROP:
        # Whether a point on the edge lies outside the input is a matter of rounding, so Resize itself is asked.
        inputs = full(how.x.shape, 0, FLOAT), how.roi and how.roi.cast(FLOAT), how.scales, how.sizes
        outside = op.Resize(*inputs, **how.attributes | {"extrapolation_value": 1.0})
        result = op.Where(shaped(outside, result.shape) > 0, 0.0, result)
        result = departures.nan_if_wrongly_extrapolated(how, result, outside)
    return departures.nan_if_perhaps_skipped(how, result, {axis.index: axis.scale for axis in axes})


def _axes(how: Resizing) -> list[Axis]:
    """The axes that may change."""
    x, y, factors, axes = how.x, how.y, how.factors(), []
    for entry, (index, factor) in enumerate(factors.items()):
        if x.shape[index] == y.shape[index] if how.sizes and not how.keeps_aspect_ratio else factor.constant == (1,):
            continue
        scale = departures.applied_scale(how, index, factors)
        axes.append(axis := Axis(index, x.shape[index], y.shape[index], scale.cast(x.dtype)))
        if how.roi and how.coordinates == CROP:
            region = op.Gather(how.roi, [entry, entry + len(factors)]).cast(x.dtype)
            axis.region = departures.applied_region(region, scale)
    return axes


def _nearest(axis: Axis, how: Resizing) -> Taps:
    """Runtimes differ in how they round, so Resize itself is asked where each element comes from."""
    rounding = {name: how.attributes.get(name) for name in ("coordinate_transformation_mode", "nearest_mode")}
    target = (None, [axis.new]) if how.sizes else (reshape(axis.scale.cast(FLOAT), [1]),)
    sources = op.Resize(arange(axis.old).cast(INT32), None, *target, **rounding)
    return nearest_taps(shaped(sources, [axis.new]), axis.scale.dtype)


def _points(axis: Axis, coordinates: str) -> Value:
    """Where each new element lies among the old ones."""
    dtype = axis.scale.dtype
    i, old, new = counting(axis.new, dtype), scalar(axis.old, dtype), scalar(axis.new, dtype)
    match coordinates:
        case "asymmetric":
            return i / axis.scale
        case "half_pixel":
            return (i + 0.5) / axis.scale - 0.5
        case "pytorch_half_pixel":
            return only_where(new > 1, (i + 0.5) / axis.scale - 0.5)
        case "half_pixel_symmetric":
            return (old - new / axis.scale) / 2 + (i + 0.5) / axis.scale - 0.5
        case "align_corners":
            return i * (old - 1) / op.Max(new - 1, 1)
        case "tf_crop_and_resize" if axis.region:
            start, end = op.Gather(axis.region, 0), op.Gather(axis.region, 1)
            # tract takes a factor that is a bare size for a mask, and never finishes following it through the taps.
            last = op.Abs(old - 1)
            spaced = start * last + i * (end - start) * last / op.Max(new - 1, 1)
            return op.Where(new > 1, spaced, 0.5 * (start + end) * last)
    raise CannotDifferentiate(f"coordinate_transformation_mode {coordinates!r} is unknown, or lacks its roi")


def _blended(axis: Axis, mode: str, how: Resizing) -> Taps:
    settings, points, antialias = how.attributes, _points(axis, how.coordinates), how.attributes.get("antialias")
    if mode == "linear" and not antialias:
        taps = linear_taps(points)
    else:
        radius = 1 if mode == "linear" else 2
        squeeze = op.Min(axis.scale, 1) if antialias else 1  # Shrinking widens the kernel.
        indices, distances = neighbours(points, _reach(radius, axis.scale) if antialias else radius)
        distances *= squeeze
        a = settings.get("cubic_coeff_a", -0.75)
        taps = Taps(indices, op.Max(1 - distances, 0) if mode == "linear" else cubic_weight(distances, a))
    taps = taps.zero_outside(axis.old) if settings.get("exclude_outside") else taps.repeating_edges(axis.old)
    if antialias or settings.get("exclude_outside"):
        taps = taps.normalized()
    return taps


def _reach(radius: int, scale: Value) -> int | Value:
    if scale.constant and scale.constant[0] > 0:
        return ceil(radius / min(float(scale.constant[0]), 1))
    return op.Ceil(radius / op.Min(scale, 1)).cast(INT64)


def _by_matrix(x: Value, axis: Axis, taps: Taps) -> Value:
    matrix = taps.matrix(axis.old)
    before, after = product(x.shape[: axis.index]), product(x.shape[axis.index + 1 :])
    if after == 1:
        result = op.Gemm(reshape(x, (before, axis.old)), matrix, transB=1)
    else:
        result = matrix @ reshape(x, (before, axis.old, after))
    return reshape(result, with_size(x.shape, axis.index, axis.new))


def _by_taps(x: Value, axis: Axis, taps: Taps) -> Value:
    weights = reshape(taps.weights, taps.weights.shape + (1,) * (x.rank - 1 - axis.index))
    return reduce_sum(op.Gather(x, taps.indices, axis=axis.index) * weights, [axis.index + 1])
