"""The operators that `quantize_static` writes. Each is a float operator on dequantized inputs, quantized again."""

from collections.abc import Callable
from functools import partial
from typing import Any

from engine.build.tensors import flatten, move_axis, reshape
from engine.build.value import Value, op, scalar
from engine.ir.attributes import Attributes, make_attributes
from engine.ir.definitions import CHANNELS_FIRST, EVERY, LAYER, PRODUCT, ROUNDING
from engine.ir.graph import Node
from engine.ir.types import BOOL, BYTES, FLOAT, FLOATS, INT32, UINT8, Type, tensor
from engine.ops.contrib.kernel import check_count, check_dtype, check_rank, kernel
from engine.ops.contrib.products import OF_CONV, WINDOWS, picked
from engine.ops.conv.rules import conv_type
from engine.ops.define import composite
from engine.ops.layout import concat_type
from engine.ops.matmul import gemm_flops, gemm_type
from engine.ops.pooling import global_pool_type, pool_type
from engine.ops.quantization import dequantized, quantize, quantized, real_values
from engine.ops.shapes import broadcast_type, like_input, like_input_with_axis

Result = Callable[..., Any]


def _quantized_type(_: Attributes, x: Type, scale: Type, zero: Type | None) -> Type:
    check_dtype(FLOATS, x=x, y_scale=scale)
    return Type(zero.dtype if zero else UINT8, x.shape)


@kernel(
    "com.microsoft::QuantizeLinear", ROUNDING, wrt=(0, 1), statistics=(1,), result=_quantized_type, gradient=quantize
)
def quantize_linear(x: Value, y_scale: Value, y_zero_point: Value | None = None, *, axis: int = 1) -> Value:
    """This pair brings 16-bit and 4-bit integers to opsets before 21."""
    return quantized(x, y_scale, y_zero_point, axis=axis)


def _dequantized_type(_: Attributes, x: Type, scale: Type, zero: Type | None) -> Type:
    check_dtype(FLOATS, x_scale=scale)
    check_dtype([x.dtype], x_zero_point=zero)
    return Type(scale.dtype, x.shape)


@kernel("com.microsoft::DequantizeLinear", wrt=(0, 1), statistics=(1,), result=_dequantized_type, quantized=True)
def dequantize_linear(x: Value, x_scale: Value, x_zero_point: Value | None = None, *, axis: int = 1) -> Value:
    return dequantized(x, x_scale, x_zero_point, axis=axis)


def _requantized(y: Value, scale: Value, zero: Value | None, dtype: int) -> Value:
    return op.QuantizeLinear(y, reshape(scale, ()), reshape(zero, ()) if zero else scalar(0, dtype))


def _check_quantized(name: str, x: Type, scale: Type, zero: Type | None) -> None:
    check_dtype(BYTES, **{name: x})
    check_dtype([FLOAT], **{f"{name}_scale": scale})
    check_dtype([x.dtype], **{f"{name}_zero_point": zero})
    check_count(scale, f"{name}_scale", 1)
    check_count(zero, f"{name}_zero_point", 1)


def _like(result: Result, *operands: int) -> Result:
    """The type of an operator whose operands stand at these positions, each before its scale and zero point."""

    def checked(given: Attributes, *inputs: Any) -> Type:
        for name, at in zip("X" if len(operands) == 1 else "AB", operands):
            _check_quantized(name, *inputs[at : at + 3])
        _check_quantized("Y", inputs[operands[0]], *inputs[-2:])
        static_type = result(given, *(inputs[at] for at in operands))
        return static_type if isinstance(static_type, Type) else static_type[0]

    return checked


def _of_images(result: Result) -> Result:
    """With `channels_last`, the channels are the last axis of the first input and of the result."""

    def moved(static_type: Type, source: int, destination: int) -> Type:
        if (shape := static_type.shape and list(static_type.shape)) and len(shape) > 2:
            shape.insert(destination % len(shape), shape.pop(source))
        return tensor(static_type.dtype, shape)

    def of_layout(given: Attributes, x: Type, *others: Type | None) -> Type:
        is_last = given.get("channels_last")
        static_type = result(given, moved(x, -1, 1) if is_last else x, *others) or Type(x.dtype, None)
        static_type = static_type if isinstance(static_type, Type) else static_type[0]
        return moved(static_type, 1, -1) if is_last else static_type

    return of_layout


