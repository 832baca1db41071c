"""Fourier transforms. The last axis holds a real part and, if its size is 2, an imaginary one."""

from math import tau
from typing import Any, TypeVar

from engine.build.builder import current
from engine.build.tensors import arange, concat, move_axis, narrow, pad, portable, reshape, shape_of, widened
from engine.build.value import Value, named, op, retyped, scalar, vector
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.dims import minimum
from engine.ir.graph import Node
from engine.ir.types import INT64, Type, normal_axis, tensor
from engine.ir.upgrade import Rewrite
from engine.ops.define import composite, no_gradient, rule
from engine.ops.guards import nan_unless
from engine.ops.indexing.adjoints import numbered

no_gradient("BlackmanWindow HammingWindow HannWindow MelWeightMatrix", "it depends only on sizes and settings")

AXIS_IS_AN_INPUT = 20
"""From this opset on."""
LONGEST_PRODUCT = 2048

Count = TypeVar("Count", int, Value)


def _dft(x: Value, length: Value | None, axis: Value, **attributes: int) -> Value:
    is_input = current().model.opset >= AXIS_IS_AN_INPUT
    # OpenVINO takes axis 1 whatever the input says, and tract halves axis 1 whichever it transforms.
    is_misread = portable() and (is_input or attributes.get("onesided"))
    if is_misread and axis.constant and x.type.shape and (along := axis.constant[0] % x.rank) != 1:
        return move_axis(_dft(move_axis(x, along, 1), length, scalar(1, INT64), **attributes), 1, along)
    if is_input:
        y = op.DFT(x, length, axis, **attributes)
    else:
        assert axis.constant
        y = op.DFT(x, length, axis=axis.constant[0], **attributes)
    if portable() and axis.constant and x.type.shape and x.shape[-1] == 1:  # OpenVINO keeps a real input's last axis.
        return retyped(op.Reshape(y, y.shape, allowzero=1), y.type)
    return y


def _mirrored_alike(bins: Count, n: Count) -> bool | Value:
    """Whether runtimes make the same real signal of length `n` from that many bins.

    ONNX cuts or pads them to n // 2 + 1. ONNX Runtime mirrors them all, but for the last if `n` is even.
    """
    excess = bins * 2 - n
    return ((n % 2 > 0) & (excess <= 1)) | ((n % 2 < 1) & ((bins <= 1) | ((excess >= 2) & (excess <= 4))))


def _nan_unless_agreed(g: Value, x: Value, along: Value, n: Value) -> Value | int:
    bins = x.shape[along.constant[0]] if along.constant else None
    if not (isinstance(bins, int) and n.constant):
        agreed = _mirrored_alike(reshape(op.Gather(shape_of(x), along), ()), n)
        assert isinstance(agreed, Value)
        return nan_unless(agreed, g)
    if not _mirrored_alike(bins, length := n.constant[0]):
        raise CannotDifferentiate(
            f"runtimes disagree on a real signal of length {length} from {bins} bins; "
            f"slice or pad its input to {length // 2 + 1} bins"
        )
    return 1


def _number(given: Type | None, default: Any) -> Any:
    """The value of an optional scalar input; None if only the run can tell."""
    return default if given is None else given.value[0] if given.value else None


def _frequencies(length: Any, onesided: int) -> Any:
    return length // 2 + 1 if onesided and length is not None else length


def _dft_type(
    attributes: Attributes, x: Type, length: Type | None = None, given_axis: Type | None = None
) -> Type | None:
    if x.shape is None:
        return x.plain
    if given_axis is None and "axis" not in attributes and len(x.shape) != 3:
        return None  # The default axis depends on the opset: it was 1, and is -2.
    onesided = attributes.get("onesided", 0)
    to_real = onesided and attributes.get("inverse")
    dims: list[Any] = [*x.shape[:-1], 1 if to_real else 2]
    axis = _number(given_axis, attributes.get("axis", 1))
    if not isinstance(axis, int):
        return tensor(x.dtype, [None] * (len(dims) - 1) + dims[-1:])
    size = dims[axis := normal_axis(axis, len(dims))]
    dims[axis] = _number(length, (size - 1) * 2) if to_real else _frequencies(_number(length, size), onesided)
    return tensor(x.dtype, dims)


def _upgrade_dft(node: Rewrite) -> None:
    node.inputs = [*[*node.inputs, ""][:2], node.constant(node.attributes.pop("axis", 1))]


