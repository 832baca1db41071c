"""Operators that sum or search along axes."""

from typing import Any

from engine.ir.attributes import Attributes
from engine.ir.shapes.registry import (
    broadcast_shapes,
    entries,
    given_axes,
    normal_axes,
    same_size,
    shape_rule,
    tensor,
)
from engine.ir.types import Type


@shape_rule("MatMul")
def matmul(_: Attributes, __: int, a: Type, b: Type) -> Type:
    if a.shape is None or b.shape is None:
        return Type(a.dtype, None)
    if not a.shape or not b.shape:
        raise ValueError("it cannot take a scalar")
    same_size(a.shape[-1], b.shape[-2:][0])
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]]) or ()
    return Type(a.dtype, batch + a.shape[-2:-1] + (b.shape[-1:] if len(b.shape) > 1 else ()))


@shape_rule("Gemm")
def gemm(attributes: Attributes, _: int, a: Type, b: Type, c: Type | None = None) -> Type | None:
    if a.shape is None or b.shape is None or len(a.shape) != 2 or len(b.shape) != 2:
        return None
    rows, inner = a.shape[::-1] if attributes.get("transA") else a.shape
    other_inner, columns = b.shape[::-1] if attributes.get("transB") else b.shape
    same_size(inner, other_inner)
    if c:
        broadcast_shapes([(rows, columns), c.shape])
    return Type(a.dtype, (rows, columns))


@shape_rule(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
def reduce(attributes: Attributes, _: int, x: Type, axes: Type | None = None) -> Type:
    listed, keep = given_axes(attributes, axes), attributes.get("keepdims", 1)
    if listed is not None and not listed and attributes.get("noop_with_empty_axes"):
        return x.plain
    if x.shape is None:
        return Type(x.dtype, () if listed is not None and not listed and not keep else None)
    if listed is None:
        count = axes and entries(axes)
        if keep:
            return tensor(x.dtype, [1 if dim == 1 else None for dim in x.shape])
        return tensor(x.dtype, [None] * (len(x.shape) - len(count)) if count else None)
    reduced = normal_axes(listed or range(len(x.shape)), len(x.shape))
    dims: list[Any] = [1 if i in reduced else dim for i, dim in enumerate(x.shape) if keep or i not in reduced]
    return tensor(x.dtype, dims)
