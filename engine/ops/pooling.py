"""Pooling, its inverse, and normalization over neighbouring channels."""

from collections.abc import Callable
from math import prod
from typing import Any

from engine.build.builder import current
from engine.build.tensors import (
    END,
    arange,
    expand_like,
    full,
    indicator,
    matrix_transpose,
    move_axis,
    only_where,
    pad,
    portable,
    reduce,
    reduce_sum,
    reshape,
    reshape_like,
    scatter_add,
    shape_of,
    widened,
)
from engine.build.value import Value, in_forward, op, output_of, scalar
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.definitions import DROPPING, KEEPS_SIGN, LINEAR, NEVER_NEGATIVE, RESAMPLING
from engine.ir.dims import Dim, is_natural, product
from engine.ir.graph import Node
from engine.ir.types import INT64, Type, tensor
from engine.ops.batching import Batch, Batched, as_rows_of_one, by_row
from engine.ops.conv.general import input_gradient
from engine.ops.conv.layouts import channels_last, planes
from engine.ops.conv.windows import Windows, holders, positions, ranked, reads_inside
from engine.ops.define import composite, rule
from engine.ops.guards import nan_unless
from engine.ops.indexing.adjoints import along
from engine.ops.indexing.scatters import Elements
from engine.ops.shapes import entries, like_input
from engine.ops.windows import per_axis, windows_onto, windows_over


def _flat(x: Value) -> Value:
    return reshape(x, [product(x.shape)])


def _is_disputed(node: Node, x: Value) -> bool:
    attributes = node.attributes
    return attributes.get("auto_pad", "").startswith("SAME") and any(
        s.extent != s.taps and (attributes.get("ceil_mode") or not is_natural(s.taps - s.stride))
        for s in windows_over(attributes, x.shape[2:], attributes["kernel_shape"], pool=True)
    )


def _slides(node: Node, x: Value) -> Windows:
    if _is_disputed(node, x):
        raise CannotDifferentiate("runtimes disagree on where auto_pad puts these dilated windows; give pads instead")
    return windows_over(node.attributes, x.shape[2:], node.attributes["kernel_shape"], pool=True)


def pool_type(attributes: Attributes, x: Type) -> list[Type]:
    kernel = per_axis(attributes, "kernel_shape", 1, len(attributes["kernel_shape"]), 1)
    dims: list[Dim | None] = [None] * (2 + len(kernel))
    if x.shape is not None:
        # For SAME, ONNX Runtime pads as if there were no dilation, so its size is not the one that ONNX defines.
        same = attributes.get("auto_pad", "").startswith("SAME")
        windows = windows_over(attributes, x.shape[2:], kernel, pool=True)
        dims = [*x.shape[:2], *[None if same and s.extent != s.taps else s.count for s in windows]]
    return [tensor(x.dtype, dims), tensor(INT64, dims)]


def global_pool_type(_: Attributes, x: Type) -> Type:
    return Type(x.dtype, x.shape and x.shape[:2] + (1,) * len(x.shape[2:]))


_POOL: dict[str, Any] = {"result": pool_type, "flops": lambda given, out, x: out * prod(given["kernel_shape"])}


def _batched_max_pool(x: Batch, *, node: Node) -> Batched:
    """An index counts from the start of its own member."""
    y, *indices = as_rows_of_one(node, [x])
    return [y, *[chosen % product(x.each) for chosen in indices]]


@rule("MaxPool", RESAMPLING, KEEPS_SIGN, DROPPING, batching=_batched_max_pool, **_POOL)
def max_pool(g: Value, y: Value, x: Value, *, node: Node, storage_order: int = 0) -> Value:
    """Of the elements that tie in a window, the first takes the gradient."""
    if (portable() or _gathers_fast(node, x)) and not _is_disputed(node, image := ranked(x, y)):
        return _to_largest(g, image, _slides(node, image))
    if storage_order:
        _, chosen = in_forward("MaxPool", 2, x, **{**node.attributes, "storage_order": 0})
    else:
        chosen = output_of(node, 1, Type(INT64, y.shape))
    shape = ranked(x, y).shape
    return reshape(scatter_add(full([product(shape)], 0, g.dtype), _flat(chosen), _flat(g), 0), shape)


