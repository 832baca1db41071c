"""Forms of operators that move, cut or make tensors. Every size is spelled out, and no axis is negative."""

import numpy as np
from onnx import numpy_helper

from engine.build.tensors import concat, narrow, reshape
from engine.build.value import Value, constant, op, scalar
from engine.ir.types import FLOATS, Type
from engine.ops.indexing.adjoints import with_size
from engine.passes.specialize.dialect import Call, before, native, natives, numbers, sizes
from engine.passes.specialize.faults import CannotLower
from engine.targets.forms import PLAIN

_LONGEST_RANGE = 1 << 24


@PLAIN.of("Reshape Flatten Squeeze Unsqueeze")
def reshaped(call: Call, x: Value, *_: Value | None) -> Value:
    x = before("Reshape", x)
    return x if sizes(x) == call.shape else native("Reshape", call.results[0], x, call.shape)


@PLAIN.of("Expand")
def expanded(call: Call, x: Value, _: Value) -> Value:
    x = reshape(x, (1,) * (len(call.shape) - x.rank) + sizes(x))
    return x if sizes(x) == call.shape else native("Expand", call.results[0], x, call.shape)


@PLAIN.of("Tile")
def tile(call: Call, x: Value, repeats: Value) -> Value:
    return native("Tile", call.results[0], x, numbers(repeats, "repeats"))


@PLAIN.of("Transpose")
def transposed(call: Call, x: Value) -> Value:
    order = list(call.get("perm") or reversed(range(x.rank)))
    return x if order == sorted(order) else native("Transpose", call.results[0], x, perm=order)


@PLAIN.of("Concat")
def concatenated(call: Call, *parts: Value) -> Value:
    filled = [part for part in parts if 0 not in sizes(part)]
    axis = call.get("axis") % len(call.shape)
    return filled[0] if len(filled) == 1 else native("Concat", call.results[0], *filled, axis=axis)


@PLAIN.of("Split")
def split_up(call: Call, x: Value, *_: Value | None) -> list[Value]:
    axis = call.get("axis", 0) % x.rank
    lengths = [sizes(y)[axis] for y in call.results]
    if 0 in lengths:
        return [narrow(x, axis, sum(lengths[:at]), length) for at, length in enumerate(lengths)]
    return natives("Split", call.results, x, lengths, axis=axis)


@PLAIN.of("Slice")
def sliced(
    call: Call, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    """A strided axis is gathered."""
    firsts = numbers(starts, "starts")
    listed = numbers(axes, "axes") if axes else range(len(firsts))
    strides = numbers(steps, "steps") if steps else [1] * len(firsts)
    cuts, strided = {}, {}
    for axis, start, step in zip(listed, firsts, strides):
        size, length = sizes(x)[axis], call.shape[axis]
        first = min(max(start + size * (start < 0), 0), size - (step < 0))
        if step != 1 and length > 1:
            strided[axis % x.rank] = first + step * np.arange(length)
        elif length < size:
            cuts[axis % x.rank] = first
    if cuts:
        shape = tuple(call.shape[axis] if axis in cuts else size for axis, size in enumerate(sizes(x)))
        lasts = [first + shape[axis] for axis, first in cuts.items()]
        x = native("Slice", Type(x.dtype, shape), x, list(cuts.values()), lasts, list(cuts))
    for axis, chosen in strided.items():
        x = op.Gather(x, constant(chosen), axis=axis)
    return x


@PLAIN.of("Pad")
def padded(call: Call, x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None) -> Value:
    amounts, mode = numbers(pads, "pads"), call.get("mode", "constant")
    listed = numbers(axes, "axes") if axes else range(x.rank)
    added = [0] * 2 * x.rank
    for axis, front, back in zip([axis % x.rank for axis in listed], amounts, amounts[len(listed) :]):
        if (length := sizes(x)[axis] + min(front, 0) + min(back, 0)) < 0:
            raise CannotLower("it cuts more than there is")
        x = narrow(x, axis, max(-front, 0), length)
        added[axis :: x.rank] = max(front, 0), max(back, 0)
    element = reshape(fill, ()) if fill else scalar(0, x.dtype)
    if (
        any(added)
        and mode == "constant"
        and x.dtype in FLOATS
        and not (fill and fill.constant is None)
        and all(sizes(x))
    ):
        return native("Pad", call.results[0], x, added, element)
    for axis, (front, back) in enumerate(zip(added, added[x.rank :])):
        if (front or back) and mode == "constant":
            ends = [op.Expand(element, with_size(sizes(x), axis, length)) for length in (front, back)]
            x = concat([ends[0], x, ends[1]], axis)
        elif front or back:
            x = op.Gather(x, constant(np.pad(np.arange(sizes(x)[axis]), (front, back), mode)), axis=axis)
    return x


@PLAIN.of("ConstantOfShape")
def constant_of_shape(call: Call, _: Value) -> Value:
    fill = numpy_helper.to_array(call.get("value")).reshape(()) if "value" in call.attributes else 0
    return op.Expand(constant(fill, call.results[0].dtype), call.shape)


@PLAIN.of("Range")
def counted(call: Call, start: Value, limit: Value, step: Value) -> Value:
    first, last, stride = (numbers(x, "bounds")[0] for x in (start, limit, step))
    if (count := max(int(np.ceil((last - first) / stride)), 0)) > _LONGEST_RANGE:
        raise CannotLower(f"it is longer than {_LONGEST_RANGE}")
    return constant(first + stride * np.arange(count), start.dtype)
