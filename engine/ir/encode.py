"""Nodes and declarations straight to protobuf's encoding, which is twice as fast as by way of its messages.

Bytes are held as Latin-1 text here, because nothing in Python joins small pieces as fast as an f-string.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from operator import attrgetter

from google.protobuf.message import Message
from onnx import FunctionProto, GraphProto, NodeProto, ValueInfoProto

from engine.errors import invalid_graph, quoted
from engine.formats.wire import as_varint, tag_of
from engine.ir.attributes import Attributes
from engine.ir.graph import Node
from engine.ir.types import Type, type_to_proto

BATCH = 4096
"""So many nodes are joined at once. All of a large graph's would not stay in the processor's cache."""
SHORT = 512


def _length(length: int) -> str:
    return chr(length) if length < 0x80 else as_varint(length).decode("latin-1")


def _field(tag: str, content: str) -> str:
    return f"{tag}{_length(len(content))}{content}"


def _tag(message: type[Message] | Message, field: str) -> str:
    return tag_of(message.DESCRIPTOR.fields_by_name[field].number).decode("latin-1")


_INPUT, _OUTPUT, _OP_TYPE = _tag(NodeProto, "input"), _tag(NodeProto, "output"), _tag(NodeProto, "op_type")
_NAME, _TYPE = _tag(ValueInfoProto, "name"), _tag(ValueInfoProto, "type")


@cache
def _heads(tag: str) -> list[str]:
    """What a field starts with, for each short length. Looking it up is several times as fast as `_field`."""
    return [tag + _length(length) for length in range(SHORT)]


def _utf8(name: str) -> str:
    return name.encode().decode("latin-1")


def _wiring(node: Node) -> str:
    """For any names. `add_nodes` has a faster way for those that are short and ASCII."""
    fields = [_field(_INPUT, _utf8(name)) for name in node.inputs]
    return "".join(fields + [_field(_OUTPUT, _utf8(name)) for name in node.outputs])


@lru_cache(maxsize=1024)
def _operator(op: str) -> str:
    return _field(_OP_TYPE, _utf8(op))


def _ending(op: str, attributes: Attributes) -> str:
    """The fields of a node after its wiring. Empty if it is not plain: of another domain, or with large data."""
    return "" if "::" in op or attributes.encoded is None else _operator(op) + attributes.encoded


def _text(message: Message) -> str:
    return message.SerializeToString().decode("latin-1")


def _declared_type(name: str, static_type: Type) -> str:
    if not static_type.dtype:
        raise invalid_graph(
            f"The type of {quoted([name])} is needed but cannot be inferred. It comes from a custom "
            "operator: declare that operator's outputs in the graph's value_info.",
            tensors=[name[:120]],
        )
    return _field(_TYPE, _text(type_to_proto(static_type, attrgetter("name"))))


def _joined(pieces: list[str]) -> bytes:
    return "".join(pieces).encode("latin-1")


def add_nodes(
    into: GraphProto | FunctionProto, nodes: Sequence[Node], add_other: Callable[[Node], object]
) -> list[bytes]:
    """Returns the last nodes still encoded. `add_other` gets those that were read, or that are not plain."""
    tag, batches = _tag(into, "node"), list[bytes]()
    heads, reads, gives = _heads(tag), _heads(_INPUT), _heads(_OUTPUT)
    endings: dict[str, dict[Attributes, str]] = defaultdict(dict)
    for start in range(0, len(nodes), BATCH):
        pieces: list[str] = []
        for node in nodes[start : start + BATCH]:
            ending = "" if node.proto or node.graphs else endings[node.op].get(node.attributes)
            if ending is None:
                ending = endings[node.op][node.attributes] = _ending(node.op, node.attributes)
            if not ending:
                if pieces or batches:
                    into.MergeFromString(b"".join([*batches, _joined(pieces)]))
                    pieces, batches = [], []
                add_other(node)
                continue
            try:
                (y,) = node.outputs
                if (count := len(node.inputs)) == 2:
                    a, b = node.inputs
                    wiring = f"{reads[len(a)]}{a}{reads[len(b)]}{b}{gives[len(y)]}{y}"
                elif count == 1:
                    (a,) = node.inputs
                    wiring = f"{reads[len(a)]}{a}{gives[len(y)]}{y}"
                elif count == 3:
                    a, b, c = node.inputs
                    wiring = f"{reads[len(a)]}{a}{reads[len(b)]}{b}{reads[len(c)]}{c}{gives[len(y)]}{y}"
                else:
                    wiring = ""
                    for a in node.inputs:
                        wiring += reads[len(a)] + a
                    wiring += gives[len(y)] + y
                body = (wiring if wiring.isascii() else _wiring(node)) + ending
                pieces.append(heads[len(body)] + body)
            except (ValueError, IndexError):  # It has several outputs, or is not short.
                pieces.append(_field(tag, _wiring(node) + ending))
        batches += [_joined(pieces)] if pieces else []
    return batches


def declarations(
    field: str,
    names: Iterable[str],
    types: Mapping[str, Type],
    whole: Mapping[str, ValueInfoProto],
    encoded_types: dict[Type, str],
) -> bytes:
    """A graph's inputs, outputs or value_info. Those in `whole` say more than a name and a type."""
    tag, pieces = _tag(GraphProto, field), []
    heads, name_heads = _heads(tag), _heads(_NAME)
    for name in names:
        if name in whole:
            entry = _text(whole[name])
        else:
            if (encoded := encoded_types.get(types[name])) is None:
                encoded = encoded_types[types[name]] = _declared_type(name, types[name])
            is_plain = len(name) < SHORT and name.isascii()
            entry = f"{name_heads[len(name)]}{name}{encoded}" if is_plain else _field(_NAME, _utf8(name)) + encoded
        pieces.append(heads[len(entry)] + entry if len(entry) < SHORT else _field(tag, entry))
    return _joined(pieces)
