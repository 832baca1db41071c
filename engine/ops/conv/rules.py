"""Conv and ConvTranspose, each of which is the other's gradient."""

from collections.abc import Sequence
from math import prod
from typing import Any

from engine.build.tensors import reduce_sum
from engine.build.value import Value
from engine.formats.tensors import ELEMENT_BITS
from engine.ir.attributes import Attributes
from engine.ir.definitions import BILINEAR, CHANNELS_FIRST, EVERY, LAYER, LINEAR, Ties
from engine.ir.dims import Dim
from engine.ir.graph import Node
from engine.ir.types import Type, tensor
from engine.ops.batching import by_row
from engine.ops.conv.batched import batched_conv
from engine.ops.conv.forms import correlate, input_gradient
from engine.ops.conv.general import convolve
from engine.ops.conv.windows import ranked
from engine.ops.define import Gradients, rule
from engine.ops.shapes import Sizes, same_size
from engine.ops.windows import kernel_of, windows_onto, windows_over


def _groups(attributes: Attributes, channels: Dim) -> int:
    groups: int = attributes.get("group", 1)
    if groups < 1 or (isinstance(channels, int) and channels % groups):
        raise ValueError(f"{channels} channels cannot form {groups} groups")
    return groups


def conv_type(attributes: Attributes, x: Type, w: Type, bias: Type | None = None) -> Type | None:
    if w.shape is None or len(w.shape) < 3:
        return None
    if x.shape is None:
        return tensor(x.dtype, [None, w.shape[0], *[None] * (len(w.shape) - 2)])
    windows = windows_over(attributes, x.shape[2:], kernel_of(attributes, w.shape))
    same_size(x.shape[1], w.shape[1] * _groups(attributes, w.shape[0]))
    return Type(x.dtype, (x.shape[0], w.shape[0], *[window.count for window in windows]))


def conv_flops(_: Attributes, out: int, x: Sizes, w: Sizes, *others: Sizes) -> int:
    return 2 * out * prod(w[1:])


def _conv_ties(attributes: Attributes, inputs: Sequence[Type], outputs: Sequence[Type]) -> Ties:
    x, w = inputs[0].shape, inputs[1].shape
    return [(x[1], w[1] * attributes.get("group", 1))] if x and w else []


@rule(
    "Conv",
    CHANNELS_FIRST,
    LINEAR,
    LAYER,
    BILINEAR,
    wrt=EVERY,
    result=conv_type,
    flops=conv_flops,
    ties=_conv_ties,
    batching=batched_conv,
)
def conv(g: Value, y: Value, x: Value, w: Value, bias: Value | None = None, *, node: Node, group: int = 1) -> Gradients:
    x, w = ranked(x, y), ranked(w, y)
    windows = windows_over(node.attributes, x.shape[2:], kernel_of(node.attributes, w.shape))
    return (
        lambda: input_gradient(g, w, windows, group),
        lambda: correlate(x, g, windows, group),
        lambda: channel_sums(g),
    )


def _transposed_type(attributes: Attributes, x: Type, w: Type, bias: Type | None = None) -> Type | None:
    if w.shape is None or len(w.shape) < 3:
        return None
    channels = w.shape[1] * _groups(attributes, w.shape[0])
    if x.shape is None:
        return tensor(x.dtype, [None, channels, *[None] * (len(w.shape) - 2)])
    windows = windows_onto(attributes, x.shape[2:], kernel_of(attributes, w.shape))
    same_size(x.shape[1], w.shape[0])
    return Type(x.dtype, (x.shape[0], channels, *[window.size for window in windows]))


def _patch_bytes(x: Any, w: Any, *_: Type) -> int:
    """The kernel makes all patches of one image and one group, and then adds them up."""
    return int(prod(x.shape[2:]) * prod(w.shape[1:]) * ELEMENT_BITS[x.dtype] // 8) if x.shape and w.shape else 0


@rule(
    "ConvTranspose",
    CHANNELS_FIRST,
    BILINEAR,
    LINEAR,
    LAYER,
    wrt=EVERY,
    result=_transposed_type,
    flops=lambda _, out, x, w, *rest: 2 * prod(x) * prod(w[1:]),
    scratch=_patch_bytes,
    batching=by_row(0),
)
def conv_transpose(
    g: Value, y: Value, x: Value, w: Value, bias: Value | None = None, *, node: Node, group: int = 1
) -> Gradients:
    x, w = ranked(x, y), ranked(w, y)
    windows = windows_onto(node.attributes, x.shape[2:], kernel_of(node.attributes, w.shape))
    return (lambda: convolve(g, w, windows, group), lambda: correlate(g, x, windows, group), lambda: channel_sums(g))


def channel_sums(g: Value) -> Value:
    return reduce_sum(g, [0, *range(2, g.rank)])
