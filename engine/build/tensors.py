"""The operations that most rules need. Each adds no node where none is called for, and hides opset differences."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from engine.build.builder import current, number_attributes
from engine.build.sizes import size_vector
from engine.build.value import (
    Operand,
    Operator,
    Value,
    as_number,
    in_forward,
    named,
    op,
    retyped,
    scalar,
    several,
    typed,
    vector,
)
from engine.ir.attributes import NO_ATTRIBUTES, Attributes, shared_attributes
from engine.ir.definitions import RESHAPING
from engine.ir.dims import Dim, Sym, is_natural, maximum, may_stretch, minimum, product
from engine.ir.graph import Node
from engine.ir.types import BOOL, FLOAT, FLOATS, HALVES, INT64, Shape, Type, gradient_type

Axes = Sequence[int] | Value | None
"""None stands for every axis."""

END = 2**63 - 1


def portable() -> bool:
    """Whether the target rules out a form that is faster on ONNX Runtime, but that other runtimes fail on."""
    return current().model.portable


def shape_of(x: Value) -> Value:
    """The sizes of `x` as a vector, of any rank. `x` itself is not saved for it."""
    return in_forward("Shape", 1, x)[0] if x.type.shape is None else vector(x.type.shape)


def element_count(x: Value, dtype: int) -> Operand:
    return in_forward("Size", 1, x)[0].cast(dtype) if x.type.shape is None else product(x.type.shape)


def full(sizes: Sequence[Dim] | Value, number: float, dtype: int) -> Value:
    if not isinstance(sizes, Value) and not sizes:
        return scalar(number, dtype)
    if dtype in HALVES:  # ConstantOfShape took bfloat16 only from opset 20.
        return op.Expand(scalar(number, dtype), sizes)
    listed = sizes if isinstance(sizes, Value) else vector(sizes)
    return named(
        current().emit("ConstantOfShape", (listed.name,), number_attributes(Type(dtype, (1,), (number,)))).outputs[0]
    )


def zeros_like(x: Value) -> Value:
    """The zero gradient of the tensor `x`."""
    static_type = gradient_type(x.type)
    return retyped(
        full(shape_of(x) if static_type.shape is None else static_type.shape, 0, static_type.dtype), static_type
    )


def arange(count: Dim | Value) -> Value:
    if isinstance(count, Sym) and is_natural(count):
        return typed(Type(INT64, (count,)), "Range", scalar(0, INT64), count, 1)
    return op.Range(scalar(0, INT64), count, 1)


def widened(x: Value) -> Value:
    """`x` in a type that can be summed without overflow or drift."""
    return x.cast(FLOAT) if x.dtype in HALVES else x


def alias(x: Value, *, detached: bool = False) -> Value:
    """`x` under a new name, so that no node that reads it is merged with an earlier one. `detached` stops gradients."""
    node = Node("Identity", (x.name,), (), detached=(0,) * detached)
    return named(current().append(node, [x.type.plain]).outputs[0])


def only_where(condition: Value, x: Value) -> Value:
    """`x` where the condition holds, else zero: an infinity or a NaN elsewhere does not get through."""
    return op.Where(condition, x, 0.0)


def indicator(condition: Value, like: Value) -> Value:
    assert condition.dtype == BOOL
    return condition.cast(like.dtype)


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    target, name, static_type = tuple(shape), x.name, x.type
    if static_type.shape == target:
        return x
    builder = current()
    while (source := builder.producers.get(name)) and source.op in RESHAPING:
        static_type = builder.types[name := source.inputs[0]]
        if static_type.shape == target:
            return Value(name, static_type)
    sizes, attributes = _reshaping(static_type.shape, target)
    return _rearranged("Reshape", (name, size_vector(builder, sizes)), attributes, static_type, target)


def _reshaping(shape: Shape | None, target: Shape) -> tuple[Shape, Attributes]:
    """Reshape can fill in one size, or copy sizes from its input: no arithmetic is needed then."""
    if 0 not in target:
        filled = tuple([dim if isinstance(dim, int) else -1 for dim in target])
        if filled.count(-1) < 2:
            return filled, NO_ATTRIBUTES
        if all((shape or ())[axis : axis + 1] == (dim,) for axis, dim in enumerate(target) if filled[axis] == -1):
            return tuple([dim if isinstance(dim, int) else 0 for dim in target]), NO_ATTRIBUTES
    return target, shared_attributes(allowzero=1)


def flatten(x: Value, axis: int = 1) -> Value:
    """A matrix whose rows span the axes before `axis`. Unlike `reshape` it needs no sizes."""
    return x if x.rank == 2 and axis == 1 else op.Flatten(x, axis=axis)


def _rearranged(op_type: str, inputs: tuple[str, ...], attributes: Attributes, source: Type, shape: Shape) -> Value:
    """The elements of the first input in `shape`. Inference is needed only to follow their values."""
    builder = current()
    results = [Type(source.dtype, shape)] if source.value is None else []
    name = builder.emit(op_type, inputs, attributes, 1, results).outputs[0]
    return Value(name, builder.types[name])


def as_rows(x: Value) -> Value:
    """A matrix with one row for each vector along the last axis."""
    return reshape(x, (product(x.shape[:-1]), x.shape[-1]))


def reshape_like(x: Value, like: Value) -> Value:
    if like.type.shape is None:
        return op.Reshape(x, shape_of(like), allowzero=1)
    return reshape(x, like.type.shape)


def transpose(x: Value, perm: Iterable[int]) -> Value:
    order = tuple(perm)
    if (source := x.view) and source.op == "Transpose" and (inner := source.attributes.get("perm")):
        x, order = named(source.inputs[0]), tuple([inner[axis] for axis in order])
    if (shape := x.type.shape) is None:
        return op.Transpose(x, perm=order)
    result = tuple([shape[axis] for axis in order])
    moved = [axis for axis in order if shape[axis] != 1] if 1 in shape else [*order]
    if moved == sorted(moved):
        return reshape(x, result)
    return _rearranged("Transpose", (x.name,), shared_attributes(perm=order), x.type, result)


def inverse_permutation(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def matrix_transpose(x: Value) -> Value:
    return move_axis(x, -1, -2)


def reduce(op_type: str, x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    """Any Reduce operator. An empty list of axes reduces nothing."""
    operator: Operator = getattr(op, op_type)
    settings = {} if keepdims else {"keepdims": 0}
    if axes is None:
        return operator(x, **settings)
    if isinstance(axes, Value):
        return operator(x, axes, noop_with_empty_axes=1, **settings)
    if not axes:
        return x
    if x.type.shape is not None:  # ONNX Runtime mishandles negative axes of an empty tensor.
        axes = sorted(axis % len(x.type.shape) for axis in axes)
    if op_type == "ReduceSum" or current().model.opset >= 18:
        return operator(x, axes, **settings)
    return operator(x, axes=axes, **settings)


def reduce_sum(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    return reduce("ReduceSum", widened(x), axes, keepdims=keepdims).cast(x.dtype)


def reduce_mean(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    return reduce("ReduceMean", widened(x), axes, keepdims=keepdims).cast(x.dtype)


def expand(x: Value, shape: Sequence[Dim]) -> Value:
    """`x` stretched to `shape`, which it must broadcast to."""
    target = tuple(shape)
    if x.type.shape == target:
        return x
    if 0 in target:  # ONNX Runtime's optimizer drops an Expand to size 0.
        return full(target, 0, x.dtype)
    have = (1,) * len(target) + (x.type.shape or ())
    factors = [1 if dim == size else dim for dim, size in zip(target, have[len(have) - len(target) :])]
    if x.dtype not in FLOATS or x.type.shape is None or not portable():
        return retyped(op.Expand(x, factors), Type(x.dtype, target))
    # tract loses an expanded axis that a matrix product then sums over. Multiplying by ones is as quick.
    for axis, factor in enumerate(factors):
        if factor != 1:
            x *= full((factor, *[1] * (len(target) - 1 - axis)), 1, x.dtype)
    return retyped(x, Type(x.dtype, target)) if x.rank == len(target) else reshape(x, target)


def expand_like(x: Value, like: Value) -> Value:
    return op.Expand(x, shape_of(like)) if like.type.shape is None else expand(x, like.type.shape)


def sum_to(g: Value, like: Value) -> Value:
    """Undo broadcasting: sum `g` over each axis along which `like` was stretched."""
    if like.type.shape is not None and g.type.shape is not None:
        return sum_to_shape(g, like.type.shape)
    if like.type.shape == ():
        return reduce_sum(g)
    sizes = shape_of(like)
    missing = op.Shape(op.Shape(g)) - op.Shape(sizes)
    return op.Reshape(_sum_where_one(g, op.Concat(full(missing, 1, INT64), sizes, axis=0)), sizes, allowzero=1)


def sum_to_shape(g: Value, shape: Sequence[Dim]) -> Value:
    have = g.shape
    if have == shape:
        return g
    target = (1,) * (len(have) - len(shape)) + tuple(shape)
    stretched = [axis for axis, (dim, size) in enumerate(zip(target, have)) if dim == 1 and size != 1]
    if stretched and len(shape) == 1 and shape[0] == have[-1] != 1 and g.dtype == FLOAT:
        # A bias. ONNX Runtime multiplies by a row of ones two to five times as fast as it sums columns.
        rows = as_rows(g)
        return _ones(rows.shape[0]) @ rows
    if stretched:
        g = reduce_sum(g, stretched, keepdims=stretched != list(range(len(have) - len(shape))))
    # Two symbolic sizes that are not proved equal may still broadcast at run time.
    target = target[len(have) - g.rank :]
    undecided = [axis for axis, dim in enumerate(target) if may_stretch(dim, g.shape[axis])]
    if undecided and not portable():
        g = retyped(_sum_where_one(g, vector(target)), Type(g.dtype, target))
    else:
        for axis, dim in enumerate(target):
            # A Slice that takes all tells tract that the two sizes are equal.
            g = (
                _sum_if_one(g, axis, dim)
                if axis in undecided
                else g
                if isinstance(dim, int)
                else narrow(g, axis, 0, dim)
            )
    return reshape(g, shape)


def _ones(count: Dim) -> Value:
    """tract cannot multiply a matrix by a ConstantOfShape whose size is open."""
    if isinstance(count, int) or not portable():
        return full([count], 1, FLOAT)
    return current().shared((_ones, count), lambda: (arange(count) > -1).cast(FLOAT))


def _sum_if_one(g: Value, axis: int, size: Dim) -> Value:
    """Most runtimes need constant axes, so the sum is put before `g`, and the size decides where to cut."""
    both = op.Concat(reduce_sum(g, [axis], keepdims=True), g, axis=axis)
    return narrow(both, axis, minimum(maximum(size - 1, 0), 1), size)


def _sum_where_one(g: Value, sizes: Value) -> Value:
    return reduce_sum(g, op.Reshape(op.NonZero(op.Equal(sizes, 1)), [-1]), keepdims=True)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=axis)


def split(x: Value, sizes: Sequence[Dim], axis: int) -> list[Value]:
    if portable() and x.type.shape and Sym in map(type, sizes):  # tract splits only by constants.
        return [narrow(x, axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]
    return [x] if len(sizes) == 1 else several("Split", len(sizes), x, sizes, axis=axis)


def narrow(x: Value, axis: int, start: Dim, length: Dim) -> Value:
    """`length` elements along `axis`, from `start`; all of them must exist."""
    shape = list(x.shape)
    if shape[axis] == length:
        return x
    shape[axis] = length
    return retyped(op.Slice(x, [start], [start + length], [axis]), Type(x.dtype, tuple(shape)))


def flip(x: Value, axes: Sequence[int]) -> Value:
    if portable() and x.type.shape is not None:  # tract fails on most Slices that step backwards.
        for axis in axes:
            size = x.shape[axis]
            x = retyped(op.Gather(x, as_number(size - 1) - arange(size), axis=axis), x.type.plain)
        return x
    count = len(axes)
    return retyped(op.Slice(x, [-1] * count, [-END] * count, axes, [-1] * count), x.type.plain)


def pad(x: Value, amounts: dict[int, tuple[Dim, Dim]]) -> Value:
    """`x` with zeros before and after, by axis. A negative amount cuts."""
    pairs = {axis % x.rank: pair for axis, pair in amounts.items()}
    if portable():  # Other runtimes pad only by constants that are not negative.
        for axis, (before, after) in list(pairs.items()):
            if not all(isinstance(amount, int) and amount >= 0 for amount in pairs[axis]):
                x = _with_margins(x, axis, before, after)
                del pairs[axis]
    pads = [pairs.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(x.rank)]
    return x if all(amount == 0 for amount in pads) else op.Pad(x, pads)


def _with_margins(x: Value, axis: int, before: Dim, after: Dim) -> Value:
    """`pad` along one axis, by Concat and Slice."""

    def resized(size: Dim) -> Shape:
        return (*x.shape[:axis], size, *x.shape[axis + 1 :])

    size, head, tail = x.shape[axis], maximum(before, 0), maximum(after, 0)
    parts = [x if length is None else full(resized(length), 0, x.dtype) for length in (head, None, tail) if length != 0]
    joined = retyped(concat(parts, axis), Type(x.dtype, resized(head + size + tail)))
    return narrow(joined, axis, head - before, before + size + after)


def scatter_add(into: Value, indices: Value, updates: Value, axis: int) -> Value:
    """ScatterElements that adds. ScatterND would be leaner, but ONNX Runtime's loses repeated indices."""
    return op.ScatterElements(widened(into), indices, widened(updates), axis=axis, reduction="add").cast(into.dtype)
