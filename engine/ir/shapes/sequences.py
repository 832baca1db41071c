"""Sequences. The type of one describes every element, with None for a size in which they may differ."""

from functools import reduce
from typing import Any

from engine.ir.attributes import Attributes
from engine.ir.shapes.registry import normal_axis, shape_rule, tensor
from engine.ir.types import FLOAT, INT64, Type, common_type, dtype_name


def _sequence_of(*elements: Type) -> Type:
    return reduce(common_type, [Type(x.dtype, x.shape, None, "sequence") for x in elements])


@shape_rule("SequenceEmpty")
def empty(attributes: Attributes, _: int) -> Type:
    dtype_name(dtype := attributes.get("dtype", FLOAT))  # Raises for a number that is no type.
    return Type(dtype, None, (), "sequence")


@shape_rule("SequenceConstruct")
def construct(_: Attributes, __: int, *elements: Type) -> Type:
    return _sequence_of(*elements)


@shape_rule("SequenceInsert")
def insert(_: Attributes, __: int, sequence: Type, x: Type, position: Type | None = None) -> Type:
    if sequence.dtype and x.dtype and sequence.dtype != x.dtype:
        raise ValueError(f"a {sequence} cannot hold a {x}")
    return _sequence_of(x) if sequence.value == () else _sequence_of(sequence, x)


@shape_rule("SequenceErase")
def erase(_: Attributes, __: int, sequence: Type, position: Type | None = None) -> Type:
    return sequence.plain


@shape_rule("SequenceAt")
def element(_: Attributes, __: int, sequence: Type, position: Type) -> Type:
    return Type(sequence.dtype, sequence.shape)


@shape_rule("SequenceLength")
def length(_: Attributes, __: int, sequence: Type) -> Type:
    return Type(INT64, ())


@shape_rule("SplitToSequence")
def split(attributes: Attributes, _: int, x: Type, lengths: Type | None = None) -> Type:
    if x.shape is None:
        return _sequence_of(x)
    dims: list[Any] = list(x.shape)
    axis = normal_axis(attributes.get("axis", 0), len(dims))
    if lengths is None:
        dims[axis : axis + 1] = [1] * bool(attributes.get("keepdims", 1))
    else:
        sizes, whole = set(lengths.constant or ()), dims[axis]
        size = sizes.pop() if len(sizes) == 1 else None
        even = lengths.shape != () or (size and isinstance(whole, int) and whole % size == 0)
        dims[axis] = size if even else None
    return _sequence_of(tensor(x.dtype, dims))


@shape_rule("ConcatFromSequence")
def concat(attributes: Attributes, _: int, sequence: Type) -> Type:
    if sequence.shape is None:
        return Type(sequence.dtype, None)
    added = bool(attributes.get("new_axis"))
    axis = normal_axis(attributes["axis"], len(sequence.shape) + added)
    return tensor(sequence.dtype, (*sequence.shape[:axis], None, *sequence.shape[axis + (not added) :]))


@shape_rule("Optional")
def optional(_: Attributes, __: int, x: Type | None = None) -> Type | None:
    return x and x.plain._replace(container=f"optional {x.container}".strip())


@shape_rule("OptionalGetElement")
def optional_element(_: Attributes, __: int, x: Type) -> Type:
    return x.plain._replace(container=x.container.removeprefix("optional").strip())
