"""Where shape rules and value rules are listed, and the helpers that they share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, broadcast
from engine.ir.types import MAX_TRACKED, Shape, Type

ShapeRule = Callable[..., Type | list[Type] | None]
"""`(attributes, number of outputs, *input types)` to the output types; None leaves the case to ONNX."""
ValueRule = Callable[..., tuple[Any, ...] | None]
"""`(attributes, output type, *input types)` to the elements of a small output."""

SHAPE_RULES: dict[str, ShapeRule] = {}
VALUE_RULES: dict[str, ValueRule] = {}

F = TypeVar("F", bound=Callable[..., Any])


def _register(table: dict[str, Any], ops: Iterable[str]) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def shape_rule(ops: str) -> Callable[[F], F]:
    return _register(SHAPE_RULES, ops.split())


def value_rule(ops: str) -> Callable[[F], F]:
    return _register(VALUE_RULES, ops.split())


def tensor(dtype: int, dims: Iterable[Dim | None] | None) -> Type:
    """A result type. None for a size that the input types do not determine."""
    shape: Any = None if dims is None else tuple(dims)
    return Type(dtype, shape)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> list[int]:
    return [normal_axis(axis, rank) for axis in axes]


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