def _gathers_fast(node: Node, x: Value) -> bool:
    """With many channels and windows that overlap little, searching them beats ONNX Runtime's own indices."""
    channels, given = x.type.shape and x.shape[1], node.attributes
    overlap = prod(given["kernel_shape"]) / prod(given.get("strides", ()))
    return isinstance(channels, int) and channels >= 16 and overlap <= 3


def _to_largest(g: Value, x: Value, windows: Windows) -> Value:
    """MaxPool's gradient without its indices, which TensorRT lacks and OpenVINO is slow to give."""
    batch, channels, *sizes = x.shape
    area, n_windows, taps = product(sizes), product(s.count for s in windows), product(s.taps for s in windows)
    read = reshape(reads_inside(windows), (n_windows, taps))
    # With channels last, Gather copies long runs.
    patches = op.Gather(channels_last(x), read, axis=1)
    tap = op.ArgMax(patches, axis=2, keepdims=0)
    if current().model.fixes_sizes and x.type.is_sized:
        return _from_choosers(g, op.Gather(_flat(read), tap + along(arange(n_windows) * taps, 0, 2)), windows)
    chosen = op.Gather(_flat(read), matrix_transpose(tap) + arange(n_windows) * taps)
    return reshape(scatter_add(full((batch, channels, area), 0, g.dtype), chosen, planes(g), 2), x.shape)


def _from_choosers(g: Value, chosen: Value, windows: Windows) -> Value:
    """Each pixel sums `g` over the windows that chose it. With fixed sizes, a scatter that adds would have to sort."""
    (batch, channels, *counts), sizes = g.shape, [s.size for s in windows]
    rows = reshape(move_axis(g, 1, -1), (batch, product(counts), channels))
    shares, choices = (op.Gather(pad(x, {1: (0, 1)}), holders(windows), axis=1) for x in (rows, chosen))
    totals = reduce_sum(only_where(op.Equal(choices, along(arange(product(sizes)), 0, 3)), shares), [2])
    return move_axis(reshape(totals, (batch, *sizes, channels)), -1, 1)


@rule("GlobalMaxPool", RESAMPLING, result=global_pool_type, batching=by_row(0))
def global_max_pool(g: Value, y: Value, x: Value) -> Value:
    """Ties go as in MaxPool."""
    [rows] = in_forward("Flatten", 1, x, axis=2)
    [chosen] = in_forward("ArgMax", 1, rows, axis=1)
    return reshape_like(only_where(op.Equal(arange(rows.shape[1]), chosen), reshape_like(g, chosen)), x)


def _unpool_type(attributes: Attributes, x: Type, indices: Type, output_shape: Type | None = None) -> Type:
    kernel = attributes["kernel_shape"]
    if output_shape is not None:
        return tensor(x.dtype, entries(output_shape) or [None] * (2 + len(kernel)))
    if x.shape is None:
        return tensor(x.dtype, [None] * (2 + len(kernel)))
    return Type(x.dtype, (*x.shape[:2], *[window.size for window in windows_onto(attributes, x.shape[2:], kernel)]))


@rule("MaxUnpool", result=_unpool_type)
def max_unpool(g: Value, y: Value, x: Value, indices: Value, output_shape: Value | None = None) -> Value:
    """Where indices repeat, the last element overwrites the others."""
    places = Elements(_flat(indices), 0)
    return reshape(places.surviving(_flat(y), places.read(_flat(g))), x.shape)


def _over_windows(g: Value, windows: Windows) -> Value:
    """For each element, the sum of `g` over the windows that hold it."""
    (batch, channels, *_), counts = g.shape, [s.count for s in windows]
    kernel = [s.taps for s in windows]
    pads = [s.taps - 1 - s.before for s in windows] + [s.taps - 1 - s.overhang for s in windows]
    if all(s.stride == s.dilation == 1 for s in windows) and all(isinstance(n, int) and n >= 0 for n in pads):
        return op.AveragePool(g, kernel_shape=kernel, pads=pads, count_include_pad=1) * product(kernel)
    if isinstance(channels, int) and channels:  # OpenVINO is ten times as slow on images of one channel.
        return input_gradient(g, full([channels, 1, *kernel], 1, g.dtype), windows, channels)
    images = reshape(g, (batch * channels, 1, *counts))
    sums = input_gradient(images, full([1, 1, *kernel], 1, g.dtype), windows, 1)
    return reshape(sums, (batch, channels, *[s.size for s in windows]))


