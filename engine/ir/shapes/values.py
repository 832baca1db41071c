"""The elements of small tensors: this is how sizes are followed through Shape, Gather, Concat and Reshape."""

import operator
from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, Sym, divide, is_natural, maximum, minimum, product
from engine.ir.shapes.indexing import cuts
from engine.ir.shapes.registry import value_rule
from engine.ir.types import BOOL, FLOATS, INT32, INT64, Type, is_small

Elements = tuple[Any, ...] | None
INTEGER_BITS = {INT32: 31, INT64: 63}


def _array(x: Type) -> Any:
    shape: Any = x.shape
    return np.array(x.value, object).reshape(shape) if x.value is not None else np.full(shape, None)


def _flat(array: Any) -> Elements:
    return tuple(np.asarray(array, object).ravel().tolist())


def _stretched(x: Type, result: Type) -> Any:
    shape: Any = result.shape
    if x.shape == shape or (x.value and len(x.value) == 1):
        return cycle(x.value or [None])
    return np.broadcast_to(_array(x), shape).ravel().tolist()


def _each(function: Callable[..., Any], result: Type, *operands: Type) -> Elements:
    if not all(is_small(x.shape) for x in operands):
        return None
    size: Any = product(result.shape or ())
    return tuple([function(*items) for _, *items in zip(range(size), *[_stretched(x, result) for x in operands])])


@value_rule("Reshape Flatten Squeeze Unsqueeze")
def unchanged(_: Attributes, result: Type, x: Type, *others: Type | None) -> Elements:
    return x.value


@value_rule("Expand")
def expand(_: Attributes, result: Type, x: Type, target: Type) -> Elements:
    return x.value and _each(lambda item: item, result, x)


@value_rule("Transpose")
def transpose(attributes: Attributes, result: Type, x: Type) -> Elements:
    return x.value and _flat(_array(x).transpose(attributes.get("perm")))


@value_rule("Concat")
def concat(attributes: Attributes, result: Type, *parts: Type) -> Elements:
    if all(part.value is None for part in parts) or not all(is_small(part.shape) for part in parts):
        return None
    if attributes["axis"] == 0 and all(part.value is not None for part in parts):
        return tuple([item for part in parts for item in part.value or ()])
    return _flat(np.concatenate([_array(part) for part in parts], attributes["axis"]))


@value_rule("Gather")
def gather(attributes: Attributes, result: Type, x: Type, indices: Type) -> Elements:
    if not x.value or (chosen := indices.constant) is None:
        return None
    if len(x.shape or ()) == 1:
        return tuple([x.value[index] for index in chosen])
    return _flat(np.take(_array(x), np.array(chosen, int), attributes.get("axis", 0)))


@value_rule("Slice")
def slice_of(_: Attributes, result: Type, x: Type, starts: Type, ends: Type, *rest: Type | None) -> Elements:
    if not x.value or x.shape is None:
        return None
    array = _array(x)
    for axis, cut in (cuts(x.shape, starts, ends, *rest) or {}).items():
        if cut is None or isinstance(cut.start, Sym) or isinstance(cut.length, Sym):
            return None
        array = np.take(array, cut.start + cut.step * np.arange(cut.length), axis)
    return _flat(array)


@value_rule("ConstantOfShape")
def constant_of_shape(attributes: Attributes, result: Type, sizes: Type) -> Elements:
    if result.dtype not in FLOATS and result.dtype not in (INT32, INT64, BOOL):
        return None
    fill = numpy_helper.to_array(attributes["value"]).item() if "value" in attributes else 0.0
    return _each(lambda: fill, result)


@value_rule("Cast CastLike")
def cast(_: Attributes, result: Type, x: Type, like: Type | None = None) -> Elements:
    if x.value is None or x.dtype == result.dtype:
        return x.value
    if x.dtype in INTEGER_BITS and result.dtype in INTEGER_BITS:
        return tuple([_in_range(item, result.dtype) for item in x.value])
    if x.constant is not None and result.dtype in INTEGER_BITS:
        return tuple([int(item) if abs(item) < 2**24 else None for item in x.constant])
    if x.constant is None or result.dtype not in FLOATS:
        return None
    with np.errstate(over="ignore"):
        return tuple(np.array(x.constant).astype(helper.tensor_dtype_to_np_dtype(result.dtype)).tolist())


def _in_range(item: Dim | None, dtype: int) -> Dim | None:
    return None if isinstance(item, int) and abs(item) >> INTEGER_BITS[dtype] else item


def _modulo(a: Dim, b: Dim) -> Dim | None:
    return a - divide(a, b) * b if b != 0 and is_natural(a) and is_natural(b) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if is_natural(a - b - 1) or is_natural(b - a - 1) else None


def _less(a: Dim, b: Dim) -> bool | None:
    return True if is_natural(b - a - 1) else False if is_natural(a - b) else None


def _integer_rule(op: str, arity: int, function: Callable[..., Any]) -> None:
    @value_rule(op)
    def fold(_: Attributes, result: Type, *operands: Type) -> Elements:
        if len(operands) != arity or any(x.value is None or x.dtype not in INTEGER_BITS for x in operands):
            return None
        dtype = operands[0].dtype
        return _each(lambda *items: None if None in items else _in_range(function(*items), dtype), result, *operands)


_integer_rule("Add", 2, operator.add)
_integer_rule("Sub", 2, operator.sub)
_integer_rule("Mul", 2, operator.mul)
_integer_rule("Div", 2, lambda a, b: None if b == 0 else divide(a, b))
_integer_rule("Mod", 2, _modulo)
_integer_rule("Max", 2, maximum)
_integer_rule("Min", 2, minimum)
_integer_rule("Neg", 1, operator.neg)
_integer_rule("Abs", 1, lambda a: a if is_natural(a) else maximum(a, -a))
_integer_rule("Equal", 2, _equal)
_integer_rule("Less", 2, _less)
_integer_rule("Greater", 2, lambda a, b: _less(b, a))


@value_rule("Where")
def where(_: Attributes, result: Type, condition: Type, x: Type, y: Type) -> Elements:
    return condition.value and _each(lambda c, a, b: None if c is None else a if c else b, result, condition, x, y)


@value_rule("ReduceProd")
def reduce_prod(_: Attributes, result: Type, x: Type, axes: Type | None = None) -> Elements:
    if x.dtype != INT64 or x.value is None or None in x.value or product(result.shape or ()) != 1:
        return None
    return (_in_range(product(x.value), INT64),)
