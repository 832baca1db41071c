"""Embeddings and products whose weight is quantized in blocks. Their activations stay floats."""

from onnx import TensorProto

from engine.build.builder import current
from engine.build.tensors import arange, matrix_transpose, narrow, only_where, pad, reshape
from engine.build.value import Value, constant, op
from engine.errors import CannotDifferentiate
from engine.formats.tensors import ELEMENT_BITS
from engine.ir.attributes import Attributes
from engine.ir.definitions import LAYER, LOOKUP, PRODUCT
from engine.ir.types import FLOAT, FLOATS, INT64, UINT8, Type, normal_axis
from engine.ops.contrib.kernel import check_choice, check_count, check_dtype, check_integers, check_rank, kernel
from engine.ops.contrib.packing import FIRST_WITH_4_BITS, unpacked
from engine.ops.indexing.adjoints import with_size
from engine.ops.matmul import matmul_flops, matmul_type
from engine.ops.shapes import same_size

CODES = [UINT8, *(dtype for dtype, bits in ELEMENT_BITS.items() if bits == 4)] + [
    dtype for name, dtype in TensorProto.DataType.items() if name.startswith(("FLOAT8E4", "FLOAT8E5"))
]

_FP4_SIZES = [0, 0.0625, 8, 12, 4, 6, 2, 3]
FP4 = [sign * size / 12 for sign in (1, -1) for size in _FP4_SIZES]
NF4 = [
    *(-1, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0),
    *(0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1),
]
"""The value of each code in the two formats of bitsandbytes."""


def _gathered_type(given: Attributes, data: Type, indices: Type, scales: Type, zeros: Type | None) -> Type:
    check_dtype(CODES, data=data)
    check_dtype(FLOATS, scales=scales)
    check_dtype([data.dtype], zero_points=zeros)
    check_integers(indices=indices)
    check_choice(given, "bits", 2, 4, 8)
    if (block := given.get("block_size", 128)) < 0 or (not block and data.dtype == UINT8):
        raise ValueError("its block_size must be positive")
    if data.shape is None or indices.shape is None:
        return Type(scales.dtype, None)
    shape, rank = list(data.shape), len(data.shape)
    axis, blocked = normal_axis(given.get("gather_axis", 0), rank), normal_axis(given.get("quantize_axis", 1), rank)
    check_rank(scales, "scales", rank)
    check_rank(zeros, "zero_points", rank)
    if data.dtype == UINT8:
        if axis or blocked != rank - 1 or rank < 2:
            raise ValueError("uint8 data must be gathered along its first axis, and quantized along its last")
        shape[-1] *= 8 // given.get("bits", 4)
    if scales.shape and isinstance(size := shape[blocked], int):
        same_size(scales.shape[blocked], -(-size // (block or size or 1)))
    return Type(scales.dtype, with_size(shape, axis, *indices.shape))


@kernel(
    "com.microsoft::GatherBlockQuantized",
    LOOKUP,
    wrt=(2,),
    statistics=(2,),
    bounds=lambda given, data, *_: {1: range(data.shape[given.get("gather_axis", 0)])},
    result=_gathered_type,
    flops=2,
)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    is_packed, axis, blocked = data.dtype == UINT8, gather_axis % data.rank, quantize_axis % data.rank
    if ELEMENT_BITS[data.dtype] == 4 and current().model.opset < FIRST_WITH_4_BITS:
        raise CannotDifferentiate(f"no standard operator reads its 4-bit data before opset {FIRST_WITH_4_BITS}")
    listed, size = op.Reshape(indices, [-1]).cast(INT64), data.shape[axis]
    exists = (listed >= -size) & (listed < size)  # Any other index gives zeros.
    listed = only_where(exists, listed) % size

    def codes(stored: Value, rows: Value) -> Value:
        if is_packed:
            return unpacked(op.Gather(stored, rows), bits).cast(FLOAT)
        return op.Gather(stored.cast(FLOAT), rows, axis=axis)  # Gather takes none of the narrow types.

    def broadcast(parameter: Value) -> Value:
        if axis == blocked or not block_size:
            return parameter
        return op.Gather(parameter, arange(steps.shape[blocked]) / block_size, axis=blocked)

    steps = codes(data, listed)
    rows = listed / block_size if axis == blocked and block_size else listed
    zero = broadcast(codes(zero_points, rows)) if zero_points else 2 ** (bits - 1) if is_packed else 0
    # A scale may be shared along the gathered axis.
    real = (steps - zero) * broadcast(op.Gather(scales, rows % scales.shape[axis], axis=axis).cast(FLOAT))
    real = only_where(op.Reshape(exists, [-1, *[1] * (data.rank - 1 - axis)]), real)
    return reshape(real, with_size(steps.shape, axis, *indices.shape)).cast(scales.dtype)


def _bnb4_type(given: Attributes, a: Type, packed: Type, absmax: Type) -> Type:
    check_dtype([UINT8], B=packed)
    check_dtype([a.dtype] if a.dtype else FLOATS, absmax=absmax)
    check_choice(given, "quant_type", 0, 1)
    inner, columns, block = given["K"], given["N"], given["block_size"]
    if min(inner, columns, block) < 1 or block % 2:
        raise ValueError("it needs positive K and N, and a positive even block_size")
    check_count(packed, "B", -(-inner * columns // 2))
    check_count(absmax, "absmax", -(-inner * columns // block))
    return matmul_type(given, a, Type(a.dtype, (inner, columns) if given.get("transB", 1) else (columns, inner)))


@kernel(
    "com.microsoft::MatMulBnb4",
    PRODUCT,
    LAYER,
    wrt=(0, 2),
    statistics=(2,),
    result=_bnb4_type,
    flops=matmul_flops,
    ignored=("training_mode",),
)
def matmul_bnb4(
    A: Value, B: Value, absmax: Value, *, K: int, N: int, block_size: int, quant_type: int, transB: int = 1
) -> Value:
    """Its blocks run on from one row of the weight into the next."""
    if not transB:
        raise CannotDifferentiate("ONNX Runtime's CPU kernel does not implement transB=0")
    blocks, stored = -(-N * K // block_size), -(-N * K // 2)
    packed = reshape(pad(reshape(B, (stored,)), {0: (0, blocks * block_size // 2 - stored)}), (blocks, block_size // 2))
    codes = unpacked(packed, 4, highest_first=True).cast(TensorProto.INT32)
    values = op.Gather(constant(NF4 if quant_type else FP4, A.dtype), codes) * reshape(absmax, (blocks, 1))
    weight = reshape(narrow(reshape(values, (blocks * block_size,)), 0, 0, N * K), (N, K))
    return A @ matrix_transpose(weight)
