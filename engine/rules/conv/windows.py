"""Windows spelled out as tensors, so that Gather and matrix products can stand in for a convolution."""

from collections.abc import Sequence

import numpy as np

from engine.build.builder import current
from engine.build.tensors import indicator, pad, reshape
from engine.build.value import Value, constant, op
from engine.ir.dims import Dim, product
from engine.ir.shapes.windows import Slide

Slides = Sequence[Slide]

MAX_LISTED = 512
"""A longer list of positions is computed in the graph, which keeps the reply small."""


def is_pointwise(slides: Slides) -> bool:
    return all(s.taps == 1 and s.stride == 1 and s.before == 0 and s.after == 0 for s in slides)


def padded(x: Value, slides: Slides, first_axis: int) -> Value:
    return pad(x, {axis: (s.before, s.after) for axis, s in enumerate(slides, first_axis)})


def _steps(start: Dim, count: Dim, step: Dim, shape: Sequence[Dim]) -> Value:
    return reshape(op.Range(0, count, 1) * step + start, shape)


def positions(slide: Slide, pitch: Dim = 1, axis: int = 0, rank: int = 1) -> Value:
    """Where each tap of each window reads, times `pitch`, laid out as [*windows, *taps] for `rank` axes."""
    shape: list[Dim] = [1] * 2 * rank
    shape[axis], shape[rank + axis] = count, taps = slide.count, slide.taps
    match count, taps, slide.before, pitch:
        case int(count), int(taps), int(before), int(pitch) if 0 < count * taps <= MAX_LISTED:
            listed = np.arange(count)[:, None] * slide.stride + np.arange(taps) * slide.dilation - before
            return reshape(constant(listed * pitch), shape)
    starts = _steps(-slide.before * pitch, count, slide.stride * pitch, (count, 1))
    return reshape(starts + _steps(0, taps, slide.dilation * pitch, (taps,)), shape)


def _flat_positions(slides: Slides) -> Value:
    """[*windows, *taps]: where each tap reads in the padded and flattened spatial axes."""
    memo, key = current().memo, (_flat_positions, *slides)
    if not isinstance(total := memo.get(key), Value):
        sizes = [s.before + s.size + s.after for s in slides]
        first, *others = (
            positions(s._replace(before=0), product(sizes[axis + 1 :]), axis, len(slides))
            for axis, s in enumerate(slides)
        )
        total = memo[key] = sum(others, first)
    return total


def patches(x: Value, slides: Slides) -> Value:
    """From [..., *sizes, channels] to [..., *windows, *taps, channels]. With channels last, long runs are copied."""
    if is_pointwise(slides):
        return reshape(x, (*x.shape[:-1], *[1] * len(slides), x.shape[-1]))
    axis = x.rank - 1 - len(slides)
    x = padded(x, slides, axis)
    flat = reshape(x, (*x.shape[:axis], product(x.shape[axis:-1]), x.shape[-1]))
    return op.Gather(flat, _flat_positions(slides), axis=axis)


def selection(slides: Slides, like: Value) -> Value:
    """A matrix with a row for each tap of each window and a column for each element: 1 where the tap reads it."""
    rank, hits = len(slides), None
    for axis, slide in enumerate(slides):
        cells = _steps(0, slide.size, 1, (slide.size, *[1] * (rank - 1 - axis)))
        read = positions(slide, 1, axis, rank)
        hit = op.Equal(reshape(read, (*read.shape, *[1] * rank)), cells)
        hits = hit if hits is None else hits & hit
    assert hits is not None
    return reshape(indicator(hits, like), (product(hits.shape[:-rank]), product(hits.shape[-rank:])))
