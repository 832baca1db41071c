"""Resize, which works on one axis after another."""

from dataclasses import dataclass
from math import ceil

from engine.build.tensors import (
    arange,
    full,
    only_where,
    reduce,
    reduce_sum,
    reshape,
    scatter_add,
    shape_of,
    widened,
)
from engine.build.value import Value, op, scalar, vector
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, divide, product
from engine.ir.graph import Node
from engine.ir.types import FLOAT, INT32, INT64
from engine.rules.indexing.adjoints import shaped, uncopy, with_size
from engine.rules.registry import Gradients, Lowering, rule
from engine.rules.sampling.taps import Taps, column, counting, cubic_weight, linear_taps, nearest_taps, neighbours

LONGEST_DENSE = 1024
"""Up to this length, a product with an axis's whole matrix is quicker than scattering each tap."""
CROP = "tf_crop_and_resize"


@dataclass
class Axis:
    """How one axis is resized. `scale` is a scalar, and `region` is the start and end of a crop."""

    index: int
    old: Dim
    new: Dim
    scale: Value
    region: Value | None
    by_size: bool


@rule("Resize", wrt=(0, 1), statistics=(1,))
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
    keep_aspect_ratio_policy: str = "stretch",
) -> Gradients | Lowering:
    settings = node.attributes
    if mode == "nearest" and (x.type.shape is None or keep_aspect_ratio_policy != "stretch"):
        return _by_positions(g, x, settings, roi, scales, sizes), None
    if mode == "nearest" and (factors := _repeats(x, y, None if sizes else scales, settings)):
        return (op.AveragePool(widened(g), kernel_shape=factors, strides=factors) * product(factors)).cast(
            g.dtype
        ), None

    def compute(x: Value, roi: Value | None = None, *_: Value | None) -> Value:
        result = widened(x)
        axes = _axes(result, y, roi, scales, sizes, settings)
        for axis in axes:
            taps = _nearest(axis, result.dtype, settings) if mode == "nearest" else _blended(axis, mode, settings)
            # An image's sides are short beside the image; a signal of unknown length may have millions of samples.
            dense = axis.old <= LONGEST_DENSE if isinstance(axis.old, int) else len(axes) > 1 and x.rank > 3
            result = (_by_matrix if dense else _by_taps)(result, axis, taps)
        return result.cast(x.dtype)

    return Lowering(compute)


def _coordinates(settings: Attributes) -> str:
    return str(settings.get("coordinate_transformation_mode", "half_pixel"))


def _listed(settings: Attributes, rank: int) -> list[int]:
    return [axis % rank for axis in settings.get("axes") or range(rank)]


def _repeats(x: Value, y: Value, scales: Value | None, settings: Attributes) -> list[int] | None:
    """How often each element is repeated along each axis of space, if that is all that happens."""
    rounding = settings.get("nearest_mode", "round_prefer_floor")
    if not (
        rounding == "floor"
        if _coordinates(settings) == "asymmetric"
        else "half_pixel" in _coordinates(settings) and "round" in rounding
    ):
        return None
    if not 3 <= x.rank <= 5 or 0 in x.shape or (scales and any(scale % 1 for scale in scales.constant or [0.5])):
        return None
    factors = [n for old, new in zip(x.shape, y.shape) if isinstance(n := divide(new, old), int) and n * old == new]
    return factors[2:] if len(factors) == x.rank and factors[:2] == [1, 1] and all(factors) else None


def _axes(
    x: Value, y: Value, roi: Value | None, scales: Value | None, sizes: Value | None, settings: Attributes
) -> list[Axis]:
    """The axes that may change."""
    listed, policy = _listed(settings, x.rank), settings.get("keep_aspect_ratio_policy", "stretch")
    by_size = sizes is not None and policy == "stretch"
    if sizes is not None:
        scales = sizes.cast(FLOAT) / vector([x.shape[axis] for axis in listed]).cast(FLOAT)
    assert scales
    axes = []
    for entry, index in enumerate(listed):
        old, new, scale = x.shape[index], y.shape[index], op.Gather(scales, entry)
        if sizes is not None and not by_size:
            scale = reduce("ReduceMin" if policy == "not_larger" else "ReduceMax", scales)
        region = op.Gather(roi, [entry, entry + len(listed)]) if roi and _coordinates(settings) == CROP else None
        unscaled = old == new if by_size else scale.constant == (1,)
        if not unscaled or (region and region.constant != (0, 1)):
            axes.append(Axis(index, old, new, scale.cast(x.dtype), region and region.cast(x.dtype), by_size))
    return axes


def _nearest(axis: Axis, dtype: int, settings: Attributes) -> Taps:
    """Runtimes differ in how they round, so Resize itself is asked where each element comes from."""
    names = ("coordinate_transformation_mode", "nearest_mode")
    target = (None, [axis.new]) if axis.by_size else (reshape(axis.scale.cast(FLOAT), [1]),)
    numbers = (arange(axis.old) + 1).cast(INT32)  # From 1, as 0 comes back for a point outside a crop.
    region = axis.region and axis.region.cast(FLOAT)
    sources = op.Resize(numbers, region, *target, **{name: settings.get(name) for name in names})
    return nearest_taps(shaped(sources, [axis.new]) - 1, dtype).zero_outside(axis.old)


def _by_positions(g: Value, x: Value, settings: Attributes, *how: Value | None) -> Value:
    def resized(numbers: Value) -> Value:
        return op.Resize(numbers, *how, **settings | {"extrapolation_value": None})

    if _coordinates(settings) == CROP:
        g = only_where(resized(full(shape_of(x), 1, INT32)) > 0, g)
    return uncopy(g, x, lambda positions: resized(positions.cast(INT32)))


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
            spread = start * (old - 1) + i * (end - start) * (old - 1) / op.Max(new - 1, 1)
            return op.Where(new > 1, spread, 0.5 * (start + end) * (old - 1))
    raise CannotDifferentiate(f"coordinate_transformation_mode {coordinates!r} is unknown, or lacks its roi")


def _blended(axis: Axis, mode: str, settings: Attributes) -> Taps:
    points, antialias = _points(axis, _coordinates(settings)), settings.get("antialias")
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
    if axis.region:
        taps = Taps(taps.indices, only_where(column((points >= 0) & (points <= axis.old - 1)), taps.weights))
    return taps


def _reach(radius: int, scale: Value) -> int | Value:
    if scale.constant and scale.constant[0] > 0:
        return int(ceil(radius / min(scale.constant[0], 1)))
    return op.Ceil(radius / op.Min(scale, 1)).cast(INT64)


def _by_matrix(x: Value, axis: Axis, taps: Taps) -> Value:
    matrix = scatter_add(full((axis.new, axis.old), 0, x.dtype), *taps, 1)
    before, after = product(x.shape[: axis.index]), product(x.shape[axis.index + 1 :])
    if after == 1:
        result = op.Gemm(reshape(x, (before, axis.old)), matrix, transB=1)
    else:
        result = matrix @ reshape(x, (before, axis.old, after))
    return reshape(result, with_size(x.shape, axis.index, axis.new))


def _by_taps(x: Value, axis: Axis, taps: Taps) -> Value:
    weights = reshape(taps.weights, taps.weights.shape + (1,) * (x.rank - 1 - axis.index))
    return reduce_sum(op.Gather(x, taps.indices, axis=axis.index) * weights, [axis.index + 1])