def _as_products(
    x: Value,
    length: Value | None = None,
    given_axis: Value | None = None,
    *,
    node: Node,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    """Products with matrices of cosines and sines. They take quadratic time, so the length is limited."""
    along = given_axis.constant if given_axis else (-2 if current().model.opset >= AXIS_IS_AN_INPUT else axis,)
    shape = named(node.outputs[0]).shape
    n = along and (length.constant and length.constant[0] if length else (shape if inverse else x.shape)[along[0]])
    if not (along and isinstance(n, int) and 0 < n <= LONGEST_PRODUCT):
        raise CannotDifferentiate(f"its length is not a constant of at most {LONGEST_PRODUCT}")
    if not isinstance(x.shape[-1], int):
        raise CannotDifferentiate("only the run can tell whether its input is real")
    axis, to_real = along[0] % x.rank, inverse and onesided
    steps = arange(minimum(x.shape[axis], n // 2 + 1 if to_real else n))
    wide = move_axis(narrow(widened(x), axis, 0, steps.shape[0]), axis, -2)
    angles = (op.Unsqueeze(steps, [1]) * arange(shape[axis]) % n).cast(wide.dtype) * (tau / n if inverse else -tau / n)
    real, *imaginary = (op.Gather(wide, part, axis=-1) for part in range(x.shape[-1]))
    copies = _copies(steps, n, wide.dtype) if to_real else 1
    cos, sin = op.Cos(angles), op.Sin(angles)
    parts = [(real * copies) @ cos, real @ sin]
    if imaginary:
        parts = [parts[0] - (imaginary[0] * copies) @ sin, parts[1] + imaginary[0] @ cos]
    y = concat([op.Unsqueeze(part, [-1]) for part in parts[: 1 if to_real else 2]], -1)
    return move_axis(y / n if inverse else y, -2, axis).cast(x.dtype)


def _copies(frequency: Value, n: Value | int, dtype: int) -> Value:
    """In a one-sided spectrum, each frequency but the first and the middle one also stands for its mirror image."""
    return ((frequency > 0) & (frequency * 2 < n)).cast(dtype) + 1


@rule("DFT", result=_dft_type, flops=32, decomposition=_as_products, upgrades={AXIS_IS_AN_INPUT: _upgrade_dft})
def transform(
    g: Value,
    y: Value,
    x: Value,
    length: Value | None = None,
    given_axis: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    """The transform the other way, cut or padded to the input's shape."""
    along = given_axis or scalar(-2 if current().model.opset >= AXIS_IS_AN_INPUT else axis, INT64)
    n = reshape(length.cast(INT64) if length else op.Gather(shape_of(y if inverse else x), along), ())
    if not inverse:
        if onesided and not n.constant:
            # ONNX Runtime plans its memory as if a dft_length that is not constant left the size as it is.
            missing = op.Equal(arange(g.rank), along % g.rank).cast(INT64) * (n - (n / 2 + 1))
            g = op.Pad(g, op.Concat(vector([0] * g.rank), missing, axis=0))
        is_padded = not n.constant
        if n.constant and along.constant and g.type.shape and portable():  # tract ignores a dft_length.
            g, is_padded = pad(g, {along.constant[0]: (0, n.constant[0] - g.shape[along.constant[0]])}), True
        back = _dft(g, None if is_padded else n, along, inverse=1) * n.cast(g.dtype)
    else:
        back = _dft(g, None, along, onesided=onesided) / n.cast(g.dtype)
        if onesided:
            copies = _copies(arange(n / 2 + 1), n, g.dtype)
            back *= op.Reshape(copies, op.Where(op.Equal(arange(x.rank), along % x.rank), -1, 1))
    back = pad(back, {i: (0, size - have) for i, (size, have) in enumerate(zip(x.shape, back.shape))})
    return back * _nan_unless_agreed(g, x, along, n) if inverse and onesided and length else back


def _stft_type(
    attributes: Attributes, x: Type, step: Type, window: Type | None = None, length: Type | None = None
) -> Type:
    if x.shape is not None and len(x.shape) not in (2, 3):
        raise ValueError("its signal must have rank 2 or 3")
    batch, samples = (x.shape or (None, None))[:2]
    size = _number(length, samples) if window is None else window.shape[0] if window.shape else None
    hop = _number(step, None)
    frames = None if samples is None or size is None or not hop else (samples - size) // hop + 1
    return tensor(x.dtype, [batch, frames, _frequencies(size, attributes.get("onesided", 1)), 2])


@composite("STFT", wrt=(0, 2), parameters=(2,), result=_stft_type, flops=32)
def short_time_transform(
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    node: Node,
    onesided: int = 1,
) -> Value:
    signal = reshape(signal, (*signal.shape, 1)[:3])  # ONNX Runtime takes a real signal without its last axis.
    size = window.shape[0] if window else reshape(length, ()).cast(INT64) if length else signal.shape[1]
    starts = numbered((named(node.outputs[0]).shape[1], 1)) * step.cast(INT64)
    frames = op.Gather(signal, starts + arange(size), axis=1)
    if window:
        frames *= reshape(window, (*window.shape, 1))
    return _dft(frames, None, scalar(2, INT64), onesided=onesided)
