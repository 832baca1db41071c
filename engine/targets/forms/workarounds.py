"""Forms that keep clear of what some runtime lacks or gets wrong. Each says which."""

from math import inf, prod

from engine.build.tensors import (
    arange,
    flip,
    full,
    matrix_transpose,
    move_axis,
    narrow,
    only_where,
    pad,
    reduce,
    reduce_sum,
    reshape,
    split,
    widened,
)
from engine.build.value import Value, op
from engine.ir.types import FLOATS, INT64
from engine.ops.conv.general import convolve
from engine.ops.indexing.adjoints import along
from engine.ops.windows import Window, windows_onto
from engine.passes.specialize.dialect import Call, Forms, sizes, unchanged
from engine.targets.forms import windows as plain
from engine.targets.forms.elementwise import reduced_axes, where

LARGEST_ELIMINATED = 32

WORKAROUNDS = Forms()


@WORKAROUNDS.of("LayerNormalization")
def layer_normalization(call: Call, *inputs: Value | None) -> list[Value] | None:
    """Not every runtime gives its statistics."""
    return unchanged(call, *inputs) if len(call.results) == 1 else None


@WORKAROUNDS.of("Resize")
def resize(call: Call, x: Value, *settings: Value | None) -> Value | list[Value]:
    """Runtimes have kernels for images alone."""
    return unchanged(call, x, *settings) if x.rank == 4 else plain.resize(call, x, *settings)


@WORKAROUNDS.of("IsNaN")
def is_nan(call: Call, x: Value) -> Value:
    """MNN lacks it. This is the one comparison that it and OpenVINO both get right for NaN."""
    return ~op.LessOrEqual(x, x)


@WORKAROUNDS.of("Equal")
def equal(call: Call, a: Value, b: Value) -> Value | None:
    """MNN compares the bits of floats, so that NaN equals itself and the two zeros differ."""
    return (a <= b) & (a >= b) if a.dtype in FLOATS else None


@WORKAROUNDS.of("Less LessOrEqual Greater GreaterOrEqual")
def compare(call: Call, a: Value, b: Value) -> Value | None:
    """MNN misorders two negative floats in Less, and in the others where it has to broadcast both operands."""
    if a.dtype not in FLOATS:
        return None
    if call.op == "Less":
        return b > a
    is_crossed = max(prod(sizes(a)), prod(sizes(b))) < prod(call.shape)
    return getattr(op, call.op)(op.Expand(a, call.shape), b) if is_crossed else None


@WORKAROUNDS.of("Where")
def choose(call: Call, condition: Value, a: Value, b: Value) -> Value | list[Value]:
    """MNN forgets to broadcast the second choice if the first needs none, and reads past its end."""
    if 1 < prod(sizes(b)) < prod(sizes(a)) == prod(call.shape):
        condition, a, b = ~condition, b, a
    return where(call, condition, a, b)


@WORKAROUNDS.of("Mod")
def modulo(call: Call, a: Value, b: Value) -> list[Value] | None:
    """tract gives the remainder of a negative integer the wrong sign."""
    return unchanged(call, unchanged(call, a, b)[0] + b, b) if a.dtype == INT64 and not call.get("fmod") else None


@WORKAROUNDS.of("Gemm")
def gemm(call: Call, a: Value, *others: Value | None) -> Value | None:
    """OpenVINO refuses a sum of no products, and MNN ignores `transA` if the other operand is a weight."""
    if 0 in sizes(a) and not any(others[1:]):
        return full(call.shape, 0, a.dtype)
    return op.Gemm(matrix_transpose(a), *others, **call.attributes | {"transA": None}) if call.get("transA") else None


@WORKAROUNDS.of("MatMul")
def matmul(call: Call, a: Value, b: Value) -> Value | None:
    """MNN overruns a buffer on the product of two vectors, and broadcasts neither of two equally large batches."""
    if a.rank == b.rank == 1:
        return reshape(reshape(a, (1, *sizes(a))) @ reshape(b, (*sizes(b), 1)), ())
    if prod(sizes(a)[:-2]) == prod(sizes(b)[:-2]) < prod(batch := call.shape[:-2]):
        return op.Expand(a, (*batch, *sizes(a)[-2:])) @ b
    return None


@WORKAROUNDS.of("Conv")
def conv(call: Call, x: Value, w: Value, bias: Value | None = None) -> Value:
    """MNN takes no bias that is fed."""
    y = _over_rows(call, x, w) if x.rank == 3 else plain.conv(call, x, w)
    return _biased(y, bias)


