"""A node's attributes, decoded once for all the nodes that have the same ones."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from math import prod
from typing import Any

from onnx import AttributeProto, NodeProto, SparseTensorProto, TensorProto, helper

from engine.formats.wire import as_varint, tag_of

MOST_ENCODED = 1024
"""In elements of a tensor."""
_ATTRIBUTE = tag_of(NodeProto.ATTRIBUTE_FIELD_NUMBER)
_NAME_OF_LIST = AttributeProto(name="value_ints").SerializeToString()
_TYPE_OF_LIST = AttributeProto(type=AttributeProto.INTS).SerializeToString()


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
        fields = [_ATTRIBUTE + as_varint(len(one)) + one for one in map(AttributeProto.SerializeToString, self.protos)]
        return b"".join(fields).decode("latin-1")


class IntegerList(Attributes):
    """Those of a Constant that lists integers. Most new constants do, so it is encoded without making a message."""

    def __init__(self, elements: tuple[int, ...]) -> None:
        self["value_ints"] = elements
        content = _NAME_OF_LIST + b"".join(map(_listed, elements)) + _TYPE_OF_LIST
        self.encoded = (_ATTRIBUTE + as_varint(len(content)) + content).decode("latin-1")

    @cached_property
    def protos(self) -> list[AttributeProto]:  # type: ignore[override]
        return [helper.make_attribute("value_ints", self["value_ints"])]


@lru_cache(maxsize=1024)
def _listed(element: int) -> bytes:
    if element >= 2**63:
        raise ValueError(f"a tensor made for it would be {element} long, which no tensor can be")
    return AttributeProto(ints=[element]).SerializeToString()


def _decode(proto: AttributeProto) -> Any:
    if proto.type == AttributeProto.INTS:  # The commonest list by far.
        return tuple(proto.ints[:])
    value = helper.get_attribute_value(proto)
    return tuple(map(_as_text, value)) if isinstance(value, list) else _as_text(value)


def _as_text(value: Any) -> Any:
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
