"""A node's attributes, decoded once for all the nodes that have the same ones."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from onnx import AttributeProto, NodeProto, helper

MOST_ENCODED = 8192


class Attributes(dict[str, Any]):
    """Values by name: lists as tuples, strings as text. Never changed, and hashed by identity."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, protos: Iterable[AttributeProto] = ()) -> None:
        self.protos = list(protos)
        super().__init__({proto.name: _decode(helper.get_attribute_value(proto)) for proto in self.protos})

    @cached_property
    def encoded(self) -> str | None:
        """As fields of a node, a character for each byte. None if they hold data that is large, or may be external."""
        for proto in self.protos:
            if proto.t.data_location or proto.HasField("sparse_tensor") or proto.ByteSize() > MOST_ENCODED:
                return None
        return NodeProto(attribute=self.protos).SerializeToString().decode("latin-1")


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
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
