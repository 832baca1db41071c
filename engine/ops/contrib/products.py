"""Products that ONNX Runtime's optimizer has fused with a transposition, a scale or an activation."""

from collections.abc import Callable, Container
from typing import Any

from engine.build.tensors import matrix_transpose, only_where, reduce_mean, reduce_sum, transpose
from engine.build.value import Value, op
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.definitions import CHANNELS_FIRST, EVERY, LAYER, PRODUCT, PROJECTING
from engine.ir.graph import Node
from engine.ir.types import FLOATS, Type, tensor
from engine.ops.contrib.kernel import check_choice, check_dtype, check_rank, kernel
from engine.ops.conv.rules import conv, conv_flops, conv_type
from engine.ops.define import Decomposed, Gradients, refused
from engine.ops.matmul import gemm, gemm_flops, gemm_type, matmul_type
from engine.ops.shapes import same_size

WINDOWS: dict[str, type] = {"auto_pad": str, "kernel_shape": tuple, "pads": tuple, "strides": tuple}
OF_CONV = WINDOWS | {"dilations": tuple, "group": int}
"""The attributes of any operator with sliding windows, and those of Conv."""

ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Relu": (op.Relu, ()),
    "Tanh": (op.Tanh, ()),
    "Sigmoid": (op.Sigmoid, ()),
    "Softplus": (op.Softplus, ()),
    "Softsign": (op.Softsign, ()),
    "HardSwish": (op.HardSwish, ()),
    "Elu": (op.Elu, ("alpha",)),
    "LeakyRelu": (op.LeakyRelu, ("alpha",)),
    "ThresholdedRelu": (op.ThresholdedRelu, ("alpha",)),
    "Selu": (op.Selu, ("alpha", "gamma")),
    "HardSigmoid": (op.HardSigmoid, ("alpha", "beta")),
    "Clip": (lambda x, alpha, beta: op.Clip(x, alpha, beta), ("alpha", "beta")),
    "ScaledTanh": (lambda x, alpha, beta: op.Tanh(x * beta) * alpha, ("alpha", "beta")),
    "ParametricSoftplus": (lambda x, alpha, beta: op.Softplus(x * beta) * alpha, ("alpha", "beta")),
}
"""Each with the names of its settings."""


def _settings(given: Attributes) -> dict[str, float]:
    """FusedConv lists the settings of its activation, and FusedGemm has an attribute for each."""
    check_choice(given, "activation", *ACTIVATIONS)
    names = ACTIVATIONS[given.get("activation", "")][1]
    values = given.get("activation_params") or [given.get(f"activation_{name}") for name in names]
    if names and (len(values) != len(names) or not all(isinstance(value, float) for value in values)):
        raise ValueError(f"its activation needs a float for {' and '.join(names)}")
    return dict(zip(names, values))


def _activated(x: Value, given: Attributes) -> Value:
    return ACTIVATIONS[given.get("activation", "")][0](x, **_settings(given))


def _before_activation(g: Value, y: Value, given: Attributes) -> Value | None:
    """The gradient of the product, where the result tells the slope. That saves computing the product again."""
    match given.get("activation", ""), *_settings(given).values():
        case ("",):
            return g
        case ("Relu",):
            return only_where(y > 0, g)
        case ("Tanh",):
            return g * (1 - y * y)
        case ("Sigmoid",):
            return g * y * (1 - y)
        case ("LeakyRelu", float(slope)) if slope >= 0:
            return op.Where(y > 0, g, g * slope)
        case ("Clip", float(low), float(high)):
            return only_where((y > low) & (y < high), g)
        case ("HardSigmoid", float(slope), _):
            return only_where((y > 0) & (y < 1), g * slope)
    return None


def _conv_type(given: Attributes, x: Type, w: Type, bias: Type | None, addend: Type | None) -> Type:
    _settings(given)
    check_dtype([x.dtype] if x.dtype else FLOATS, W=w, B=bias, Z=addend)
    check_rank(w, "W", 3, 4, 5)
    check_rank(bias, "B", 1)
    return conv_type(given, x, w) or Type(x.dtype, None)


def _conv_gradient(g: Value, y: Value, x: Value, w: Value, *others: Value | None, node: Node) -> Gradients | Decomposed:
    if (before := _before_activation(g, y, node.attributes)) is None:
        return Decomposed()
    return *conv(before, y, x, w, node=node, group=node.attributes.get("group", 1)), before


@kernel(
    "com.microsoft::FusedConv",
    CHANNELS_FIRST,
    LAYER,
    wrt=EVERY,
    result=_conv_type,
    flops=conv_flops,
    gradient=_conv_gradient,
    in_node=OF_CONV | {"activation": str, "activation_params": tuple},
)
def fused_conv(X: Value, W: Value, B: Value | None = None, Z: Value | None = None, *, node: Node) -> Value:
    return _activated(op.Conv(X, W, B, **picked(node, OF_CONV)) + (Z or 0), node.attributes)