@WORKAROUNDS.of("ConvTranspose")
def conv_transpose(call: Call, x: Value, w: Value, bias: Value | None = None) -> Value:
    """With groups it crashes MNN, so it is then a Conv over an input that has zeros between its elements."""
    if (groups := call.get("group", 1)) == 1:
        return _biased(_over_rows(call, x, w) if x.rank == 3 else plain.conv_transpose(call, x, w), bias)
    filters, each, *kernel = sizes(w)
    windows = windows_onto(call.attributes, sizes(x)[2:], kernel)
    x = _with_gaps(x, [s.stride for s in windows])
    turned = [
        Window(size, s.size, s.taps, 1, s.dilation, s.extent - 1 - s.before, s.before + s.size - size)
        for s, size in zip(windows, sizes(x)[2:])
    ]
    flipped = flip(reshape(w, (groups, filters // groups, each, prod(kernel))), [3])
    swapped = reshape(move_axis(flipped, 1, 2), (groups * each, filters // groups, *kernel))
    return _biased(convolve(x, swapped, turned, groups), bias)


def _with_gaps(x: Value, steps: list[int]) -> Value:
    """`x` with its pixels `steps` apart, and perhaps zeros after the last. OpenVINO is slow to gather single pixels."""
    if len(steps) == 2 and 1 < steps[0] == steps[1]:
        return op.DepthToSpace(pad(x, {1: (0, (prod(steps) - 1) * sizes(x)[1])}), blocksize=steps[0])
    for axis, step in enumerate(steps, 2):
        x = plain.spaced(x, axis, step)
    return x


def _biased(y: Value, bias: Value | None) -> Value:
    """The bias gets the images' rank, or OpenVINO would rearrange them to add it."""
    return y + reshape(bias, (1, *sizes(bias), *[1] * (y.rank - 2))) if bias else y


def _over_rows(call: Call, x: Value, w: Value) -> Value:
    """A convolution of signals as one of images that are one element wide. MNN would not drop that axis again."""
    settings = dict(call.attributes)
    for name, neutral in (
        ("kernel_shape", 1),
        ("strides", 1),
        ("dilations", 1),
        ("output_padding", 0),
        ("output_shape", 1),
    ):
        settings[name] = (settings[name][-1], neutral) if settings.get(name) else None
    if pads := call.get("pads"):
        settings["pads"] = (pads[0], 0, pads[1], 0)
    return reshape(getattr(op, call.op)(op.Unsqueeze(x, [3]), op.Unsqueeze(w, [3]), **settings), call.shape)


@WORKAROUNDS.of("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare")
def sum_of_terms(call: Call, x: Value, axes: Value | None = None) -> Value:
    """MNN ignores the axes of these once they are an input."""
    x, listed = reduced_axes(call, widened(x), axes)

    def total(terms: Value) -> Value:
        return reduce_sum(terms, listed, keepdims=True)

    if call.op == "ReduceLogSumExp":
        largest = reduce("ReduceMax", x, listed, keepdims=True)
        shift = only_where(op.Abs(largest) < inf, largest)
        y = op.Log(total(op.Exp(x - shift))) + shift
    elif call.op == "ReduceLogSum":
        y = op.Log(total(x))
    else:
        y = total(op.Abs(x) if call.op == "ReduceL1" else x * x)
    return reshape(op.Sqrt(y) if call.op == "ReduceL2" else y, call.shape).cast(call.results[0].dtype)


@WORKAROUNDS.of("Det")
def determinant(call: Call, x: Value) -> Value | None:
    """MNN's can have the wrong sign. A small one is eliminated here, a column at a time, with the largest as pivot."""
    if not 0 < (order := sizes(x)[-1]) <= LARGEST_ELIMINATED:
        return None
    x, factors = reshape(widened(x), (prod(call.shape), order, order)), []
    for left in reversed(range(1, order)):
        chosen = op.ArgMax(op.Abs(narrow(x, 2, 0, 1)), axis=1)
        is_chosen = op.Equal(along(arange(left + 1), 1, 3), chosen)
        pivot, row = split(reduce_sum(only_where(is_chosen, x), [1], keepdims=True), (1, left), 2)
        # The first row takes the chosen one's place, which turns the sign.
        column, rest = split(narrow(op.Where(is_chosen, narrow(x, 1, 0, 1), x), 1, 1, left), (1, left), 2)
        x = rest - column / op.Where(op.Equal(pivot, 0), 1.0, pivot) * row
        factors.append(op.Where(chosen > 0, -pivot, pivot))
    return reshape(prod(factors, start=x), call.shape).cast(call.results[0].dtype)
