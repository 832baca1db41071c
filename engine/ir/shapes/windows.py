"""Operators that slide a window over the axes after batch and channel, and where their windows lie."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, divide, maximum, minimum
from engine.ir.shapes.registry import same_size, shape_rule, tensor
from engine.ir.types import INT64, Type


class Slide(NamedTuple):
    """Along one axis, tap `j` of window `i` reads element `i * stride + j * dilation - before`, if there is one."""

    size: Dim
    count: Dim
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
    def overhang(self) -> Dim:
        """How far the last window reaches past the last element; negative if it leaves some unread."""
        return (self.count - 1) * self.stride + self.extent - self.before - self.size


def _per_axis(attributes: Attributes, name: str, default: int, count: int, least: int) -> Sequence[int]:
    values: Sequence[int] = attributes.get(name) or (default,) * count
    if len(values) != count or min(values, default=least) < least:
        raise ValueError(f"{name} must be {count} numbers, none below {least}")
    return values


def _settings(attributes: Attributes, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> Iterator[Any]:
    """For each axis: its size, taps, stride, dilation, and the padding before and after."""
    rank = len(sizes)
    if not rank or len(kernel) != rank:
        raise ValueError(f"its input has {rank} spatial axes and its kernel {len(kernel)}")
    pads = _per_axis(attributes, "pads", 0, 2 * rank, 0)
    if attributes.get("auto_pad") == "VALID":
        pads = (0,) * 2 * rank
    strides, dilations = (_per_axis(attributes, name, 1, rank, 1) for name in ("strides", "dilations"))
    return zip(sizes, kernel, strides, dilations, pads[:rank], pads[rank:])


def _halves(total: Dim, larger_last: bool) -> tuple[Dim, Dim]:
    half = divide(total, 2)
    return (half, total - half) if larger_last else (total - half, half)


def slides_over(attributes: Attributes, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> list[Slide]:
    """The windows of a convolution or a pooling over an input of these spatial sizes."""
    auto_pad, slides = attributes.get("auto_pad", ""), []
    for size, taps, stride, dilation, before, after in _settings(attributes, sizes, kernel):
        extent = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = divide(size + (stride - 1), stride)
            before, after = _halves(maximum((count - 1) * stride + extent - size, 0), auto_pad == "SAME_UPPER")
        else:
            room = after - extent + stride
            if attributes.get("ceil_mode"):  # A window may hang over the end, but not start in the padding.
                room = minimum(room, 0) + (stride - 1)
            count = divide(size + (before + room), stride)
            if isinstance(count, int) and count < 0:
                raise ValueError(f"a window of {extent} does not fit in a size of {size}")
        slides.append(Slide(size, count, taps, stride, dilation, before, after))
    return slides


def slides_onto(attributes: Attributes, counts: Sequence[Dim], kernel: Sequence[Dim]) -> list[Slide]:
    """The windows of a transposed convolution: they lie over its output, one for each element of its input."""
    auto_pad, rank, slides = attributes.get("auto_pad", ""), len(counts), []
    extras = _per_axis(attributes, "output_padding", 0, rank, 0)
    wanted = attributes.get("output_shape", ())[-rank:]
    for axis, (count, taps, stride, dilation, before, after) in enumerate(_settings(attributes, counts, kernel)):
        whole = (count - 1) * stride + (taps - 1) * dilation + 1 + extras[axis]
        if wanted or auto_pad.startswith("SAME"):
            size = wanted[axis] if wanted else minimum(count * stride, whole)
            before, _ = _halves(maximum(whole - size, 0), auto_pad == "SAME_UPPER")
            after = whole - size - before
        else:
            size = whole - before - after
        slides.append(Slide(size, count, taps, stride, dilation, before, after - extras[axis]))
    return slides


def kernel_of(attributes: Attributes, weights: Sequence[Dim]) -> Sequence[Dim]:
    stated: Sequence[Dim] = attributes.get("kernel_shape", weights[2:])
    if len(stated) != len(weights) - 2:
        raise ValueError(f"kernel_shape does not fit weights of rank {len(weights)}")
    return list(map(same_size, stated, weights[2:]))


def _groups(attributes: Attributes, channels: Dim) -> int:
    groups: int = attributes.get("group", 1)
    if groups < 1 or (isinstance(channels, int) and channels % groups):
        raise ValueError(f"{channels} channels cannot form {groups} groups")
    return groups


@shape_rule("Conv")
def conv(attributes: Attributes, _: int, x: Type, w: Type, bias: Type | None = None) -> Type | None:
    if w.shape is None or len(w.shape) < 3:
        return None
    if x.shape is None:
        return tensor(x.dtype, [None, w.shape[0], *[None] * (len(w.shape) - 2)])
    slides = slides_over(attributes, x.shape[2:], kernel_of(attributes, w.shape))
    same_size(x.shape[1], w.shape[1] * _groups(attributes, w.shape[0]))
    return Type(x.dtype, (x.shape[0], w.shape[0], *[slide.count for slide in slides]))


@shape_rule("ConvTranspose")
def conv_transpose(attributes: Attributes, _: int, x: Type, w: Type, bias: Type | None = None) -> Type | None:
    if w.shape is None or len(w.shape) < 3:
        return None
    channels = w.shape[1] * _groups(attributes, w.shape[0])
    if x.shape is None:
        return tensor(x.dtype, [None, channels, *[None] * (len(w.shape) - 2)])
    slides = slides_onto(attributes, x.shape[2:], kernel_of(attributes, w.shape))
    same_size(x.shape[1], w.shape[0])
    return Type(x.dtype, (x.shape[0], channels, *[slide.size for slide in slides]))


@shape_rule("MaxPool AveragePool LpPool")
def pool(attributes: Attributes, _: int, x: Type) -> list[Type]:
    kernel = _per_axis(attributes, "kernel_shape", 1, len(attributes["kernel_shape"]), 1)
    dims: list[Dim | None] = [None] * (2 + len(kernel))
    if x.shape is not None:
        dims = [*x.shape[:2], *[slide.count for slide in slides_over(attributes, x.shape[2:], kernel)]]
    return [tensor(x.dtype, dims), tensor(INT64, dims)]


@shape_rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(_: Attributes, __: int, x: Type) -> Type:
    return Type(x.dtype, x.shape and x.shape[:2] + (1,) * len(x.shape[2:]))
