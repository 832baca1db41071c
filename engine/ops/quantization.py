"""Quantized weights, and the straight-through gradient of quantized activations.

The gradient of an integer tensor is a float tensor: the slope in its value, as if that could vary smoothly.
"""

from collections.abc import Callable
from dataclasses import dataclass

from onnx import TensorProto

from engine.build.tensors import (
    arange,
    full,
    only_where,
    pad,
    reduce_sum,
    reshape,
    reshape_like,
    shape_of,
    sum_to,
    widened,
)
from engine.build.value import Value, op
from engine.errors import CannotDifferentiate
from engine.ir.definitions import CHANNELS_FIRST, CHANNELS_LAST, DEQUANTIZING, LAYER, NEARLY_COPYING, PRODUCT, ROUNDING
from engine.ir.graph import Node
from engine.ir.types import FLOAT, INT32, Type, dtype_name
from engine.ops.conv.rules import conv, conv_flops, conv_type
from engine.ops.define import Gradients, composite, rule
from engine.ops.matmul import matmul, matmul_flops, matmul_type

LARGEST_FLOAT = {
    "float8e4m3fn": 448,
    "float8e4m3fnuz": 240,
    "float8e5m2": 57344,
    "float8e5m2fnuz": 57344,
    "float6e2m3": 7.5,
    "float6e3m2": 28,
    "float4e2m1": 6,
}


@dataclass
class Sharing:
    """Which elements of `x` share each scale: all, those at one index of `axis`, or a block along it."""

    x: Value
    scale: Value
    axis: int
    block_size: int

    @property
    def by_all(self) -> bool:
        return not self.block_size and (self.scale.shape in ((), (1,)) or not -self.x.rank <= self.axis < self.x.rank)

    def broadcast(self, parameter: Value) -> Value:
        """A scale or a zero point as floats that broadcast against `x`."""
        parameter = parameter.cast(FLOAT)
        if self.by_all:
            return reshape(parameter, ())
        if self.block_size:
            return op.Gather(parameter, arange(self.x.shape[self.axis]) / self.block_size, axis=self.axis)
        return reshape(parameter, (*parameter.shape, *[1] * (self.x.rank - 1 - self.axis % self.x.rank)))

    def collect(self, g: Value) -> Value:
        """The gradient of the scale, given that of its broadcast form."""
        if self.by_all:
            return reshape_like(reduce_sum(g), self.scale).cast(self.scale.dtype)
        axis, shape = self.axis % self.x.rank, self.x.shape
        if self.block_size:
            blocks = self.scale.shape[axis]
            g = pad(g, {axis: (0, blocks * self.block_size - shape[axis])})
            g = reduce_sum(reshape(g, (*shape[:axis], blocks, self.block_size, *shape[axis + 1 :])), [axis + 1])
        else:
            g = reduce_sum(g, [other for other in range(len(shape)) if other != axis])
        return sum_to(g, self.scale).cast(self.scale.dtype)


