"""Operators that make tensors from sizes, or move elements without changing them."""

from collections.abc import Sequence
from typing import Any

from onnx import AttributeProto, TensorProto, checker

from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, Sym, broadcast, divide, maximum, product
from engine.ir.shapes.registry import (
    entries,
    given_axes,
    normal_axes,
    normal_axis,
    same_size,
    shape_rule,
    tensor,
)
from engine.ir.types import FLOAT, INT64, MAX_TRACKED, Shape, Type, is_small, type_of_tensor

CONSTANT_KINDS = {"value": AttributeProto.TENSOR, "sparse_value": AttributeProto.SPARSE_TENSOR} | {
    f"value_{kind.lower()}": AttributeProto.AttributeType.Value(kind)
    for kind in ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS")
}
LITERAL_DTYPES = {"float": FLOAT, "int": INT64, "string": TensorProto.STRING}


@shape_rule("Constant")
def constant(attributes: Attributes, _: int) -> Type:
    if len(attributes) != 1:
        raise ValueError("it must have exactly one value")
    ((kind, value),) = attributes.items()
    if CONSTANT_KINDS.get(kind) != attributes.protos[0].type:
        raise ValueError(f"its attribute {kind[:40]} is unknown or of the wrong type")
    if kind == "value":
        if value.data_location != TensorProto.EXTERNAL and not is_small(value.dims):
            checker.check_tensor(value)
        return type_of_tensor(value, with_value=True)
    if kind == "sparse_value":
        return Type(value.values.data_type, tuple(value.dims))
    dtype = LITERAL_DTYPES[kind.removeprefix("value_").removesuffix("s")]
    shape, elements = ((len(value),), value) if kind.endswith("s") else ((), (value,))
    return Type(dtype, shape, elements if len(elements) <= MAX_TRACKED and dtype != TensorProto.STRING else None)


@shape_rule("Shape")
def shape_of(attributes: Attributes, _: int, x: Type) -> Type:
    if x.shape is None:
        return tensor(INT64, [None])
    sizes = x.shape[attributes.get("start", 0) : attributes.get("end")]
    return Type(INT64, (len(sizes),), sizes)


@shape_rule("Size")
def size_of(_: Attributes, __: int, x: Type) -> Type:
    return Type(INT64, (), None if x.shape is None else (product(x.shape),))


@shape_rule("ConstantOfShape")
def constant_of_shape(attributes: Attributes, _: int, sizes: Type) -> Type:
    return tensor(attributes["value"].data_type if "value" in attributes else FLOAT, entries(sizes))


@shape_rule("Range")
def range_of(_: Attributes, __: int, start: Type, limit: Type, delta: Type) -> Type:
    match start.value, limit.value, delta.value:
        case (int() | Sym() as first,), (int() | Sym() as stop,), (int(step),) if step:
            return Type(start.dtype, (steps_between(first, stop, step),))
    return tensor(start.dtype, [None])


def steps_between(start: Dim, stop: Dim, step: int) -> Dim:
    """The length of `range(start, stop, step)`."""
    span = stop - start if step > 0 else start - stop
    return divide(maximum(span, 0) + (abs(step) - 1), abs(step))


@shape_rule("Reshape")
def reshape(attributes: Attributes, _: int, x: Type, target: Type) -> Type:
    if (wanted := entries(target)) is None:
        return Type(x.dtype, None)
    dims = list(wanted)
    if 0 in dims and not attributes.get("allowzero"):
        dims = [dim if dim != 0 else None if x.shape is None else x.shape[i] for i, dim in enumerate(dims)]
    if dims.count(-1) > 1:
        raise ValueError("more than one size is -1")
    open_axes = [i for i, dim in enumerate(dims) if dim is None or dim == -1]
    for axis in open_axes:
        dims[axis] = None
    if x.shape is not None and len(open_axes) == 1:
        dims[open_axes[0]] = _remaining(x.shape, [dim for dim in dims if dim is not None])
    static = x.shape is not None and all(isinstance(dim, int) for dim in (*dims, *x.shape))
    if static and product(dims) != product(x.shape or ()):
        raise ValueError(f"a {x} cannot be reshaped to {list(wanted)}")
    return tensor(x.dtype, dims)


def _remaining(shape: Shape, others: Sequence[Dim]) -> Dim | None:
    left, divisors = list(shape), []
    for dim in others:
        if dim in left and dim != 0:
            left.remove(dim)
        else:
            divisors.append(dim)
    return None if 0 in divisors else divide(product(left), product(divisors))


@shape_rule("Flatten")
def flatten(attributes: Attributes, _: int, x: Type) -> Type:
    if x.shape is None:
        return tensor(x.dtype, [None, None])
    if abs(axis := attributes.get("axis", 1)) > len(x.shape):
        raise ValueError(f"axis {axis} is out of range for rank {len(x.shape)}")
    return Type(x.dtype, (product(x.shape[:axis]), product(x.shape[axis:])))


