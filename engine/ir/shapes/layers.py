"""Attention, recurrent layers and quantized products."""

from typing import Any

from engine.ir.attributes import Attributes
from engine.ir.shapes.contraction import matmul
from engine.ir.shapes.registry import same_size, shape_rule, tensor
from engine.ir.shapes.windows import conv
from engine.ir.types import INT32, Shape, Type


@shape_rule("RotaryEmbedding LpNormalization RMSNormalization")
def like_first_input(attributes: Attributes, _: int, x: Type, *others: Type | None) -> Type | None:
    return x.plain if all(other is None or other.dtype == x.dtype for other in others[:1]) else None


def _by_head(shape: Shape, heads: int) -> Shape:
    if len(shape) == 4:
        return shape
    if len(shape) != 3 or heads < 1:
        raise ValueError("its inputs need four axes, or three and the numbers of heads")
    return shape[0], heads, shape[1], shape[2] // heads


@shape_rule("Attention")
def attention(attributes: Attributes, _: int, q: Type, k: Type, v: Type, *others: Type | None) -> list[Type] | None:
    past = others[1] if len(others) > 1 else None
    if q.shape is None or k.shape is None or v.shape is None or (past and len(past.shape or ()) != 4):
        return None
    batch, heads, queries, features = _by_head(q.shape, attributes.get("q_num_heads", 0))
    groups, keys = _by_head(k.shape, attributes.get("kv_num_heads", 0))[1:3]
    width = _by_head(v.shape, attributes.get("kv_num_heads", 0))[3]
    if groups == 0 or (isinstance(heads, int) and isinstance(groups, int) and heads % groups):
        raise ValueError(f"{heads} query heads cannot share {groups} key heads")
    total = keys + (past.shape[2] if past and past.shape else 0)
    return [
        Type(q.dtype, (batch, heads, queries, width) if len(q.shape) == 4 else (batch, queries, heads * width)),
        Type(k.dtype, (batch, groups, total, features)),
        Type(v.dtype, (batch, groups, total, width)),
        Type(q.dtype, (batch, heads, queries, total)),
    ]


@shape_rule("com.microsoft::MatMulNBits")
def matmul_n_bits(attributes: Attributes, _: int, a: Type, *packed: Type | None) -> Type:
    if not all(isinstance(attributes.get(name), int) and attributes[name] > 0 for name in ("K", "N", "block_size")):
        raise ValueError("it needs positive K, N and block_size attributes")
    if len(packed) < 2 or None in (a, *packed[:2]):
        raise ValueError("it needs an input, a packed weight and scales")
    dims: Any = a.shape and (*a.shape[:-1], attributes["N"])
    return tensor(a.dtype, dims)


@shape_rule("MatMulInteger")
def matmul_integer(attributes: Attributes, outputs: int, a: Type, b: Type, *zeros: Type | None) -> Type:
    return matmul(attributes, outputs, a, b)._replace(dtype=INT32)


@shape_rule("QLinearMatMul")
def matmul_requantized(attributes: Attributes, outputs: int, *inputs: Type) -> Type:
    return matmul(attributes, outputs, inputs[0], inputs[3])._replace(dtype=inputs[7].dtype)


@shape_rule("ConvInteger")
def conv_integer(attributes: Attributes, outputs: int, x: Type, w: Type, *zeros: Type | None) -> Type | None:
    return conv(attributes, outputs, x._replace(dtype=INT32), w)


@shape_rule("QLinearConv")
def conv_requantized(attributes: Attributes, outputs: int, *inputs: Type) -> Type | None:
    return conv(attributes, outputs, inputs[0]._replace(dtype=inputs[7].dtype), inputs[3])


@shape_rule("RNN GRU LSTM")
def recurrent_layer(
    attributes: Attributes, _: int, x: Type, w: Type, r: Type, *others: Type | None
) -> list[Type] | None:
    if x.shape is None or r.shape is None:
        return None
    if len(x.shape) != 3 or len(r.shape) != 3:
        raise ValueError("its input and its weights need three axes")
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    size = same_size(r.shape[2], attributes.get("hidden_size", r.shape[2]))
    first, second = x.shape[:2]
    batch_first = attributes.get("layout")
    every = (first, second, ways, size) if batch_first else (first, ways, second, size)
    last = (first, ways, size) if batch_first else (ways, second, size)
    return [Type(x.dtype, every), Type(x.dtype, last), Type(x.dtype, last)]
