"""A node's attributes, decoded once for all the nodes that have the same ones."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from math import prod
from typing import Any

from onnx import AttributeProto, NodeProto, SparseTensorProto, TensorProto, helper

from engine.formats.wire import as_text, field_as_text, tag_as_text

MOST_ENCODED = 1024
"""In elements of a tensor."""
_ATTRIBUTE = tag_as_text(NodeProto, "attribute")
_NAME_OF_LIST = as_text(AttributeProto(name="value_ints"))
_TYPE_OF_LIST = as_text(AttributeProto(type=AttributeProto.INTS))
_NAME_OF_TENSOR = as_text(AttributeProto(name="value")) + tag_as_text(AttributeProto, "t")
_TYPE_OF_TENSOR = as_text(AttributeProto(type=AttributeProto.TENSOR))


class Attributes(dict[str, Any]):
    """Values by name: lists as tuples, strings as text. Never changed, and hashed by identity."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, protos: Iterable[AttributeProto] = (), **values: Any) -> None:
        """`values` saves decoding them, for a caller that has just made `protos`."""
        self.protos = list(protos)
        super().__init__(values or {proto.name: _decode(proto) for proto in self.protos})

    @cached_property
    def encoded(self) -> str | None:
        """As fields of a node, a character for each byte. None if they hold data that is large, or may be external."""
        for value in self.values():
            if type(value) is SparseTensorProto or (
                type(value) is TensorProto and (value.data_location or prod(value.dims[:]) > MOST_ENCODED)
            ):
                return None
        return "".join([field_as_text(_ATTRIBUTE, as_text(proto)) for proto in self.protos])


class _OfConstant(Attributes):
    """Those of a new Constant. There are many, so they are encoded without making a message."""

    @cached_property
    def protos(self) -> list[AttributeProto]:  # type: ignore[override]
        return [helper.make_attribute(*entry) for entry in self.items()]


class IntegerList(_OfConstant):
    def __init__(self, elements: tuple[int, ...]) -> None:
        self["value_ints"] = elements
        self.encoded = field_as_text(_ATTRIBUTE, f"{_NAME_OF_LIST}{''.join(map(_listed, elements))}{_TYPE_OF_LIST}")


class SmallTensor(_OfConstant):
    def __init__(self, tensor: TensorProto) -> None:
        self["value"] = tensor
        self.encoded = field_as_text(_ATTRIBUTE, field_as_text(_NAME_OF_TENSOR, as_text(tensor)) + _TYPE_OF_TENSOR)


@lru_cache(maxsize=1024)
def _listed(element: int) -> str:
    if element >= 2**63:
        raise ValueError(f"a tensor made for it would be {element} long, which no tensor can be")
    return as_text(AttributeProto(ints=[element]))


def _decode(proto: AttributeProto) -> Any:
    if proto.type == AttributeProto.INTS:  # The commonest list by far.
        return tuple(proto.ints[:])
    value = helper.get_attribute_value(proto)
    return tuple(map(_decoded, value)) if isinstance(value, list) else _decoded(value)


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


NO_ATTRIBUTES = Attributes()


def make_attributes(**values: Any) -> Attributes:
    """Attributes for a new node. A value of None is left out; an empty tuple is a list of integers."""
    return Attributes(
        helper.make_attribute(name, value, attr_type=AttributeProto.INTS if value == () else None)
        for name, value in values.items()
        if value is not None
    )


shared_attributes = lru_cache(maxsize=4096, typed=True)(make_attributes)
"""The same for hashable values. Equal attributes are then one object, so equal nodes can be merged."""
