"""Adds nodes and declarations to a graph in bulk: protobuf parses their encoding twice as fast as it takes them singly.

Bytes are held as Latin-1 text here, because nothing in Python joins small pieces as fast as an f-string.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import attrgetter

from google.protobuf.message import Message
from onnx import FunctionProto, GraphProto, NodeProto, ValueInfoProto

from engine.formats.wire import as_varint
from engine.ir.graph import Node
from engine.ir.schema import split_op
from engine.ir.types import Type, type_to_proto

BATCH = 4096
"""So many pieces are parsed at once. All of a large graph's would not stay in the processor's cache."""


class _Lengths(dict[int, str]):
    def __missing__(self, length: int) -> str:
        return as_varint(length).decode("latin-1")


_LENGTHS = _Lengths({length: as_varint(length).decode("latin-1") for length in range(256)})


def _tag(message: type[Message] | Message, field: str) -> str:
    """What precedes a field that has a length."""
    return as_varint(message.DESCRIPTOR.fields_by_name[field].number << 3 | 2).decode("latin-1")


_INPUT, _OUTPUT = _tag(NodeProto, "input"), _tag(NodeProto, "output")
_NAME, _TYPE = _tag(ValueInfoProto, "name"), _tag(ValueInfoProto, "type")


def _utf8(name: str) -> str:
    return name.encode().decode("latin-1")


@lru_cache(maxsize=1024)
def _operator(op: str) -> str:
    domain, op_type = split_op(op)
    return NodeProto(op_type=op_type, domain=domain or None).SerializeToString().decode("latin-1")


class EncodedTypes(dict[Type, str]):
    def __missing__(self, known: Type) -> str:
        encoded = type_to_proto(known, attrgetter("name")).SerializeToString().decode("latin-1")
        self[known] = field = f"{_TYPE}{_LENGTHS[len(encoded)]}{encoded}"
        return field


def _parse(into: Message, pieces: list[str]) -> None:
    into.MergeFromString("".join(pieces).encode("latin-1"))
    pieces.clear()


def add_nodes(into: GraphProto | FunctionProto, nodes: Iterable[Node], add_other: Callable[[Node], object]) -> None:
    """`add_other` is left the nodes that were read, that call graphs, or that hold much data."""
    tag, pieces = _tag(into, "node"), list[str]()
    for node in nodes:
        if node.proto is not None or node.graphs or (fields := node.attributes.encoded) is None:
            if pieces:
                _parse(into, pieces)
            add_other(node)
            continue
        fields += _operator(node.op)
        for name in node.inputs:
            name = name if name.isascii() else _utf8(name)
            fields = f"{fields}{_INPUT}{_LENGTHS[len(name)]}{name}"
        for name in node.outputs:
            name = name if name.isascii() else _utf8(name)
            fields = f"{fields}{_OUTPUT}{_LENGTHS[len(name)]}{name}"
        pieces.append(f"{tag}{_LENGTHS[len(fields)]}{fields}")
        if len(pieces) == BATCH:
            _parse(into, pieces)
    _parse(into, pieces)


def add_declarations(into: GraphProto, field: str, names: Iterable[str], encoded_types: Iterable[str]) -> None:
    tag, pieces = _tag(into, field), []
    for name, known in zip(names, encoded_types):
        name = name if name.isascii() else _utf8(name)
        fields = f"{_NAME}{_LENGTHS[len(name)]}{name}{known}"
        pieces.append(f"{tag}{_LENGTHS[len(fields)]}{fields}")
    _parse(into, pieces)
