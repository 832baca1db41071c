"""Pad, in each mode."""

from collections.abc import Sequence
from typing import Any

from engine.build.tensors import arange, concat, narrow, pad, reduce_sum, reshape_like
from engine.build.value import Value, op
from engine.ir.attributes import Attributes
from engine.ir.definitions import LINEAR, MOVING
from engine.ir.dims import Dim, is_natural
from engine.ir.graph import Node
from engine.ir.types import Type, normal_axes, tensor
from engine.ir.upgrade import Rewrite
from engine.ops.batching import Batch, Batched, again, as_rows_of_one, only
from engine.ops.define import Gradients, rule
from engine.ops.indexing.adjoints import index_add, shaped, uncopy, ungather
from engine.ops.shapes import entries, given_axes


def _padded_type(
    attributes: Attributes, x: Type, pads: Type, fill: Type | None = None, axes: Type | None = None
) -> Type:
    if x.shape is None:
        return x.plain
    listed, amounts = given_axes(attributes, axes), entries(pads)
    if listed is None:
        return tensor(x.dtype, [None] * len(x.shape))
    padded = normal_axes(listed or range(len(x.shape)), len(x.shape))
    amounts = amounts or [None] * 2 * len(padded)
    dims: list[Any] = list(x.shape)
    for axis, before, after in zip(padded, amounts[: len(padded)], amounts[len(padded) :], strict=True):
        dims[axis] = None if before is None or after is None else dims[axis] + before + after
    return tensor(x.dtype, dims)


def _upgrade_pad(node: Rewrite) -> None:
    node.to_inputs("pads")
    node.to_inputs("value", dtype=node.float_dtype)


def _batched_pad(x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, node: Node) -> Batched:
    if not only([0], [x, pads, fill, axes]) or not isinstance(x, Batch):
        return None
    if axes:
        return again(node, [x, pads, fill, axes % len(x.each) + 1])
    if pads.constant and pads.constant[0] == pads.constant[len(x.each)] == 0:
        return as_rows_of_one(node, [x, pads, fill])
    before, after = (narrow(pads, 0, start, len(x.each)) for start in (0, len(x.each)))
    return again(node, [x, op.Concat([0], before, [0], after, axis=0), fill])


@rule(
    "Pad",
    LINEAR,
    MOVING,
    wrt=(0, 2),
    parameters=(2,),
    result=_padded_type,
    upgrades={11: _upgrade_pad},
    batching=_batched_pad,
)
def padded(
    g: Value,
    y: Value,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Gradients:
    def of_fill() -> Value | None:
        if fill is None or mode != "constant":
            return None
        inside = op.Pad(of_input(), pads, None, axes)
        return reshape_like(reduce_sum(g - inside), fill)

    def of_input() -> Value:
        listed = None if x.type.shape is None else axes.constant if axes else range(x.rank)
        if mode == "constant":
            return _unpadded(g, pads, axes, listed)
        if listed is None:
            return uncopy(g, x, lambda positions: op.Pad(positions, pads, None, axes, mode=mode))
        folded = g
        for entry, axis in enumerate(axis % x.rank for axis in listed):
            folded = _fold(folded, axis, x.shape[axis], op.Gather(pads, [entry, entry + len(listed)]), mode)
        return folded

    return of_input, None, of_fill


def _unpadded(g: Value, pads: Value, axes: Value | None, listed: Sequence[int] | None) -> Value:
    if listed is None or (amounts := pads.type.value) is None or None in amounts:
        return op.Pad(g, -pads, None, axes)
    return pad(g, {axis: (-amounts[at], -amounts[at + len(listed)]) for at, axis in enumerate(listed)})


def _fold(g: Value, axis: int, size: Dim, amounts: Value, mode: str) -> Value:
    """Add the margins of `g` along one axis to the elements that they are copies of."""
    before, after = amounts.type.value or (None, None)
    if before == after == 0:
        return g
    sources = shaped(op.Pad(arange(size), amounts, mode=mode), [g.shape[axis]])
    if before is None or after is None or not (is_natural(before) and is_natural(after)):
        return ungather(g, sources, axis, size)

    def margins(of: Value, axis: int) -> Value:
        return concat([narrow(of, axis, *span) for span in ((0, before), (before + size, after)) if span[1] != 0], axis)

    return index_add(narrow(g, axis, before, size), margins(sources, 0), margins(g, axis), axis)
