"""Sampling at points that the model computes."""

from collections.abc import Sequence

import numpy as np

from engine.build.tensors import matrix_transpose, move_axis, reshape, widened
from engine.build.value import Value, constant, named, op
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.definitions import CHANNELS_FIRST, EVERY, LAYER, LINEAR
from engine.ir.dims import Dim, maximum, product
from engine.ir.graph import Node
from engine.ir.types import Type, tensor
from engine.ir.upgrade import Rewrite
from engine.ops.batching import by_row
from engine.ops.conv.rules import conv_flops
from engine.ops.define import composite, rule
from engine.ops.indexing.adjoints import along
from engine.ops.sampling.taps import (
    Taps,
    counting,
    cubic_weight,
    linear_taps,
    nearest_taps,
    neighbours,
    sample,
)
from engine.ops.shapes import entries


def _upgrade_grid_sample(node: Rewrite) -> None:
    node.attributes["mode"] = node.attributes.get("mode", "bilinear").removeprefix("bi")


@composite("GridSample", wrt=EVERY, flops=8, upgrades={20: _upgrade_grid_sample}, batching=by_row(0, 1))
def grid_sample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = op.Gather(widened(grid), x.rank - 3 - axis, axis=-1) + 1  # The grid lists the last axis first.
        points = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode.endswith("linear") and padding_mode != "zeros":
            points = _still_on_edge(points, size, padding_mode, align_corners)
        indices, weights = _grid_taps(points, mode.removeprefix("bi"))
        taps.append(_padded(Taps(indices, weights.cast(widened(x).dtype)), size, padding_mode, align_corners))
    return move_axis(sample(widened(x), taps), -1, 1).cast(x.dtype)


def _still_on_edge(points: Value, size: Dim, padding: str, align_corners: int) -> Value:
    """`points`, with no slope for those that lie exactly on the first or last element, as in PyTorch."""
    below = op.Floor(points)
    element = reshape(_padded(nearest_taps(below, points.dtype), size, padding, align_corners).indices, points.shape)
    return op.Where(op.Equal(points, below) & (op.Equal(element, 0) | op.Equal(element, size - 1)), below, points)


def _grid_taps(points: Value, mode: str) -> Taps:
    match mode:
        case "nearest":
            return nearest_taps(op.Round(points), points.dtype)
        case "linear":
            return linear_taps(points)
        case "cubic":
            indices, distances = neighbours(points, 2)
            return Taps(indices, cubic_weight(distances, -0.75))
    raise CannotDifferentiate(f"ONNX has no mode {mode!r}")


def _padded(taps: Taps, size: Dim, padding: str, align_corners: int) -> Taps:
    if padding == "zeros":
        return taps.zero_outside(size)
    if padding == "border":
        return taps.repeating_edges(size)
    # The mirror stands on the last element if corners are aligned, and else just past it.
    period = maximum(2 * size - 2, 1) if align_corners else 2 * size
    phase = taps.indices % period
    return Taps(op.Min(phase, op.Sub(period if align_corners else period - 1, phase)), taps.weights)


def _affine_grid_type(_: Attributes, theta: Type, size: Type) -> Type | None:
    if (sizes := entries(size)) is None or len(sizes) < 3:
        return None
    batch, _channels, *space = sizes
    return tensor(theta.dtype, [theta.shape[0] if theta.shape else batch, *space, len(space)])


@rule("AffineGrid", LINEAR, result=_affine_grid_type)
def affine_grid(g: Value, y: Value, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """The grid is theta times the identity's grid, which gains a coordinate of 1 for the translation."""
    batch, *space, _ = y.shape
    axes, g = len(space), widened(g)
    identity = constant(np.eye(axes, axes + 1)[None], g.dtype)
    base = reshape(op.AffineGrid(identity, [1, 1, *space], align_corners=align_corners), (product(space), axes))
    points = op.Pad(base, [0, 0, 0, 1], 1.0)
    return (matrix_transpose(reshape(g, (batch, product(space), axes))) @ points).cast(theta.dtype)


def _deformed_type(_: Attributes, x: Type, w: Type, offsets: Type, *rest: Type | None) -> Type | None:
    """There is an offset for each place of the result."""
    if not (x.shape and w.shape and offsets.shape):
        return None
    return Type(x.dtype, (x.shape[0], w.shape[0], *offsets.shape[2:]))


@composite("DeformConv", CHANNELS_FIRST, LAYER, wrt=EVERY, result=_deformed_type, flops=conv_flops)
def deformable_convolution(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    node: Node,
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    group: int = 1,
    offset_group: int = 1,
) -> Value:
    y = named(node.outputs[0])
    (batch, channels, *space), kernel, out = x.shape, w.shape[2:], y.shape[2:]
    images, rank, wide = batch * offset_group, len(space), widened(x)
    shifts = reshape(widened(offsets), (images, product(kernel), rank, product(out)))
    taps = []
    for axis, size in enumerate(space):
        within = counting(kernel[axis], wide.dtype) * (dilations[axis] if dilations else 1)
        corner = counting(out[axis], wide.dtype) * (strides[axis] if strides else 1) - (pads[axis] if pads else 0)
        shift = reshape(op.Gather(shifts, axis, axis=2), (images, *kernel, *out))
        points = along(within, axis, 2 * rank) + along(corner, rank + axis, 2 * rank) + shift
        taps.append(linear_taps(reshape(points, (images, product(kernel) * product(out)))).zero_outside(size))
    patches = sample(reshape(wide, (images, channels // offset_group, *space)), taps)
    if mask:
        patches *= reshape(widened(mask), (*patches.shape[:2], 1))
    filters = reshape(widened(w), (group, w.shape[0] // group, product(w.shape[1:])))
    columns = reshape(matrix_transpose(patches), (batch, group, filters.shape[2], product(out)))
    result = reshape(filters @ columns, y.shape)
    return (result + along(widened(bias), 1, y.rank) if bias else result).cast(x.dtype)
