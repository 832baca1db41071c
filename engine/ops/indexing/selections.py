"""Operators that choose, reorder or overwrite elements by a rule of their own."""

from collections.abc import Sequence
from typing import Any

from engine.build.tensors import (
    arange,
    concat,
    expand,
    narrow,
    portable,
    reduce_sum,
    reshape,
    reshape_like,
    scatter_add,
    shape_of,
    zeros_like,
)
from engine.build.value import Value, constant, op, output_of
from engine.ir.attributes import Attributes
from engine.ir.definitions import DROPPING, PICKING, SIZED_BY_DATA
from engine.ir.dims import product
from engine.ir.graph import Node
from engine.ir.types import INT64, Type, normal_axis
from engine.ir.upgrade import Rewrite
from engine.ops.batching import along_axes
from engine.ops.define import Gradients, rule
from engine.ops.indexing.adjoints import along, from_the_front, shaped, uncopy, ungather
from engine.ops.shapes import entries, listed_axes, resized


def _top_k_type(attributes: Attributes, x: Type, k: Type) -> list[Type] | None:
    """ONNX's inference refuses K = 0, which runtimes take, and loses every size if K or the axis is open."""
    if k.shape != (1,):
        return None
    count: Any = k.value[0] if k.value else None
    shape = x.shape
    if shape is not None:
        axis = normal_axis(attributes.get("axis", -1), len(shape))
        if isinstance(count, int) and isinstance(size := shape[axis], int) and count > size:
            raise ValueError(f"it cannot take {count} of {size} elements")
        shape = (*shape[:axis], count, *shape[axis + 1 :])
    return [Type(x.dtype, shape), Type(INT64, shape)]


def _upgrade_top_k(node: Rewrite) -> None:
    node.inputs.append(node.constant([node.attributes.pop("k")]))


@rule(
    "TopK",
    DROPPING,
    all_outputs=True,
    result=_top_k_type,
    flops=32,
    upgrades={10: _upgrade_top_k},
    batching=along_axes(),
)
def top_k(g: list[Value], y: list[Value], x: Value, k: Value, *, axis: int = -1) -> Value:
    if 0 in (g[0].type.shape or ()):  # OpenVINO refuses to compute no indices.
        return zeros_like(x)
    # A Slice that takes all tells tract that both outputs have one length.
    indices = narrow(y[1], axis, 0, g[0].shape[axis]) if g[0].type.shape and portable() else y[1]
    return scatter_add(zeros_like(x), indices, g[0], axis)  # The transpose of a sum need not look for repeated indices.


@rule("Compress", SIZED_BY_DATA, PICKING, DROPPING)
def compress(g: Value, y: Value, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if axis is None or x.type.shape is None:
        return uncopy(g, x, lambda positions: op.Compress(positions, condition, axis=axis))
    kept = shaped(op.Compress(arange(x.shape[axis]), condition, axis=0), [g.shape[axis]])
    return ungather(g, kept, axis % x.rank, x.shape[axis])


@rule("Unique", SIZED_BY_DATA, flops=32)
def unique(g: Value, y: Value, x: Value, *, node: Node, axis: int | None = None) -> Value:
    """Equal elements share the gradient."""
    size, axis = (product(x.shape), 0) if axis is None else (x.shape[axis], axis)
    groups = output_of(node, 2, Type(INT64, (size,)))
    counts = output_of(node, 3, Type(INT64, (g.shape[axis],)))
    return reshape_like(op.Gather(g / along(counts.cast(g.dtype), axis, g.rank), groups, axis=axis), x)


def _compared(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = reshape(depth, ()).cast(INT64)
    wanted = op.Unsqueeze(from_the_front(indices, count), [axis])
    chosen = op.Equal(wanted, along(arange(count), axis, indices.rank + 1))
    return op.Where(chosen, op.Gather(values, 1), op.Gather(values, 0))


def _classes(_: Attributes, indices: Type, depth: Any, values: Type) -> dict[int, range]:
    return {0: range(int(depth.constant[0]))}


@rule("OneHot", wrt=(2,), settings=(0, 1), bounds=_classes, flops=1, decomposition=_compared)
def one_hot(g: Value, y: Value, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Gradients:
    masks = (op.OneHot(indices, depth, constant(pair, g.dtype), axis=axis) for pair in ((1, 0), (0, 1)))
    return None, None, concat([reshape(reduce_sum(g * mask), [1]) for mask in masks], 0)


def _mirrored(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    steps, ends = along(arange(x.shape[time_axis]), time_axis, x.rank), along(lengths, batch_axis, x.rank)
    return op.GatherElements(x, expand(op.Where(steps < ends, ends - 1 - steps, steps), x.shape), axis=time_axis)


@rule(
    "ReverseSequence",
    bounds=lambda given, x, _: {1: range(1, 1 + x.shape[given.get("time_axis", 0)])},
    flops=1,
    decomposition=_mirrored,
)
def reverse_sequence(g: Value, y: Value, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return op.ReverseSequence(g, lengths, batch_axis=batch_axis, time_axis=time_axis)


def _cropped_type(attributes: Attributes, x: Type, sizes: Type) -> Type:
    return x.plain if x.shape is None else resized(x, listed_axes(attributes, x.shape), entries(sizes))


@rule("CenterCropPad", result=_cropped_type)
def center_crop_pad(g: Value, y: Value, x: Value, sizes: Value, *, axes: Sequence[int] | None = None) -> Value:
    return op.CenterCropPad(g, shape_of(x) if axes is None else op.Gather(shape_of(x), axes), axes=axes)


@rule("TensorScatter", wrt=(0, 1))
def tensor_scatter(
    g: Value,
    y: Value,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Gradients:
    def of_update() -> Value:
        written = along(arange(update.shape[axis]), axis, update.rank)
        if starts:
            written += along(starts, 0, update.rank)
        if mode == "circular":
            written %= cache.shape[axis]
        return op.GatherElements(g, expand(written, update.shape), axis=axis)

    return lambda: op.TensorScatter(g, zeros_like(update), starts, axis=axis, mode=mode), of_update
