"""Gradients of convolutions that filter each channel on its own."""

from engine.build.builder import current
from engine.build.tensors import END, arange, concat, matrix_transpose, pad, reshape, split
from engine.build.value import Value, integers, op, typed
from engine.ir.dims import product
from engine.ir.types import Shape, Type
from engine.ops.conv.layouts import batch_last
from engine.ops.conv.windows import MAX_LISTED, Windows, padded, shifted
from engine.ops.windows import Window

MAX_PHASES = 8


def correlate_rows(x: Value, g: Value, windows: Windows) -> Value:
    """One Conv for each column of the kernel, with all images side by side and `g` as a kernel of full width.

    Its windows are then contiguous, and ONNX Runtime takes their dot products without copying them.
    """
    batch, channels = x.shape[:2]
    down, *across = windows
    width = product(s.count for s in across) * batch
    # Rows of zeros stand in for a dilated kernel, which would bring the copying back.
    kernel = pad(reshape(batch_last(g), (channels, 1, down.count, width)), {3: (0, (down.stride - 1) * width)})
    kernel = reshape(kernel, (channels, 1, down.count * down.stride, width))
    height = down.count * down.stride + down.extent - 1
    down = down._replace(after=height - down.before - down.size)
    parts = _columns(batch_last(x), down, across, (1, channels, height, width))
    columns = [op.Conv(part, kernel, group=channels) for part in parts]
    totals = concat(columns, 3)
    if down.dilation > 1:
        totals = op.Gather(totals, arange(down.taps) * down.dilation, axis=2)  # tract fails on a strided Slice here.
    return reshape(totals, (channels, 1, *[s.taps for s in windows]))


def correlate_shifted_rows(x: Value, g: Value, windows: Windows) -> Value:
    """As `correlate_rows`, with a MatMul for each Conv: `g` is copied once for each row of the kernel, shifted."""
    batch, channels = x.shape[:2]
    down, *across = windows
    width = product(s.count for s in across) * batch
    length = down.size * width
    # Row `count` is of zeros, and stands wherever a tap does not read a row of `x`.
    rows = pad(reshape(batch_last(g), (channels, down.count, width)), {1: (0, 1)})
    sources = current().shared((_readers, down), lambda: _readers(down))
    shifts = matrix_transpose(reshape(op.Gather(rows, sources, axis=1), (channels, down.taps, length)))
    parts = _columns(batch_last(x), down._replace(before=0, after=0), across, (1, channels, down.size, width))
    columns = [reshape(part, (channels, 1, length)) @ shifts for part in parts]
    return reshape(matrix_transpose(concat(columns, 1)), (channels, 1, *[s.taps for s in windows]))


def _readers(window: Window) -> Value:
    """[taps, size]: the window whose tap reads each element, or `count` if there is none."""
    match window.size, window.count, window.taps, window.before:
        case int(size), int(count), int(taps), int(before) if 0 < size * taps <= MAX_LISTED:
            at = {position * window.stride - before: position for position in range(count)}
            listed = [at.get(element - tap * window.dilation, count) for tap in range(taps) for element in range(size)]
            return integers(listed, (taps, size))
    start = arange(window.size) + window.before - reshape(arange(window.taps), (window.taps, 1)) * window.dilation
    reader = start / window.stride
    reads = (start >= 0) & op.Equal(reader * window.stride, start) & (reader < window.count)
    return op.Where(reads, reader, window.count)


def _columns(x: Value, down: Window, across: Windows, shape: Shape) -> list[Value]:
    """What each column of the kernel reads of [channels, height, *widths, batch], in `shape`."""
    match across:
        case [Window(extent=int(extent)) as window] if extent * window.stride > 1 and window.stride <= MAX_PHASES:
            # Once the pixels are dealt out by their remainder, each column is one run of a row: no stride is left.
            batch, stride = x.shape[-1], window.stride
            spare = (extent - 1) // stride
            length = window.count + spare
            x = padded(x, [down, window._replace(after=length * stride - window.before - window.size)], 1)
            dealt = split(reshape(x, (*shape[1:3], length, stride, batch)), [1] * stride, 3) if stride > 1 else [x]
            rows = [reshape(phase, (*shape[:3], length * batch)) for phase in dealt]
            return [
                typed(Type(x.dtype, shape), "Slice", rows[phase], [at * batch], [(at - spare) * batch or END], [3])
                for at, phase in (divmod(offset, stride) for offset in range(0, extent, window.dilation))
            ]
    return [reshape(part, shape) for part in shifted(padded(x, [down, *across], 1), across, 2)]
