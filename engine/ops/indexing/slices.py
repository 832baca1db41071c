"""Slice."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from engine.build.tensors import arange, concat, flip, full, pad, reshape
from engine.build.value import Value, op, vector
from engine.ir.attributes import Attributes
from engine.ir.definitions import LAYOUT, LINEAR, SELECTING
from engine.ir.dims import Dim, Sym, if_large, is_natural, maximum, minimum
from engine.ir.types import INT64, Shape, Type, normal_axes, tensor
from engine.ops.batching import along_axes
from engine.ops.define import Gradient, Placed, rule
from engine.ops.elements import Elements, as_array, as_elements
from engine.ops.indexing.adjoints import among_zeros, from_the_front, is_few, shaped, uncopy, ungather, with_size
from engine.ops.indexing.spans import longest_span
from engine.ops.shapes import entries, steps_between

LONGEST_STEP = 16
"""Past this, writing out the zeros between elements costs more than scattering the elements."""


TO_THE_END = 2**31 - 1
"""Exporters write "to the end" as the largest integer of some width."""


class Cut(NamedTuple):
    """What Slice takes along one axis: `length` elements, `step` apart, from `start`."""

    start: Dim
    length: Dim
    step: int


def cuts(
    shape: Shape, starts: Type, ends: Type, axes: Type | None = None, steps: Type | None = None
) -> dict[int, Cut | None] | None:
    """The cut along each sliced axis, or None where only the run can tell; None if the axes are unknown."""
    firsts = entries(starts)
    listed = axes.constant if axes else None if firsts is None else range(len(firsts))
    if listed is None:
        return None
    unknown: Sequence[Any] = [None] * len(listed)
    strides = (entries(steps) or unknown) if steps else [1] * len(listed)
    return {
        axis: _cut(shape[axis], start, end, step)
        for axis, start, end, step in zip(
            normal_axes(listed, len(shape)), firsts or unknown, entries(ends) or unknown, strides, strict=True
        )
    }


def _cut(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Cut | None:
    if step == 0:
        raise ValueError("a step is 0")
    if start is None or end is None or not isinstance(step, int):
        return None
    if step > 0:
        first, stop = _clamp(start, size, 0, size), _clamp(end, size, 0, size)
    elif isinstance(end, int) and end >= TO_THE_END:
        return None  # ONNX Runtime runs to the front here, and the standard takes nothing.
    else:
        first, stop = _clamp(start, size, 0, size - 1), _clamp(end, size, -1, size - 1)
    return None if first is None or stop is None else Cut(first, steps_between(first, stop, step), step)


def _clamp(index: Dim, size: Dim, low: int, high: Dim) -> Dim | None:
    if isinstance(index, int) and abs(index) >= TO_THE_END and not isinstance(size, int):
        return high if index > 0 else minimum(low, high)
    if index == 0 and high == size:
        return 0
    if is_natural(index):
        return minimum(index, high)
    if index == -1 and high != size:
        return high
    return minimum(maximum(index + size, low), high) if isinstance(index, int) else None


def slice_type(_: Attributes, x: Type, starts: Type, ends: Type, *rest: Type | None) -> Type:
    if x.shape is None:
        return x.plain
    if (taken := cuts(x.shape, starts, ends, *rest)) is None:
        return tensor(x.dtype, [None] * len(x.shape))
    lengths = {axis: cut and cut.length for axis, cut in taken.items()}
    return tensor(x.dtype, [lengths.get(axis, dim) for axis, dim in enumerate(x.shape)])


def _sliced_elements(_: Attributes, result: Type, x: Type, starts: Type, ends: Type, *rest: Type | None) -> Elements:
    if not x.value or x.shape is None:
        return None
    picks = [range(cast(int, size)) for size in x.shape]
    for axis, cut in (cuts(x.shape, starts, ends, *rest) or {}).items():
        if cut is None or isinstance(cut.start, Sym) or isinstance(cut.length, Sym):
            return None
        picks[axis] = range(cut.start, cut.start + cut.step * cut.length, cut.step)
    return tuple([x.value[at] for at in picks[0]]) if len(picks) == 1 else as_elements(as_array(x)[np.ix_(*picks)])


@rule(
    "Slice",
    LAYOUT,
    LINEAR,
    SELECTING,
    result=slice_type,
    elements=_sliced_elements,
    upgrades={10: lambda node: node.to_inputs("starts", "ends", "axes")},
    batching=along_axes(position=3, default=lambda _, x, starts, *rest: range(starts[0])),
)
def sliced(
    g: Value, y: Value, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Gradient:
    optional = (given.type if given else None for given in (axes, steps))
    taken = x.type.shape and cuts(x.shape, starts.type, ends.type, *optional)
    if not taken:
        return uncopy(g, x, lambda positions: op.Slice(positions, starts, ends, axes, steps))
    margins: dict[int, tuple[Dim, Dim]] = {}
    picked = None
    for entry, (axis, cut) in enumerate(taken.items()):
        size = x.shape[axis]
        if cut and cut.step == 1:
            if cut.length != size:
                margins[axis] = cut.start, size - cut.start - cut.length
        elif cut and abs(cut.step) <= LONGEST_STEP:
            g = _unstride(g, axis, cut, size)
        else:
            start, end, step = (given and op.Gather(given, [entry]).cast(INT64) for given in (starts, ends, steps))
            if step and step.constant != (1,):
                g = ungather(g, shaped(op.Slice(arange(size), start, end, [0], step), [g.shape[axis]]), axis, size)
                continue
            assert start
            first = op.Min(op.Max(from_the_front(start, size), 0), size)
            if not picked and (span := longest_span(starts, ends, entry)) and is_few(span, size):
                picked = axis, first, minimum(span, size), size
            else:
                g = _pad_from(g, axis, first, size)
    if picked:
        return _scatter_from(pad(g, margins), *picked)
    if not margins:
        return g
    axis, *others = margins
    if others:  # Many slices of one tensor are joined along the axis of which they take least.
        axis = max(margins, key=lambda axis: if_large(x.shape[axis]) / max(if_large(g.shape[axis]), 1))
        g = pad(g, {other: amounts for other, amounts in margins.items() if other != axis})
    return Placed(g, axis, margins[axis][0])


def _unstride(g: Value, axis: int, cut: Cut, size: Dim) -> Value:
    """Put zeros between the elements of `g`. Concat does it ten times as fast as Pad on the last axis."""
    if cut.step < 0:
        return flip(_unstride(g, axis, Cut(size - 1 - cut.start, cut.length, -cut.step), size), [axis])
    lead = cut.start % cut.step if isinstance(cut.start, int) else 0
    before, column, after = (with_size(g.shape, axis, cut.length, n) for n in (lead, 1, cut.step - 1 - lead))
    pieces = [full(before, 0, g.dtype), reshape(g, column), full(after, 0, g.dtype)]
    rows = concat([piece for piece in pieces if piece.shape[axis + 1] != 0], axis + 1)
    first, length = cut.start - lead, cut.length * cut.step
    return pad(reshape(rows, with_size(g.shape, axis, length)), {axis: (first, size - first - length)})


def _pad_from(g: Value, axis: int, start: Value, size: Dim) -> Value:
    """`g` among zeros, from a start that may be one that only the run can tell."""
    if start.type.value and (first := start.type.value[0]) is not None:
        return shaped(pad(g, {axis: (first, size - first - g.shape[axis])}), with_size(g.shape, axis, size))
    only_axis = vector([int(other == axis) for other in range(g.rank)])
    pads = concat([only_axis * start, only_axis * (vector([size - g.shape[axis]]) - start)], 0)
    return shaped(op.Pad(g, pads), with_size(g.shape, axis, size))


def _scatter_from(g: Value, axis: int, start: Value, count: Dim, size: Dim) -> Value:
    """The same as a scatter of `count` slices, which sums and loops can put off: see autodiff/scattered.py."""
    filler = full(with_size(g.shape, axis, count - g.shape[axis]), 0, g.dtype)
    slices = shaped(concat([g, filler], axis), with_size(g.shape, axis, count))
    return among_zeros(slices, shaped(op.Min(arange(count) + start, size - 1), [count]), axis, size)