def picked(node: Node, names: Container[str]) -> dict[str, Any]:
    """Those of its attributes that a standard operator takes over."""
    return {name: value for name, value in node.attributes.items() if name in names}


_OF_GEMM: dict[str, type] = {"alpha": float, "beta": float, "transA": int, "transB": int}


def _gemm_type(given: Attributes, a: Type, b: Type, c: Type | None) -> Type:
    _settings(given)
    check_dtype([a.dtype] if a.dtype else FLOATS, B=b, C=c)
    check_rank(a, "A", 2)
    check_rank(b, "B", 2)
    return gemm_type(given, a, b, c) or tensor(a.dtype, [None, None])


def _gemm_gradient(g: Value, y: Value, *inputs: Any, node: Node) -> Gradients | Decomposed:
    before = _before_activation(g, y, node.attributes)
    return gemm(before, y, *inputs, **picked(node, _OF_GEMM)) if before else Decomposed()


@kernel(
    "com.microsoft::FusedGemm",
    PROJECTING,
    LAYER,
    wrt=EVERY,
    result=_gemm_type,
    flops=gemm_flops,
    gradient=_gemm_gradient,
    in_node=_OF_GEMM | {"activation": str} | {f"activation_{name}": float for name in ("alpha", "beta", "gamma")},
)
def fused_gemm(A: Value, B: Value, C: Value | None = None, *, node: Node) -> Value:
    return _activated(op.Gemm(A, B, C, **picked(node, _OF_GEMM)), node.attributes)


def _order(rank: int, flipped: int, rows_first: int) -> list[int]:
    """The operand's axes as MatMul takes them. With `transBatch`, the rows come before the batch axes."""
    if rows_first and rank < 3:
        raise ValueError("transBatchA and transBatchB need operands of rank 3 or more")
    axes = [*range(1, rank - 1), 0, rank - 1] if rows_first else [*range(rank)]
    return [*axes[:-2], *axes[:-3:-1]] if flipped else axes


def _matmul_type(given: Attributes, *operands: Type) -> Type:
    def ordered(static_type: Type, name: str) -> Type:
        if (shape := static_type.shape) is None:
            return static_type
        order = _order(len(shape), given.get(f"trans{name}", 0), given.get(f"transBatch{name}", 0))
        return Type(static_type.dtype, tuple(shape[axis] for axis in order))

    check_dtype([operands[0].dtype] if operands[0].dtype else FLOATS, B=operands[1])
    return matmul_type(given, *map(ordered, operands, "AB"))


@kernel("com.microsoft::TransposeMatMul", LAYER, PRODUCT, wrt=EVERY, result=_matmul_type)  # Its name until 2020.
@kernel("com.microsoft::FusedMatMul", LAYER, PRODUCT, wrt=EVERY, result=_matmul_type)
def fused_matmul(
    A: Value,
    B: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    if transA and A.rank > 1 and B.rank == 1:
        raise CannotDifferentiate("ONNX Runtime misreads a transposed A if B is a vector; make B a column")
    left, right = transpose(A, _order(A.rank, transA, transBatchA)), transpose(B, _order(B.rank, transB, transBatchB))
    return left @ right * alpha


def squared_distances(a: Value, b: Value) -> Value:
    """Between the rows of two matrices, by one product. Centering both keeps its terms from cancelling."""
    center = reduce_mean(b, [0])
    a, b = a - center, b - center
    return op.Relu(reduce_sum(a * a, [1], keepdims=True) + reduce_sum(b * b, [1]) - a @ matrix_transpose(b) * 2)


def _distances_type(given: Attributes, a: Type, b: Type) -> Type:
    check_choice(given, "metric", "sqeuclidean", "euclidean")
    check_dtype([a.dtype] if a.dtype else FLOATS, B=b)
    check_rank(a, "A", 2)
    check_rank(b, "B", 2)
    if a.shape and b.shape:
        same_size(a.shape[1], b.shape[1])
    return tensor(a.dtype, [static_type.shape[0] if static_type.shape else None for static_type in (a, b)])


@kernel("com.microsoft::CDist", wrt=EVERY, result=_distances_type)
def distances(A: Value, B: Value, *, metric: str = "sqeuclidean") -> Value:
    squares = squared_distances(A, B)
    return op.Sqrt(squares) if metric == "euclidean" else squares


_BLOCKED = "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample"
refused(
    " ".join(f"com.microsoft.nchwc::{name}" for name in _BLOCKED.split()),
    "its layout is for one processor only; save the model at ONNX Runtime's extended level (ORT_ENABLE_EXTENDED)",
)
