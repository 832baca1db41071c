"""ONNX Runtime's MatMulNBits: a product with a weight that is packed, several codes to a byte."""

from typing import Any

from engine.build.tensors import full, matrix_transpose, narrow, pad, reshape
from engine.build.value import Value, op
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.definitions import PRODUCT
from engine.ir.types import FLOAT, UINT8, Type, tensor
from engine.ops.batching import over_last_axes
from engine.ops.contrib.packing import unpacked
from engine.ops.define import composite
from engine.ops.guards import nan_unless
from engine.ops.matmul import matmul_flops


def _n_bits_type(attributes: Attributes, a: Type, *packed: Type | None) -> Type:
    if not all(isinstance(attributes.get(name), int) and attributes[name] > 0 for name in ("K", "N", "block_size")):
        raise ValueError("it needs positive K, N and block_size attributes")
    if len(packed) < 2 or None in (a, *packed[:2]):
        raise ValueError("it needs an input, a packed weight and scales")
    dims: Any = a.shape and (*a.shape[:-1], attributes["N"])
    return tensor(a.dtype, dims)


@composite(
    "com.microsoft::MatMulNBits",
    PRODUCT,
    inputs=("A", "B", "scales", "zero_points", "g_idx", "bias"),
    wrt=(0, 2, 3, 5),
    statistics=(2, 3),
    parameters=(2, 3),
    result=_n_bits_type,
    flops=matmul_flops,
    batching=over_last_axes,
)
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    if bits not in (2, 4, 8) or weight_prepacked:
        raise CannotDifferentiate("only weights of 2, 4 or 8 bits in the portable layout can be unpacked")
    if 0 in (packed.type.shape or ()):
        raise CannotDifferentiate("its weight is empty")
    if groups and bits == 2:
        raise CannotDifferentiate("with g_idx, ONNX Runtime cannot unpack 2-bit weights; use 4 bits, or no g_idx")
    blocks, per_byte, middle = -(-K // block_size), 8 // bits, 2 ** (bits - 1)
    padded = blocks * block_size

    def by_column(parameter: Value) -> Value:
        if not groups:
            return reshape(parameter, (N, blocks, 1))
        places = reshape(pad(groups, {-1: (0, padded - K)}), (blocks, block_size))
        return op.Gather(reshape(parameter, (N, blocks)), places, axis=1)

    codes = unpacked(reshape(packed, (N, blocks, block_size // per_byte)), bits)
    if zeros and zeros.dtype == UINT8:
        zeros = unpacked(reshape(zeros, (N, -(-blocks // per_byte))), bits, blocks)
        if groups and bits == 4:  # ONNX Runtime then takes each of them to be 8.
            zeros = zeros.cast(a.dtype)
            zeros *= nan_unless(op.Equal(zeros, 8), zeros)
    if groups or a.dtype != FLOAT or (zeros and zeros.dtype != UINT8):
        weight = (codes.cast(a.dtype) - (by_column(zeros.cast(a.dtype)) if zeros else middle)) * by_column(scales)
    else:  # With a row for each block, this takes a quarter of the time of those three nodes, or of its own blocks.
        count = N * blocks
        offsets = reshape(zeros, (count,)) if zeros else full((count,), middle, UINT8)
        weight = op.DequantizeLinear(reshape(codes, (count, block_size)), reshape(scales, (count,)), offsets, axis=0)
    result = reshape(a, (*a.shape[:-1], K)) @ matrix_transpose(narrow(reshape(weight, (N, padded)), 1, 0, K))
    return result + reshape(bias, (N,)) if bias else result