def _of_rank(x: Type, axes: Type | None, sign: int) -> Type:
    """The result of adding or dropping axes that are known only at run time."""
    listed = axes and entries(axes)
    return tensor(x.dtype, None if x.shape is None or not listed else [None] * (len(x.shape) + sign * len(listed)))


@shape_rule("Squeeze")
def squeeze(attributes: Attributes, _: int, x: Type, axes: Type | None = None) -> Type:
    listed = given_axes(attributes, axes)
    if x.shape is None or listed is None:
        return _of_rank(x, axes, -1)
    if not listed:
        static = all(isinstance(dim, int) for dim in x.shape)
        return tensor(x.dtype, [dim for dim in x.shape if dim != 1] if static else None)
    dropped = normal_axes(listed, len(x.shape))
    for axis in dropped:
        same_size(x.shape[axis], 1)
    return tensor(x.dtype, [dim for i, dim in enumerate(x.shape) if i not in dropped])


@shape_rule("Unsqueeze")
def unsqueeze(attributes: Attributes, _: int, x: Type, axes: Type) -> Type:
    if x.shape is None or (listed := given_axes(attributes, axes)) is None:
        return _of_rank(x, axes, 1)
    dims = list(x.shape)
    for axis in sorted(normal_axes(listed, len(dims) + len(listed))):
        dims.insert(axis, 1)
    return tensor(x.dtype, dims)


@shape_rule("Transpose")
def transpose(attributes: Attributes, _: int, x: Type) -> Type:
    perm = attributes.get("perm")
    if x.shape is None:
        return tensor(x.dtype, perm and [None] * len(perm))
    if perm is not None and sorted(perm) != list(range(len(x.shape))):
        raise ValueError(f"{list(perm[:MAX_TRACKED])} is no permutation of the axes of a {x}")
    return tensor(x.dtype, x.shape[::-1] if perm is None else [x.shape[axis] for axis in perm])


@shape_rule("Expand")
def expand(_: Attributes, __: int, x: Type, target: Type) -> Type:
    if x.shape is None or (wanted := entries(target)) is None:
        return Type(x.dtype, None)
    extra = len(wanted) - len(x.shape)
    pairs = zip([1] * extra + list(x.shape), [1] * -extra + list(wanted))
    return tensor(
        x.dtype,
        [broadcast(a, b) if b is not None else a if isinstance(a, int) and a != 1 else None for a, b in pairs],
    )


@shape_rule("Tile")
def tile(_: Attributes, __: int, x: Type, repeats: Type) -> Type | None:
    if x.shape is None or (times := entries(repeats)) is None:
        return None
    return tensor(x.dtype, [None if n is None else dim * n for dim, n in zip(x.shape, times, strict=True)])


@shape_rule("Concat")
def concat(attributes: Attributes, _: int, *parts: Type) -> Type:
    shapes = [part.shape for part in parts if part.shape is not None]
    if not shapes:
        return Type(parts[0].dtype, None)
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError("its inputs differ in rank")
    axis = normal_axis(attributes["axis"], len(shapes[0]))
    dims: list[Any] = list(shapes[0])
    for shape in shapes[1:]:
        dims = [a + b if i == axis else same_size(a, b) for i, (a, b) in enumerate(zip(dims, shape))]
    if len(shapes) < len(parts):
        dims[axis] = None
    return tensor(parts[0].dtype, dims)


@shape_rule("Split")
def split(attributes: Attributes, outputs: int, x: Type, sizes: Type | None = None) -> list[Type]:
    if x.shape is None:
        return [Type(x.dtype, None)] * outputs
    axis = normal_axis(attributes.get("axis", 0), len(x.shape))
    if sizes is None:
        rounding = outputs - 1 if "num_outputs" in attributes else 0
        chunk = divide(x.shape[axis], outputs)
        if chunk * outputs != x.shape[axis]:
            chunk = divide(x.shape[axis] + rounding, outputs)
        lengths: Sequence[Any] = [chunk] * (outputs - 1) + [x.shape[axis] - chunk * (outputs - 1)]
    else:
        lengths = entries(sizes) or [None] * outputs
        if len(lengths) != outputs:
            raise ValueError(f"it has {outputs} outputs but {len(lengths)} sizes")
        if None not in lengths:
            same_size(x.shape[axis], sum(lengths))
    return [tensor(x.dtype, [*x.shape[:axis], length, *x.shape[axis + 1 :]]) for length in lengths]


@shape_rule("Pad")
def pad(
    attributes: Attributes, _: int, x: Type, pads: Type, fill: Type | None = None, axes: Type | None = None
) -> Type:
    if x.shape is None:
        return x.plain
    listed, amounts = given_axes(attributes, axes), entries(pads)
    if listed is None:
        return tensor(x.dtype, [None] * len(x.shape))
    padded = normal_axes(listed or range(len(x.shape)), len(x.shape))
    amounts = amounts or [None] * 2 * len(padded)
    dims: list[Any] = list(x.shape)
    for axis, before, after in zip(padded, amounts[: len(padded)], amounts[len(padded) :], strict=True):
        dims[axis] = None if before is None or after is None else dims[axis] + before + after
    return tensor(x.dtype, dims)
