"""Codes of a few bits, stored several to a byte."""

from engine.build.builder import current
from engine.build.tensors import concat, matrix_transpose, narrow, reshape
from engine.build.value import Value, op
from engine.ir.dims import Dim, product

FIRST_WITH_BITWISE = 18
FIRST_WITH_4_BITS = 21
"""The first opset whose operators take 4-bit tensors."""


def unpacked(packed: Value, bits: int, count: Dim | None = None, *, highest_first: bool = False) -> Value:
    """The codes along the last axis, one to a byte. With `count`, without those that only fill the last byte."""
    if bits < 8:
        # All bytes go in one row. ONNX Runtime pays for each row that it broadcasts, and each matrix it transposes.
        fields = _bit_fields(reshape(packed, (1, product(packed.shape))), bits)
        by_byte = matrix_transpose(concat(fields[::-1] if highest_first else fields, 0))
        packed = reshape(by_byte, (*packed.shape[:-1], packed.shape[-1] * len(fields)))
    return packed if count is None else narrow(packed, packed.rank - 1, 0, count)


def _bit_fields(packed: Value, bits: int) -> list[Value]:
    """The lowest first."""
    fields, has_bitwise = [], current().model.opset >= FIRST_WITH_BITWISE
    for _ in range(8 // bits - 1):
        fields.append(lowest := op.BitwiseAnd(packed, 2**bits - 1) if has_bitwise else packed % 2**bits)
        # No shift may drop a set bit: OpenVINO rounds there, or saturates.
        packed = op.BitShift(packed - lowest, bits, direction="RIGHT")
    return [*fields, packed]
