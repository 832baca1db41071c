"""Operators that slide a window over the axes after batch and channel, and where their windows lie."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, divide, is_natural, maximum, minimum, product
from engine.ir.shapes.registry import entries, same_size, shape_rule, tensor
from engine.ir.types import INT64, Type


class Slide(NamedTuple):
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
    def overhang(self) -> Dim:
        """How far the last window reaches past the last element; negative if it leaves some unread."""
        return (self.count - 1) * self.stride + self.extent - self.before - self.size


def _per_axis(attributes: Attributes, name: str, default: int, count: int, least: int) -> Sequence[int]:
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
    pads = _per_axis(attributes, "pads", 0, 2 * rank, 0)
    if (auto_pad := attributes.get("auto_pad") or "NOTSET") not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError("auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    if auto_pad == "VALID":
        pads = (0,) * 2 * rank
    strides, dilations = _per_axis(attributes, "strides", 1, rank, 1), _per_axis(attributes, "dilations", 1, rank, 1)
    return zip(sizes, kernel, strides, dilations, pads[:rank], pads[rank:])


def _share_before(total: Dim, auto_pad: str) -> Dim:
    return divide(total + (auto_pad != "SAME_UPPER"), 2)


def slides_over(
    attributes: Attributes, sizes: Sequence[Dim], kernel: Sequence[Dim], *, pool: bool = False
) -> list[Slide]:
    """The windows over an input of these spatial sizes. Where runtimes differ, they are ONNX Runtime's."""
    auto_pad, slides = attributes.get("auto_pad", ""), []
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
                slides.append(Slide(size, count, taps, stride, dilation, before, after))
                continue
        spare = after - extent + stride
        if attributes.get("ceil_mode"):  # A window may hang over the end, but not start in the padding.
            spare = minimum(spare, 0) + (stride - 1)
        room = size + (before + spare)
        if isinstance(room, int) and room < 0:
            raise ValueError(f"a window of {extent} does not fit in a size of {size}")
        if pool and stride > 1 and room != 0 and not is_natural(before + spare + 1 - stride):
            room = maximum(room, stride)  # A pooling window may also be a little larger than the whole input.
        slides.append(Slide(size, divide(room, stride), taps, stride, dilation, before, after))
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
            before = _share_before(maximum(whole - size, 0), auto_pad)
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
        # For SAME, ONNX Runtime pads as if there were no dilation, so its size is not the one that ONNX defines.
        same = attributes.get("auto_pad", "").startswith("SAME")
        slides = slides_over(attributes, x.shape[2:], kernel, pool=True)
        dims = [*x.shape[:2], *[None if same and s.extent != s.taps else s.count for s in slides]]
    return [tensor(x.dtype, dims), tensor(INT64, dims)]


@shape_rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(_: Attributes, __: int, x: Type) -> Type:
    return Type(x.dtype, x.shape and x.shape[:2] + (1,) * len(x.shape[2:]))


@shape_rule("MaxUnpool")
def max_unpool(attributes: Attributes, _: int, x: Type, indices: Type, output_shape: Type | None = None) -> Type:
    kernel = attributes["kernel_shape"]
    if output_shape is not None:
        return tensor(x.dtype, entries(output_shape) or [None] * (2 + len(kernel)))
    if x.shape is None:
        return tensor(x.dtype, [None] * (2 + len(kernel)))
    return Type(x.dtype, (*x.shape[:2], *[slide.size for slide in slides_onto(attributes, x.shape[2:], kernel)]))


@shape_rule("Col2Im")
def col2im(_: Attributes, __: int, x: Type, image_shape: Type, block_shape: Type) -> Type:
    sizes, block = entries(image_shape), entries(block_shape)
    if sizes is None or x.shape is None:
        return tensor(x.dtype, sizes and [None, None, *sizes])
    batch, depth, _windows = x.shape
    return tensor(x.dtype, [batch, divide(depth, product(block)) if block and all(block) else None, *sizes])


def _blocksize(attributes: Attributes, shape: Sequence[Dim]) -> int:
    block: int = attributes["blocksize"]
    if len(shape) != 4 or block < 1 or attributes.get("mode", "DCR") not in ("DCR", "CRD"):
        raise ValueError("it takes an input of rank 4, a positive blocksize, and the mode DCR or CRD")
    return block


def _exactly(size: Dim, parts: int) -> Dim:
    if isinstance(size, int) and size % parts:
        raise ValueError(f"size {size} is no multiple of {parts}")
    return divide(size, parts)


@shape_rule("DepthToSpace")
def depth_to_space(attributes: Attributes, _: int, x: Type) -> Type:
    if x.shape is None:
        return tensor(x.dtype, [None] * 4)
    block, (batch, channels, height, width) = _blocksize(attributes, x.shape), x.shape
    return Type(x.dtype, (batch, _exactly(channels, block * block), height * block, width * block))


@shape_rule("SpaceToDepth")
def space_to_depth(attributes: Attributes, _: int, x: Type) -> Type:
    if x.shape is None:
        return tensor(x.dtype, [None] * 4)
    block, (batch, channels, height, width) = _blocksize(attributes, x.shape), x.shape
    return Type(x.dtype, (batch, channels * block * block, _exactly(height, block), _exactly(width, block)))
