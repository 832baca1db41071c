"""Operators that repeat, join or split tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.build.tensors import concat, expand, reduce_sum, reshape, shape_of, split, zeros_like
from engine.build.value import Value, named, op, scalar, several
from engine.ir.attributes import Attributes
from engine.ir.definitions import CAUSAL, DROPPING, EVERY, LAYOUT, MIXING, MOVING, PICKING, REPEATING, Ties
from engine.ir.dims import broadcast, divide
from engine.ir.graph import Node
from engine.ir.types import Type, is_small, normal_axis, tensor
from engine.ir.upgrade import Rewrite
from engine.ops.batching import Batch, Batched, aligned, along_axes, over_last_axes
from engine.ops.define import Gradients, rule
from engine.ops.elements import Elements, as_array, as_elements, for_each
from engine.ops.indexing.adjoints import diagonals
from engine.ops.shapes import entries, like_input, same_size


def _expand_type(_: Attributes, x: Type, target: Type) -> Type:
    if x.shape is None or (wanted := entries(target)) is None:
        return Type(x.dtype, None)
    extra = len(wanted) - len(x.shape)
    pairs = zip([1] * extra + list(x.shape), [1] * -extra + list(wanted))
    return tensor(
        x.dtype,
        [broadcast(a, b) if b is not None else a if isinstance(a, int) and a != 1 else None for a, b in pairs],
    )


def _expand_elements(_: Attributes, result: Type, x: Type, target: Type) -> Elements:
    return x.value and for_each(lambda item: item, result, x)


def _batched_expand(x: Value, sizes: Value, *, node: Node) -> Batched:
    shape = named(node.outputs[0]).shape
    return None if isinstance(sizes, Batch) else expand(aligned(x, len(shape)), (x.shape[0], *shape))


@rule(
    "Expand",
    LAYOUT,
    REPEATING,
    broadcasts=True,
    result=_expand_type,
    elements=_expand_elements,
    batching=_batched_expand,
)
def expanded(g: Value, y: Value, x: Value, shape: Value) -> Value:
    return g


def _tile_type(_: Attributes, x: Type, repeats: Type) -> Type | None:
    if x.shape is None or (times := entries(repeats)) is None:
        return None
    return tensor(x.dtype, [None if n is None else dim * n for dim, n in zip(x.shape, times, strict=True)])


def _batched_tile(x: Value, repeats: Value) -> Batched:
    return None if isinstance(repeats, Batch) else op.Tile(x, op.Concat([1], repeats, axis=0))


@rule("Tile", LAYOUT, REPEATING, result=_tile_type, batching=_batched_tile)
def tiled(g: Value, y: Value, x: Value, repeats: Value) -> Value:
    """Give each axis of copies an axis of its own, and sum over those."""
    if repeats.constant is not None and x.type.shape is not None:
        copies = reshape(g, [size for pair in zip(repeats.constant, x.shape) for size in pair])
    else:
        pairs = op.Concat(op.Unsqueeze(repeats, [1]), op.Unsqueeze(shape_of(x), [1]), axis=1)
        copies = op.Reshape(g, op.Reshape(pairs, [-1]), allowzero=1)
    return reduce_sum(copies, range(0, 2 * y.rank, 2))


def concat_type(attributes: Attributes, *parts: Type) -> Type:
    shapes = [part.shape for part in parts if part.shape is not None]
    if not shapes:
        return Type(parts[0].dtype, None)
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError("its inputs differ in rank")
    axis = normal_axis(attributes["axis"], len(shapes[0]))
    dims: list[Any] = list(shapes[0])
    for shape in shapes[1:]:
        dims = [a + b if i == axis else same_size(a, b) for i, (a, b) in enumerate(zip(dims, shape))]
    if len(shapes) < len(parts):
        dims[axis] = None
    return tensor(parts[0].dtype, dims)


def _concat_elements(attributes: Attributes, result: Type, *parts: Type) -> Elements:
    if all(part.value is None for part in parts) or not all(is_small(part.shape) for part in parts):
        return None
    if attributes["axis"] == 0 and all(part.value is not None for part in parts):
        return tuple([item for part in parts for item in part.value or ()])
    return as_elements(np.concatenate([as_array(part) for part in parts], attributes["axis"]))


def _concat_ties(_: Attributes, parts: Sequence[Type], outputs: Sequence[Type]) -> Ties:
    """Where the result's size is fixed, so is each part's: along the axis, an open size would leave it open."""
    sizes = outputs[0].shape or ()
    return [(dim, size) for part in parts for dim, size in zip(part.shape or (), sizes) if isinstance(size, int)]


@rule(
    "Concat",
    MIXING,
    MOVING,
    wrt=EVERY,
    sign=min,
    result=concat_type,
    elements=_concat_elements,
    ties=_concat_ties,
    batching=along_axes(EVERY),
)
def concatenated(g: Value, y: Value, *parts: Value, axis: int) -> Gradients:
    if len(parts) == 1:
        return [g]
    if all(part.type.shape is not None for part in parts):
        return split(g, [part.shape[axis] for part in parts], axis)
    lengths = concat([op.Gather(shape_of(part), [axis]) for part in parts], 0)
    return several("Split", len(parts), g, lengths, axis=axis)


def _split_type(attributes: Attributes, x: Type, sizes: Type | None = None, *, outputs: int) -> list[Type]:
    if x.shape is None:
        return [Type(x.dtype, None)] * outputs
    axis = normal_axis(attributes.get("axis", 0), len(x.shape))
    if sizes is None:
        rounding = outputs - 1 if "num_outputs" in attributes else 0
        chunk = divide(x.shape[axis], outputs)
        if chunk * outputs != x.shape[axis]:
            chunk = divide(x.shape[axis] + rounding, outputs)
        lengths: Sequence[Any] = [chunk] * (outputs - 1) + [x.shape[axis] - chunk * (outputs - 1)]
    else:
        lengths = entries(sizes) or [None] * outputs
        if len(lengths) != outputs:
            raise ValueError(f"it has {outputs} outputs but {len(lengths)} sizes")
        if None not in lengths:
            same_size(x.shape[axis], sum(lengths))
    return [tensor(x.dtype, [*x.shape[:axis], length, *x.shape[axis + 1 :]]) for length in lengths]


def _split_evenly(node: Rewrite) -> None:
    if not any(node.inputs[1:]):
        node.attributes["num_outputs"] = len(node.outputs)


@rule(
    "Split",
    MOVING,
    PICKING,
    DROPPING,
    all_outputs=True,
    result=_split_type,
    counts_outputs=True,
    upgrades={13: lambda node: node.to_inputs("split"), 18: _split_evenly},
    batching=along_axes(default=0),
)
def split_up(g: list[Value | None], y: list[Value], x: Value, lengths: Value | None = None, *, axis: int = 0) -> Value:
    return concat([gradient or zeros_like(part) for gradient, part in zip(g, y)], axis)


def _masked(x: Value, diagonal: Value | None = None, *, upper: int = 1) -> Value:
    above = diagonals(*x.shape[-2:]) - (reshape(diagonal, ()) if diagonal else 0)
    return op.Where(above >= 0 if upper else above <= 0, x, scalar(0, x.dtype))


@rule("Trilu", CAUSAL, MOVING, DROPPING, result=like_input, decomposition=_masked, batching=over_last_axes)
def triangle(g: Value, y: Value, x: Value, diagonal: Value | None = None, *, upper: int = 1) -> Value:
    return op.Trilu(g, diagonal, upper=upper)
