"""What result types are worked out with. Unlike ONNX's own inference, they follow symbolic sizes."""

from collections.abc import Iterable, Sequence
from typing import Any

from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, broadcast, divide, maximum
from engine.ir.types import MAX_TRACKED, Shape, Type, normal_axes, normal_axis, tensor

Sizes = tuple[int, ...]
"""A shape with numbers for all its sizes, as `flops` gets it."""


def entries(vector: Type) -> Sequence[Any] | None:
    """A vector's elements, None for each unknown one; None if even its length is unknown."""
    if vector.value is not None:
        return vector.value
    match vector.shape:
        case (int(length),) if length <= MAX_TRACKED:
            return [None] * length
    return None


def given_axes(attributes: Attributes, axes: Type | None) -> Sequence[int] | None:
    """The axes of an attribute or an input, empty if there are none; None if known only at run time."""
    if axes is None:
        listed: Sequence[int] = attributes.get("axes", ())
        return listed
    return () if axes.shape == (0,) else axes.constant


def listed_axes(attributes: Attributes, shape: Shape) -> list[int]:
    return normal_axes(attributes.get("axes") or range(len(shape)), len(shape))


def resized(x: Type, axes: Sequence[int], sizes: Sequence[Dim | None] | None) -> Type:
    if sizes is not None and len(sizes) != len(axes):
        raise ValueError(f"it has {len(sizes)} sizes or scales for {len(axes)} axes")
    new = dict(zip(axes, sizes or [None] * len(axes)))
    return tensor(x.dtype, [new.get(axis, dim) for axis, dim in enumerate(x.shape or ())])


def same_size(a: Dim, b: Dim) -> Dim:
    """The better known of two sizes that the operator requires to be equal."""
    if isinstance(a, int) and isinstance(b, int) and a != b:
        raise ValueError(f"sizes {a} and {b} must be equal")
    return b if isinstance(b, int) else a


def broadcast_shapes(shapes: Iterable[Shape | None]) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if not result:
            result = shape
        elif shape and shape != result:
            short, long = (shape, result) if len(shape) < len(result) else (result, shape)
            extra = len(long) - len(short)
            result = long[:extra] + tuple(
                [a if a == b or b == 1 else b if a == 1 else broadcast(a, b) for a, b in zip(long[extra:], short)]
            )
    return result


def steps_between(start: Dim, stop: Dim, step: int) -> Dim:
    """The length of `range(start, stop, step)`."""
    span = stop - start if step > 0 else start - stop
    return divide(maximum(span, 0) + (abs(step) - 1), abs(step))


def like_input(_: Attributes, x: Type, *others: Type | None) -> Type:
    return x.plain


def broadcast_type(_: Attributes, first: Type, *others: Type) -> Type:
    if len(others) == 1 and others[0].shape in (first.shape, ()) and not first.container:  # Most are so.
        return first.plain
    return Type(first.dtype, broadcast_shapes([x.shape for x in (first, *others)]))


def like_input_with_axis(attributes: Attributes, x: Type) -> Type:
    if x.shape is not None:
        normal_axis(attributes.get("axis", -1), len(x.shape))
    return x.plain


def indices_along_axis(attributes: Attributes, x: Any, *others: Any) -> dict[int, range]:
    """The `bounds` of a second input that indexes one axis of the first."""
    return {1: range(x.shape[attributes.get("axis", 0)])}


def leading_indices(attributes: Attributes, x: Any, indices: Any, *others: Any) -> dict[int, range]:
    """The same for one whose rows each index the first few axes."""
    return {1: range(min(x.shape[attributes.get("batch_dims", 0) :][: indices.shape[-1]]))}


def same_elements(_: Attributes, result: Type, x: Type, *others: Type | None) -> tuple[Any, ...] | None:
    return x.value