def _elements_read(windows: Windows, like: Value) -> Value:
    """For each window, how many of its taps meet an element."""
    counts = []
    for axis, window in enumerate(windows):
        read = positions(window)
        counts.append(along(reduce_sum(indicator((read >= 0) & (read < window.size), like), [1]), axis, len(windows)))
    return prod(counts[1:], start=counts[0])


def _whole_window(windows: Windows, like: Value) -> Value | Dim:
    """The taps of a window, as a divisor. If it exceeds the padded input, ONNX Runtime's depends on its optimizer."""
    divisor: Value | Dim = product(s.taps for s in windows)
    for s in windows:
        room = s.before + s.size + s.after - s.extent
        if is_natural(-room - 1):
            raise CannotDifferentiate(
                "its window is larger than its padded input, for which no divisor is defined; "
                "pad more, or use a smaller window"
            )
        if s.stride > 1 and not is_natural(room):  # At stride 1, such a window gives no output.
            divisor = nan_unless(scalar(room, INT64) >= 0, like) * divisor
    return divisor


@rule("AveragePool", RESAMPLING, LINEAR, KEEPS_SIGN, batching=by_row(0), **_POOL)
def average_pool(g: Value, y: Value, x: Value, *, node: Node, count_include_pad: int = 0, ceil_mode: int = 0) -> Value:
    x, wide = ranked(x, y), widened(g)
    windows = _slides(node, x)
    if count_include_pad and not ceil_mode:
        return _over_windows(wide / _whole_window(windows, wide), windows).cast(g.dtype)
    if all(is_natural(s.after - s.overhang) and (count_include_pad or s.before == s.after == 0) for s in windows):
        return _over_windows(wide / product(s.taps for s in windows), windows).cast(g.dtype)
    share = 1 / _elements_read(windows, wide)
    if count_include_pad:  # Runtimes differ on whether taps beyond the padding count, so the operator is asked.
        share *= reshape(op.AveragePool(full([1, 1, *x.shape[2:]], 1, wide.dtype), **node.attributes), share.shape)
    return _over_windows(wide * share, windows).cast(g.dtype)


@rule("GlobalAveragePool", RESAMPLING, LINEAR, KEEPS_SIGN, result=global_pool_type, batching=by_row(0))
def global_average_pool(g: Value, y: Value, x: Value) -> Value:
    wide = widened(g)
    if x.type.shape is None:
        area = reduce("ReduceProd", op.Slice(shape_of(x), [2], [END])).cast(wide.dtype)
        return expand_like((wide / area).cast(g.dtype), x)
    return expand_like((wide / product(x.shape[2:])).cast(g.dtype), x)


def _through_norms(g: Value, y: Value, x: Value, p: int, over_windows: Callable[[Value], Value]) -> Value:
    """A window of zeros has gradient 0."""
    wide, y, x = widened(g), widened(y), widened(x)
    if p == 1:
        return (op.Sign(x) * over_windows(wide)).cast(g.dtype)
    is_zero = op.Equal(y, 0)
    shares = op.Where(is_zero, 0.0, wide) / op.Pow(op.Where(is_zero, 1.0, y), p - 1)
    return ((x if p == 2 else x * op.Pow(op.Abs(x), p - 2)) * over_windows(shares)).cast(g.dtype)


@rule("LpPool", NEVER_NEGATIVE, batching=by_row(0), **_POOL)
def lp_pool(g: Value, y: Value, x: Value, *, node: Node, p: int = 2) -> Value:
    return _through_norms(g, y, x, p, lambda shares: _over_windows(shares, _slides(node, ranked(x, y))))


@rule("GlobalLpPool", NEVER_NEGATIVE, result=global_pool_type)
def global_lp_pool(g: Value, y: Value, x: Value, *, p: int = 2) -> Value:
    return _through_norms(g, y, x, p, lambda shares: shares)


@composite("LRN", result=like_input, flops=8, batching=by_row(0))
def lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    wide = widened(x)
    squares = reshape(wide * wide, (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    mean = op.AveragePool(squares, kernel_shape=[size, 1], pads=[(size - 1) // 2, 0, size // 2, 0], count_include_pad=1)
    return (wide * op.Pow(reshape(mean, x.shape) * alpha + bias, -beta)).cast(x.dtype)