def _on_images(compute: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    return move_axis(compute(move_axis(x, -1, 1)), 1, -1) if channels_last else compute(x)


def _unary(op_type: str, result: Result, compute: Callable[[Value, Node], Value], **attributes: type) -> None:
    name = f"com.microsoft::QLinear{op_type}"

    @kernel(name, ROUNDING, wrt=(0, 1, 3), statistics=(1, 3), result=_like(result, 0), in_node=attributes)
    def unary(
        X: Value,
        X_scale: Value,
        X_zero_point: Value | None,
        Y_scale: Value,
        Y_zero_point: Value | None = None,
        *,
        node: Node,
    ) -> Value:
        return _requantized(compute(real_values(X, X_zero_point, X_scale), node), Y_scale, Y_zero_point, X.dtype)


def _softmax_type(given: Attributes, x: Type) -> Type:
    if "opset" not in given:
        raise ValueError("it needs the attribute opset")
    return like_input_with_axis(given, x)


def _softmax(x: Value, node: Node) -> Value:
    """Before opset 13, Softmax runs over all axes from `axis` on."""
    axis = node.attributes.get("axis", -1) % x.rank
    if node.attributes["opset"] >= 13:
        return op.Softmax(x, axis=axis)
    return reshape(op.Softmax(flatten(x, axis)), x.shape)


_POOLING = WINDOWS | {"ceil_mode": int, "count_include_pad": int}


def _pooled(x: Value, node: Node) -> Value:
    pool = partial(getattr(op, node.op.partition("QLinear")[2]), **picked(node, _POOLING))
    return _on_images(pool, x, node.attributes.get("channels_last", 0))


_unary("Sigmoid", like_input, lambda x, node: op.Sigmoid(x))
_unary("LeakyRelu", like_input, lambda x, node: op.LeakyRelu(x, **node.attributes), alpha=float)
_unary("Softmax", _softmax_type, _softmax, axis=int, opset=int)
_unary("AveragePool", _of_images(pool_type), _pooled, **_POOLING, channels_last=int)
_unary("GlobalAveragePool", _of_images(global_pool_type), _pooled, channels_last=int)

_BINARY: dict[str, Any] = {"wrt": (0, 1, 3, 4, 6), "statistics": (1, 4, 6), "result": _like(broadcast_type, 0, 3)}


@kernel("com.microsoft::QLinearAdd", ROUNDING, **_BINARY)
@kernel("com.microsoft::QLinearMul", ROUNDING, **_BINARY)
def _binary(
    A: Value,
    A_scale: Value,
    A_zero_point: Value | None,
    B: Value,
    B_scale: Value,
    B_zero_point: Value | None,
    C_scale: Value,
    C_zero_point: Value | None = None,
    *,
    node: Node,
) -> Value:
    a, b = real_values(A, A_zero_point, A_scale), real_values(B, B_zero_point, B_scale)
    return _requantized(a + b if node.op.endswith("Add") else a * b, C_scale, C_zero_point, A.dtype)


def _where_type(given: Attributes, condition: Type, *others: Type) -> Type:
    check_dtype([BOOL], condition=condition)
    return broadcast_type(given, _like(broadcast_type, 0, 3)(given, *others), condition)


@kernel("com.microsoft::QLinearWhere", ROUNDING, wrt=(1, 2, 4, 5, 7), statistics=(2, 5, 7), result=_where_type)
def where(
    condition: Value,
    X: Value,
    x_scale: Value,
    x_zero_point: Value,
    Y: Value,
    y_scale: Value,
    y_zero_point: Value,
    z_scale: Value,
    z_zero_point: Value,
) -> Value:
    chosen = op.Where(condition, real_values(X, x_zero_point, x_scale), real_values(Y, y_zero_point, y_scale))
    return _requantized(chosen, z_scale, z_zero_point, X.dtype)


def _concat_type(given: Attributes, *inputs: Any) -> Any:
    if len(inputs) < 5 or len(inputs) % 3 != 2 or None in inputs or not isinstance(given.get("axis"), int):
        raise ValueError("it needs an axis, a scale and a zero point, and then each tensor with its own two")
    for at in range(2, len(inputs), 3):
        _check_quantized("X", *inputs[at : at + 3])
    return concat_type(given, *inputs[2::3])


@composite(
    "com.microsoft::QLinearConcat",
    ROUNDING,
    inputs=("Y_scale", "Y_zero_point", "inputs"),
    wrt=EVERY,
    statistics=range(0, EVERY.stop, 3),
    result=_concat_type,
)
def concatenate(scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    parts = map(real_values, inputs[::3], inputs[2::3], inputs[1::3])
    return _requantized(op.Concat(*parts, axis=axis), scale, zero, zero.dtype)


def _gemm_type(given: Attributes, a: Type, a_scale: Type, a_zero: Type, b: Type, *others: Any) -> Type:
    b_scale, _, c, scale, zero = others
    _check_quantized("A", a, a_scale, a_zero)
    check_dtype(BYTES, B=b, y_zero_point=zero)
    check_dtype([INT32], C=c)
    check_rank(a, "A", 2)
    check_rank(b, "B", 2)
    if (scale is None) != (zero is None):
        raise ValueError("it takes y_scale and y_zero_point only together")
    shape = (gemm_type(given, a, b, c) or tensor(FLOAT, (None, None))).shape
    if b.shape:
        check_count(b_scale, "b_scale", 1, b.shape[not given.get("transB")])
    return Type(zero.dtype if zero else FLOAT, shape)


@kernel(
    "com.microsoft::QGemm",
    LAYER,
    PRODUCT,
    ROUNDING,
    wrt=(0, 1, 3, 4, 6, 7),
    statistics=(1, 4, 7),
    result=_gemm_type,
    flops=gemm_flops,
)
def quantized_gemm(
    A: Value,
    a_scale: Value,
    a_zero_point: Value,
    B: Value,
    b_scale: Value,
    b_zero_point: Value,
    C: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """The bias counts in steps of the product, so `alpha` scales it too."""
    a, b = real_values(A, a_zero_point), real_values(B, b_zero_point, trailing=int(bool(transB)))
    y = op.Gemm(a, b, C and C.cast(FLOAT), transA=transA, transB=transB) * (a_scale * b_scale * alpha)
    return _requantized(y, y_scale, y_zero_point, A.dtype) if y_scale else y


def _conv_type(given: Attributes, x: Type, *others: Any) -> Type | None:
    x_scale, x_zero, w, _, _, _, zero, bias = others
    _check_quantized("x", x, x_scale, x_zero)
    check_dtype(BYTES, w=w, y_zero_point=zero)
    check_dtype([INT32], B=bias)
    return conv_type(given, x._replace(dtype=zero.dtype), w)


@kernel(
    "com.microsoft::QLinearConv",
    CHANNELS_FIRST,
    LAYER,
    ROUNDING,
    wrt=(0, 1, 3, 4, 6, 8),
    statistics=(1, 4, 6),
    result=_of_images(_conv_type),
    in_node=OF_CONV,
)
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    B: Value | None = None,
    *,
    node: Node,
    channels_last: int = 0,
) -> Value:
    inputs = x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, B
    return _on_images(lambda image: op.QLinearConv(image, *inputs, **picked(node, OF_CONV)), x, channels_last)


_MAX_POOLING = WINDOWS | {"ceil_mode": int, "dilations": tuple}


def _max_pool_type(given: Attributes, x: Type) -> Any:
    check_dtype(BYTES, x=x)
    return _of_images(pool_type)(make_attributes(**given, channels_last=1), x)


@kernel("com.microsoft::NhwcMaxPool", result=_max_pool_type, quantized=True, in_node=_MAX_POOLING)
def max_pool(x: Value, *, node: Node) -> Value:
    return _on_images(partial(op.MaxPool, **picked(node, _MAX_POOLING)), x, 1)
