"""Arithmetic and selection, element by element."""

import operator
from functools import partial, reduce

import numpy as np
from onnx import helper

from engine.build.tensors import indicator, only_where
from engine.build.value import Value, op
from engine.ir.attributes import Attributes
from engine.ir.definitions import (
    ARITHMETIC,
    COMBINING,
    COMMUTATIVE,
    COPYING,
    DROPPING,
    ELEMENTWISE,
    EVERY,
    FLOORING,
    HIDING,
    KEEPS_RANGE,
    KEEPS_SIGN,
    MASKING,
    MIXING,
    MULTIPLICATIVE,
    POLE,
    ROOT,
    SHAPED_BY_NUMBERS,
    VIEW,
    Sign,
)
from engine.ir.dims import Dim, divide, is_natural, maximum, minimum
from engine.ir.graph import Node
from engine.ir.types import FLOATS, Type, dtype_name, gradient_type
from engine.ir.upgrade import Rewrite
from engine.ops.batching import as_batch, batch_size, elementwise_in_first
from engine.ops.define import Gradients, rule
from engine.ops.elements import INTEGER_BITS, Elements, for_each, if_in_range, on_integers
from engine.ops.guards import Guard
from engine.ops.shapes import broadcast_shapes, like_input


@rule("Identity", VIEW, COPYING, ELEMENTWISE, result=lambda _, x: x)
def identity(g: Value, y: Value, x: Value) -> Value:
    return g


def _cast_type(attributes: Attributes, x: Type) -> Type:
    dtype_name(attributes["to"])  # Raises for a number that is no type.
    return Type(attributes["to"], x.shape)


def _cast_elements(_: Attributes, result: Type, x: Type, like: Type | None = None) -> Elements:
    if x.value is None or x.dtype == result.dtype:
        return x.value
    if x.dtype in INTEGER_BITS and result.dtype in INTEGER_BITS:
        return tuple([if_in_range(item, result.dtype) for item in x.value])
    if x.constant is not None and result.dtype in INTEGER_BITS:
        return tuple([int(item) if abs(item) < 2**24 else None for item in x.constant])
    if x.constant is None or result.dtype not in FLOATS:
        return None
    with np.errstate(over="ignore"):
        return tuple(np.array(x.constant).astype(helper.tensor_dtype_to_np_dtype(result.dtype)).tolist())


@rule("Cast", COPYING, ELEMENTWISE, result=_cast_type, elements=_cast_elements)
@rule(
    "CastLike",
    COPYING,
    result=lambda _, x, like: Type(like.dtype, x.shape),
    elements=_cast_elements,
    batching=lambda x, like: as_batch(x, batch_size([x, like])).cast(like.dtype),
)
def cast(g: Value, y: Value, x: Value, like: Value | None = None) -> Value:
    return g.cast(gradient_type(x.type).dtype)


@rule("Neg", ARITHMETIC, terms=(-1,), elements=on_integers(operator.neg, 1))
def neg(g: Value, y: Value, x: Value) -> Value:
    return -g


def _sign_of_sum(signs: list[Sign]) -> Sign:
    return max(signs) if min(signs) else Sign.UNKNOWN


@rule("Add", COMMUTATIVE, wrt=EVERY, terms=(1,), sign=_sign_of_sum, elements=on_integers(operator.add))
@rule("Sum", ELEMENTWISE, wrt=EVERY, terms=(1,), sign=_sign_of_sum)
def sum_of(g: Value, y: Value, *terms: Value) -> Gradients:
    return [g] * len(terms)


@rule("Mean", MIXING, ELEMENTWISE, wrt=EVERY, sign=_sign_of_sum)
def mean(g: Value, y: Value, *terms: Value) -> Gradients:
    return [g / len(terms)] * len(terms)


@rule("Sub", ARITHMETIC, wrt=EVERY, terms=(1, -1), elements=on_integers(operator.sub))
def sub(g: Value, y: Value, a: Value, b: Value) -> Gradients:
    return g, lambda: -g


@rule("Mul", COMMUTATIVE, MULTIPLICATIVE, wrt=EVERY, sign=min, elements=on_integers(operator.mul))
def mul(g: Value, y: Value, a: Value, b: Value) -> Gradients:
    return lambda: g * b.cast(g.dtype), lambda: g * a.cast(g.dtype)


@rule(
    "Div",
    MULTIPLICATIVE,
    POLE,
    wrt=EVERY,
    sign=min,
    elements=on_integers(lambda a, b: None if b == 0 else divide(a, b)),
)
def div(g: Value, y: Value, a: Value, b: Value) -> Gradients:
    # Not -g * a / (b * b): the square can leave the range of the type where the gradient does not.
    return lambda: g / b, lambda: -(g / b * y)


