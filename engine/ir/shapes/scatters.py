"""Operators that read or write at lists of coordinates."""

from engine.ir.attributes import Attributes
from engine.ir.shapes.registry import shape_rule
from engine.ir.types import Type


@shape_rule("GatherND")
def gather_nd(attributes: Attributes, _: int, x: Type, indices: Type) -> Type:
    if x.shape is None or not indices.shape or not isinstance(depth := indices.shape[-1], int):
        return Type(x.dtype, None)
    if (indexed := attributes.get("batch_dims", 0) + depth) > len(x.shape):
        raise ValueError(f"its indices address {indexed} axes of a {x}")
    return Type(x.dtype, indices.shape[:-1] + x.shape[indexed:])
