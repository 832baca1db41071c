"""Gradients of convolutions that filter each channel on its own."""

from itertools import product as combinations
from typing import Any

from engine.build.tensors import concat, move_axis, pad, reshape
from engine.build.value import Value, op
from engine.ir.dims import product
from engine.rules.conv.windows import Slides, padded, selection


def spread_banded(g: Value, w: Value, slides: Slides) -> Value:
    """For small 2-D images: each row of `g` is copied once for each tap along it, then meets a banded matrix."""
    (batch, channels, *_), (down, across) = g.shape, slides
    inner = down.count * across.taps
    shifts = reshape(selection([across], g), (across.count, across.taps * across.size))
    rows = reshape(move_axis(selection([down], g), 1, 0), (down.size * down.count, down.taps))
    band = reshape(rows @ w, (channels, down.size, inner))
    return band @ reshape(g @ shifts, (batch, channels, inner, across.size))


def correlate_rows(x: Value, g: Value, slides: Slides) -> Value:
    """One Conv for each column of the kernel, with all images side by side and `g` as a kernel of full width.

    Its windows are then contiguous, and ONNX Runtime takes their dot products without copying them.
    """
    (batch, channels, *_), filters = x.shape, g.shape[1]
    down, *across = slides
    width = product(s.count for s in across) * batch
    # Rows of zeros stand in for a dilated kernel, which would bring the copying back.
    kernel = pad(reshape(move_axis(g, 0, -1), (filters, 1, down.count, width)), {3: (0, (down.stride - 1) * width)})
    kernel = reshape(kernel, (filters, 1, down.count * down.stride, width))
    height = down.count * down.stride + down.taps - 1
    x = padded(move_axis(x, 0, -1), [down._replace(after=height - down.before - down.size), *across], 1)
    columns = []
    offsets: Any = [range(0, s.extent, s.dilation) for s in across]
    for starts in combinations(*offsets):
        ends = [start + (s.count - 1) * s.stride + 1 for start, s in zip(starts, across)]
        part = op.Slice(x, starts, ends, range(2, 2 + len(across)), [s.stride for s in across]) if across else x
        columns.append(op.Conv(reshape(part, (1, channels, height, width)), kernel, group=channels))
    return reshape(concat(columns, 3), (filters, 1, *[s.taps for s in slides]))