def dequantized(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    broadcast = Sharing(x, scale, axis, block_size).broadcast
    return ((x.cast(FLOAT) - (broadcast(zero) if zero else 0)) * broadcast(scale)).cast(output_dtype or scale.dtype)


@rule(
    "DequantizeLinear",
    NEARLY_COPYING,
    DEQUANTIZING,
    wrt=(0, 1),
    statistics=(1,),
    parameters=(1, 2),
    flops=1,
    decomposition=dequantized,
)
def dequantize(
    g: Value, y: Value, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0
) -> Gradients:
    sharing = Sharing(x, scale, axis, block_size)

    def steps() -> Value:
        """`x - zero`. Cast would do, but runtimes lack it for the narrowest types."""
        return op.DequantizeLinear(x, full(shape_of(scale), 1, FLOAT), zero, axis=axis, block_size=block_size or None)

    return lambda: widened(g) * sharing.broadcast(scale), lambda: sharing.collect(widened(g) * steps())


def quantized(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    broadcast = Sharing(x, scale, axis, block_size).broadcast
    dtype = zero.dtype if zero else output_dtype or TensorProto.UINT8
    steps = op.Round(x.cast(FLOAT) / broadcast(scale)) + (broadcast(zero) if zero else 0)
    return op.Clip(steps, *map(float, _levels(dtype))).cast(dtype)


@rule("QuantizeLinear", NEARLY_COPYING, ROUNDING, wrt=(0, 1), statistics=(1,), flops=1, decomposition=quantized)
def quantize(
    g: Value, y: Value, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0
) -> Gradients:
    sharing = Sharing(x, scale, axis, block_size)
    step = sharing.broadcast(scale)
    steps = x.cast(FLOAT) / step
    passed = only_where(_fits(steps, sharing.broadcast(zero) if zero else 0, y.dtype), g.cast(FLOAT) / step)
    return lambda: passed.cast(x.dtype), lambda: sharing.collect(-passed * steps)


def _fits(steps: Value, zero: Value | int, dtype: int) -> Value:
    """Where quantizing to `dtype` does not saturate."""
    name = dtype_name(dtype)
    if name in LARGEST_FLOAT:
        return op.Abs(steps + zero) <= LARGEST_FLOAT[name]
    (lowest, highest), rounded = _levels(dtype), op.Round(steps) + zero
    return (rounded >= lowest) & (rounded <= highest)


def _levels(dtype: int) -> tuple[int, int]:
    """The lowest and the highest value of an integer type."""
    if "int" not in (name := dtype_name(dtype)):
        raise CannotDifferentiate(f"the levels of {name} are not known")
    count = 1 << int(name.partition("int")[2])
    return (0, count - 1) if name.startswith("u") else (-count // 2, count // 2 - 1)


@rule("DynamicQuantizeLinear", ROUNDING, all_outputs=True)
def quantize_dynamically(g: list[Value | None], y: list[Value | None], x: Value) -> Value:
    """Its scale and zero point count as constants: with rounding ignored, dequantizing cancels them."""
    if g[0] is None or y[1] is None:
        raise CannotDifferentiate("a gradient reaches only its scale or zero point, which are measurements")
    return g[0] / y[1]


def _along(parameter: Value, trailing: int) -> Value:
    """A scale or a zero point as floats. If it is a vector, it runs along the axis that has `trailing` after it."""
    parameter = parameter.cast(FLOAT)
    if parameter.shape == (1,):
        return reshape(parameter, ())
    return reshape(parameter, (*parameter.shape, *[1] * trailing)) if parameter.rank == 1 else parameter


def real_values(x: Value, zero: Value | None, scale: Value | None = None, *, trailing: int = 0) -> Value:
    return (x.cast(FLOAT) - (_along(zero, trailing) if zero else 0)) * (_along(scale, trailing) if scale else 1)


@rule(
    "MatMulInteger",
    LAYER,
    PRODUCT,
    ROUNDING,
    wrt=(0, 1),
    result=lambda given, a, b, *_: matmul_type(given, a._replace(dtype=INT32), b),
    flops=matmul_flops,
)
def matmul_integer(
    g: Value, y: Value, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Gradients:
    return matmul(g, y, real_values(a, a_zero, trailing=1), real_values(b, b_zero))


@rule(
    "ConvInteger",
    CHANNELS_FIRST,
    LAYER,
    ROUNDING,
    wrt=(0, 1),
    result=lambda given, x, w, *_: conv_type(given, x._replace(dtype=INT32), w),
    flops=conv_flops,
)
def conv_integer(
    g: Value,
    y: Value,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    node: Node,
    group: int = 1,
) -> Gradients:
    return conv(g, y, real_values(x, x_zero), real_values(w, w_zero, trailing=w.rank - 1), node=node, group=group)


def _requantized(product_type: Callable[..., Type | None]) -> Callable[..., Type | None]:
    """The result of a product whose operands are inputs 0 and 3, and whose zero point is input 7."""
    return lambda given, *inputs: product_type(given, inputs[0]._replace(dtype=inputs[7].dtype), inputs[3])


@composite(
    "QLinearMatMul",
    CHANNELS_LAST,
    LAYER,
    ROUNDING,
    wrt=(0, 1, 3, 4, 6),
    statistics=(1, 4, 6),
    result=_requantized(matmul_type),
)
def matmul_requantized(*inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    return op.QuantizeLinear(
        real_values(a, a_zero, a_scale, trailing=1) @ real_values(b, b_zero, b_scale), scale.cast(FLOAT), zero
    )


@composite(
    "QLinearConv",
    CHANNELS_FIRST,
    LAYER,
    ROUNDING,
    wrt=(0, 1, 3, 4, 6, 8),
    statistics=(1, 4, 6),
    result=_requantized(conv_type),
)
def conv_requantized(*inputs: Value, node: Node) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    shift = bias[0].cast(FLOAT) * x_scale * w_scale if any(bias) else None
    real = real_values(x, x_zero, x_scale), real_values(w, w_zero, w_scale, trailing=w.rank - 1)
    return op.QuantizeLinear(op.Conv(*real, shift, **node.attributes), scale, zero)
