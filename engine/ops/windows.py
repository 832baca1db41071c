"""Where the windows of a convolution or a pool lie, along the axes after batch and channel."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, divide, is_natural, maximum, minimum
from engine.ops.shapes import same_size


class Window(NamedTuple):
    """Along one axis, tap `j` of window `i` reads element `i * stride + j * dilation - before`, if there is one."""

    size: Dim
    count: Dim  # type: ignore[assignment]
    """How many windows there are."""
    taps: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim
    """The padding that the node asks for. The last window may end short of it, or with `ceil_mode` beyond it."""

    @property
    def extent(self) -> Dim:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return not (is_natural(-self.before) and is_natural(-self.after))

    @property
    def overhang(self) -> Dim:
        """How far the last window reaches past the last element; negative if it leaves some unread."""
        return (self.count - 1) * self.stride + self.extent - self.before - self.size


def per_axis(attributes: Attributes, name: str, default: int, count: int, least: int) -> Sequence[int]:
    values: Sequence[int] | None = attributes.get(name)
    if not values:
        return (default,) * count
    if len(values) != count or min(values) < least:
        raise ValueError(f"{name} must be {count} numbers, none below {least}")
    return values


def _settings(attributes: Attributes, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> Iterator[Any]:
    """For each axis: its size, taps, stride, dilation, and the padding before and after."""
    rank = len(sizes)
    if not rank or len(kernel) != rank:
        raise ValueError(f"its input has {rank} spatial axes and its kernel {len(kernel)}")
    pads = per_axis(attributes, "pads", 0, 2 * rank, 0)
    if (auto_pad := attributes.get("auto_pad") or "NOTSET") not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError("auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    if auto_pad == "VALID":
        pads = (0,) * 2 * rank
    strides, dilations = per_axis(attributes, "strides", 1, rank, 1), per_axis(attributes, "dilations", 1, rank, 1)
    return zip(sizes, kernel, strides, dilations, pads[:rank], pads[rank:])


def _share_before(total: Dim, auto_pad: str) -> Dim:
    return divide(total + (auto_pad != "SAME_UPPER"), 2)


def windows_over(
    attributes: Attributes, sizes: Sequence[Dim], kernel: Sequence[Dim], *, pool: bool = False
) -> list[Window]:
    """The windows over an input of these spatial sizes. Where runtimes differ, they are ONNX Runtime's."""
    auto_pad, windows = attributes.get("auto_pad", ""), []
    for size, taps, stride, dilation, before, after in _settings(attributes, sizes, kernel):
        extent = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = divide(size + (stride - 1), stride)
            total = (count - 1) * stride + (taps if pool else extent) - size
            # Windows further apart than they are long can leave a surplus, of which a Conv skips one less.
            skips_less = not pool and not is_natural(extent - stride)
            before = _share_before(minimum(total + 1, maximum(total, 0)) if skips_less else total, auto_pad)
            after = total - before
            if not pool or taps == extent:
                windows.append(Window(size, count, taps, stride, dilation, before, after))
                continue
        spare = after - extent + stride
        if attributes.get("ceil_mode"):  # A window may hang over the end, but not start in the padding.
            spare = minimum(spare, 0) + (stride - 1)
        room = size + (before + spare)
        if isinstance(room, int) and room < 0:
            raise ValueError(f"a window of {extent} does not fit in a size of {size}")
        if pool and stride > 1 and room != 0 and not is_natural(before + spare + 1 - stride):
            room = maximum(room, stride)  # A pooling window may also be a little larger than the whole input.
        windows.append(Window(size, divide(room, stride), taps, stride, dilation, before, after))
    return windows


def windows_onto(attributes: Attributes, counts: Sequence[Dim], kernel: Sequence[Dim]) -> list[Window]:
    """The windows of a transposed convolution: they lie over its output, one for each element of its input."""
    auto_pad, rank, windows = attributes.get("auto_pad", ""), len(counts), []
    extras = per_axis(attributes, "output_padding", 0, rank, 0)
    wanted = attributes.get("output_shape", ())[-rank:]
    for axis, (count, taps, stride, dilation, before, after) in enumerate(_settings(attributes, counts, kernel)):
        whole = (count - 1) * stride + (taps - 1) * dilation + 1 + extras[axis]
        if wanted or auto_pad.startswith("SAME"):
            size = wanted[axis] if wanted else minimum(count * stride, whole)
            before = _share_before(maximum(whole - size, 0), auto_pad)
            after = whole - size - before
        else:
            size = whole - before - after
        windows.append(Window(size, count, taps, stride, dilation, before, after - extras[axis]))
    return windows


def kernel_of(attributes: Attributes, weights: Sequence[Dim]) -> Sequence[Dim]:
    stated: Sequence[Dim] = attributes.get("kernel_shape", weights[2:])
    if len(stated) != len(weights) - 2:
        raise ValueError(f"kernel_shape does not fit weights of rank {len(weights)}")
    return list(map(same_size, stated, weights[2:]))
