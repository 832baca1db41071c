"""Reductions, over axes that may be known only at run time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from engine.build.builder import current
from engine.build.tensors import (
    Axes,
    element_count,
    expand_like,
    indicator,
    only_where,
    reduce,
    reduce_sum,
    reshape,
    shape_of,
    widened,
)
from engine.build.value import Value, op
from engine.ir.attributes import Attributes
from engine.ir.definitions import (
    DROPPING,
    KEEPS_RANGE,
    KEEPS_SIGN,
    LINEAR,
    NEVER_NEGATIVE,
    NORM,
    POLE,
    REDUCING,
    ROW_WISE,
    SIZED_BY_DATA,
    TOTALLING,
    Trait,
)
from engine.ir.dims import product
from engine.ir.graph import Node
from engine.ir.types import INT64, Shape, Type, normal_axes, normal_axis, tensor
from engine.ir.upgrade import axes_to_input
from engine.ops.batching import Batched, along_axes
from engine.ops.define import no_gradient, rule
from engine.ops.elements import Elements, if_in_range
from engine.ops.guards import Guard
from engine.ops.shapes import entries, given_axes


def _index_type(attributes: Attributes, x: Type) -> Type:
    if x.shape is None:
        return Type(INT64, None)
    axis = normal_axis(attributes.get("axis", 0), len(x.shape))
    return Type(INT64, (*x.shape[:axis], *[1] * (attributes.get("keepdims", 1) == 1), *x.shape[axis + 1 :]))


no_gradient("ArgMax ArgMin", "its result is an index", result=_index_type, batching=along_axes(default=0))
no_gradient("NonZero", "its result is an index", SIZED_BY_DATA)


@dataclass
class Reduction:
    """A reduction of `x`, seen with the reduced axes kept, so that everything broadcasts against `x`."""

    op: str
    x: Value
    axes: Axes
    keepdims: bool

    def kept(self, result: Value) -> Value:
        if self.keepdims or self.axes is None:
            return result
        if isinstance(self.axes, Value) or self.x.type.shape is None:
            return op.Unsqueeze(result, self.axes)
        reduced = {axis % self.x.rank for axis in self.axes}
        return reshape(result, [1 if axis in reduced else dim for axis, dim in enumerate(self.x.shape)])

    def sum(self, of: Value) -> Value:
        return reduce_sum(of, self.axes, keepdims=True)

    def mean_share(self, g: Value) -> Value:
        """`g` divided by the number of elements that each result takes in."""
        wide = widened(g)
        if self.axes is None:
            count = element_count(self.x, wide.dtype)
        elif isinstance(self.axes, Value) or self.x.type.shape is None:
            count = reduce("ReduceProd", op.Gather(shape_of(self.x), self.axes)).cast(wide.dtype)
        else:
            count = product(self.x.shape[axis] for axis in self.axes)
        return (wide / count).cast(g.dtype)


Formula = Callable[[Value, Value, Value, Reduction], Value]


def _reduced_type(attributes: Attributes, x: Type, axes: Type | None = None) -> Type:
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


def _every_axis(node: Node, x: Shape, axes: Shape | None = None) -> Sequence[int]:
    return () if node.attributes.get("noop_with_empty_axes") else range(len(x))


def _batched(*inputs: Value | None, node: Node) -> Batched:
    position = 1 if node.op == "ReduceSum" or current().model.opset >= 18 else None
    return along_axes(attribute="axes", position=position, default=_every_axis)(*inputs, node=node)


def reduction(ops: str, *traits: Trait, axes_input_since: int = 18, **fields: Any) -> Callable[[Formula], Formula]:
    """Register `formula(g, y, x, over)`, in which `g` and `y` broadcast against `x`."""

    def register(formula: Formula) -> Formula:
        upgrades = {axes_input_since: axes_to_input}

        @rule(ops, REDUCING, *traits, result=_reduced_type, batching=_batched, upgrades=upgrades, **fields)
        def gradient(
            g: Value,
            y: Value,
            x: Value,
            given: Value | None = None,
            *,
            node: Node,
            guard: Guard,
            axes: Sequence[int] = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Value:
            over = Reduction(node.op, x, _axes(x, given, axes, bool(noop_with_empty_axes)), bool(keepdims))
            return guard.apply(over.kept(g), lambda g: formula(g, over.kept(y), x, over))

        return formula

    return register


def _axes(x: Value, given: Value | None, attribute: Sequence[int], empty_means_none: bool) -> Axes:
    listed = attribute if given is None else () if given.type.shape == (0,) else given.constant
    if listed is not None:
        return listed if listed or empty_means_none else None
    assert given is not None
    if empty_means_none or isinstance(given.shape[0], int):
        return given
    # Only the run can tell whether the list is empty and so stands for every axis.
    every = op.Size(shape_of(x)) * op.Equal(op.Size(given), 0).cast(INT64)
    return op.Concat(given, op.Range(0, every, 1), axis=0)


@reduction("ReduceSum", TOTALLING, KEEPS_SIGN, axes_input_since=13)
def total(g: Value, y: Value, x: Value, over: Reduction) -> Value:
    return expand_like(g, x)


@reduction("ReduceMean", TOTALLING, KEEPS_RANGE, LINEAR, KEEPS_SIGN)
def mean(g: Value, y: Value, x: Value, over: Reduction) -> Value:
    return expand_like(over.mean_share(g), x)


@reduction("ReduceMax ReduceMin", KEEPS_RANGE, KEEPS_SIGN, DROPPING)
def extremum(g: Value, y: Value, x: Value, over: Reduction) -> Value:
    """Elements that tie share the gradient."""
    chosen = op.Equal(x, reduce(over.op, x, over.axes, keepdims=True))
    wide = widened(g)
    return only_where(chosen, (wide / over.sum(indicator(chosen, wide))).cast(g.dtype))


def _product_elements(_: Attributes, result: Type, x: Type, axes: Type | None = None) -> Elements:
    if x.dtype != INT64 or x.value is None or None in x.value or product(result.shape or ()) != 1:
        return None
    return (if_in_range(product(x.value), INT64),)


@reduction("ReduceProd", KEEPS_SIGN, NORM, elements=_product_elements)
def prod(g: Value, y: Value, x: Value, over: Reduction) -> Value:
    """The product of the other elements, without dividing by a zero."""
    is_zero = op.Equal(x, 0)
    nonzero = op.Where(is_zero, 1.0, x)
    zeros = indicator(is_zero, x)
    other_zeros = over.sum(zeros) - zeros
    # A lone other zero stays a factor, rather than becoming a mask, so that second derivatives see it.
    lone_zero = over.sum(zeros * x) - zeros * x
    factor = op.Where(op.Equal(other_zeros, 0), 1.0, only_where(op.Equal(other_zeros, 1), lone_zero))
    return g * reduce("ReduceProd", nonzero, over.axes, keepdims=True) / nonzero * factor


@reduction("ReduceL1", NEVER_NEGATIVE, NORM)
def l1_norm(g: Value, y: Value, x: Value, over: Reduction) -> Value:
    return g * op.Sign(x)


@reduction("ReduceL2", NEVER_NEGATIVE, NORM)
def l2_norm(g: Value, y: Value, x: Value, over: Reduction) -> Value:
    """The norm of a zero vector has gradient 0."""
    is_zero = op.Equal(y, 0)
    return op.Where(is_zero, 0.0, g) * (x / op.Where(is_zero, 1.0, y))


@reduction("ReduceSumSquare", NEVER_NEGATIVE, NORM)
def sum_square(g: Value, y: Value, x: Value, over: Reduction) -> Value:
    return (g + g) * x


@reduction("ReduceLogSum", POLE, NORM)
def log_sum(g: Value, y: Value, x: Value, over: Reduction) -> Value:
    return expand_like(g / over.sum(x), x)


@reduction("ReduceLogSumExp", ROW_WISE, DROPPING)
def log_sum_exp(g: Value, y: Value, x: Value, over: Reduction) -> Value:
    """The softmax of `x`. Unlike exp(x - y), it sums to 1 however coarsely `y` is rounded."""
    powers = op.Exp(x - reduce("ReduceMax", x, over.axes, keepdims=True))
    return g / over.sum(powers) * powers