def _mod_elements(attributes: Attributes, result: Type, *operands: Type) -> Elements:
    def modulo(a: Dim, b: Dim) -> Dim | None:
        if isinstance(a, int) and isinstance(b, int) and b and not attributes.get("fmod"):
            return a % b  # `torch.roll` gives a negative one.
        return a - divide(a, b) * b if b != 0 and is_natural(a) and is_natural(b) else None

    return on_integers(modulo)(attributes, result, *operands)


@rule("Mod", ELEMENTWISE, wrt=EVERY, elements=_mod_elements)
def mod(g: Value, y: Value, a: Value, b: Value) -> Gradients:
    return g, lambda: -g * op.Round((a - y) / b)


@rule("Pow", ELEMENTWISE, SHAPED_BY_NUMBERS, KEEPS_SIGN, ROOT, wrt=EVERY)
def power(g: Value, y: Value, base: Value, exponent: Value, *, guard: Guard) -> Gradients:
    def wrt_base() -> Value | None:
        if not guard.flat:
            return at(g, base)
        is_zero = op.Equal(base, 0)
        return at(op.Where(is_zero, 0.0, g), op.Where(is_zero, 1.0, base))

    def at(g: Value, base: Value) -> Value | None:
        if exponent.constant is not None and len(exponent.constant) == 1:
            (n,) = exponent.constant
            return None if n == 0 else g if n == 1 else g * (_raised(base, n - 1) * n)
        n = exponent.cast(base.dtype)
        # x^0 is constant even at 0, where x^-1 is not finite.
        return g * n * op.Pow(base, op.Where(op.Equal(n, 0), 1.0, n - 1))

    def wrt_exponent() -> Value:
        vanishes = op.Equal(base, 0) & (exponent >= 0)
        return (g * y * op.Log(op.Where(vanishes, 1.0, base))).cast(exponent.dtype)

    return wrt_base, wrt_exponent


def _raised(x: Value, n: float) -> Value:
    return x if n == 1 else x * x if n == 2 else op.Pow(x, float(n))


@rule("Max", FLOORING, ELEMENTWISE, DROPPING, wrt=EVERY, sign=max, elements=on_integers(maximum))
@rule("Min", ELEMENTWISE, DROPPING, wrt=EVERY, sign=min, elements=on_integers(minimum))
def extremum(g: Value, y: Value, *operands: Value, node: Node) -> Gradients:
    """Operands that tie share the gradient."""
    best = getattr(op, node.op)(*operands)
    chosen = [op.Equal(x, best) for x in operands]
    share = g / reduce(operator.add, [indicator(is_chosen, g) for is_chosen in chosen])
    return [partial(only_where, is_chosen, share) for is_chosen in chosen]


def _where_type(_: Attributes, condition: Type, x: Type, y: Type) -> Type:
    return Type(x.dtype, broadcast_shapes([condition.shape, x.shape, y.shape]))


def _where_elements(_: Attributes, result: Type, condition: Type, x: Type, y: Type) -> Elements:
    return condition.value and for_each(lambda c, a, b: None if c is None else a if c else b, result, condition, x, y)


@rule("Where", COMBINING, HIDING, wrt=(1, 2), sign=lambda s: min(s[1:]), result=_where_type, elements=_where_elements)
def where(g: Value, y: Value, condition: Value, a: Value, b: Value) -> Gradients:
    return None, lambda: only_where(condition, g), lambda: op.Where(condition, 0.0, g)


def _clipped_sign(signs: list[Sign | None]) -> int:
    x, low, high = (*signs, None, None)[:3]
    return min(max(x or 0, low or 0), Sign.POSITIVE if high is None else high)


def _upgrade_clip(node: Rewrite) -> None:
    node.to_inputs("min", "max", dtype=node.float_dtype)


@rule(
    "Clip",
    FLOORING,
    ELEMENTWISE,
    SHAPED_BY_NUMBERS,
    MASKING,
    DROPPING,
    KEEPS_RANGE,
    wrt=EVERY,
    sign=_clipped_sign,
    result=like_input,
    upgrades={11: _upgrade_clip},
    batching=elementwise_in_first,
)
def clip(
    g: Value, y: Value, x: Value, low: Value | None = None, high: Value | None = None, *, guard: Guard
) -> Gradients:
    """At a bound the gradient is the bound's. If the bounds cross, `high` wins."""
    inside = ([x > low] if low else []) + ([x < high] if high else [])

    def of_low() -> Value:
        assert low
        return only_where((x <= low) & (low < high) if high else x <= low, g)

    def of_high() -> Value:
        assert high
        return only_where((x >= high) | (low >= high) if low else x >= high, g)

    return lambda: guard.masked(g, reduce(operator.and_, inside)) if inside else g, of_low, of_high
