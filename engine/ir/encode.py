"""Nodes and declarations straight to protobuf's encoding, which is twice as fast as by way of its messages.

Bytes are held as text here: see `wire.as_text`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from operator import attrgetter

from onnx import FunctionProto, GraphProto, NodeProto, TensorShapeProto, TypeProto, ValueInfoProto

from engine.errors import invalid_graph, quoted
from engine.formats.wire import as_text, field_as_text, length_as_text, tag_as_text
from engine.ir.attributes import Attributes, IntegerList
from engine.ir.definitions import INTERNAL_DOMAIN
from engine.ir.dims import Sym
from engine.ir.graph import Node
from engine.ir.types import Type, type_to_proto

BATCH = 256
"""So many nodes are joined at once. All of a large graph's would not stay in the processor's cache."""
SHORT = 512
PROBE = f"{INTERNAL_DOMAIN}::Probe"
"""It stands for all of a graph's probes, which are a seventh of a backward graph and need no nodes of their own."""


_INPUT, _OUTPUT, _OP_TYPE = (
    tag_as_text(NodeProto, "input"),
    tag_as_text(NodeProto, "output"),
    tag_as_text(NodeProto, "op_type"),
)
_NAME, _TYPE = tag_as_text(ValueInfoProto, "name"), tag_as_text(ValueInfoProto, "type")
_TENSOR, _SHAPE = tag_as_text(TypeProto, "tensor_type"), tag_as_text(TypeProto.Tensor, "shape")
_DIM, _DIM_NAME = tag_as_text(TensorShapeProto, "dim"), tag_as_text(TensorShapeProto.Dimension, "dim_param")


@cache
def _heads(tag: str) -> list[str]:
    """What a field starts with, for each short length. Looking it up is several times as fast as making it."""
    return [tag + length_as_text(length) for length in range(SHORT)]


def _utf8(name: str) -> str:
    return name.encode().decode("latin-1")


def _wiring(node: Node) -> str:
    """For any names. `add_nodes` has a faster way for those that are short and ASCII."""
    fields = [field_as_text(_INPUT, _utf8(name)) for name in node.inputs]
    return "".join(fields + [field_as_text(_OUTPUT, _utf8(name)) for name in node.outputs])


@lru_cache(maxsize=1024)
def _operator(op: str) -> str:
    return field_as_text(_OP_TYPE, _utf8(op))


def _ending(op: str, attributes: Attributes) -> str:
    """The fields of a node after its wiring. Empty if it is not plain: of another domain, or with large data."""
    return "" if "::" in op or attributes.encoded is None else _operator(op) + attributes.encoded


def _declared_type(name: str, static_type: Type) -> str:
    if not static_type.dtype:
        raise invalid_graph(
            f"The type of {quoted([name])} is needed but cannot be inferred. It comes from a custom "
            "operator: declare that operator's outputs in the graph's value_info.",
            tensors=[name[:120]],
        )
    if static_type.container or static_type.shape is None:
        return field_as_text(_TYPE, as_text(type_to_proto(static_type, attrgetter("name"))))
    sizes = "".join([_fixed_size(size) if isinstance(size, int) else _open_size(size) for size in static_type.shape])
    return field_as_text(_TYPE, field_as_text(_TENSOR, _element_type(static_type.dtype) + field_as_text(_SHAPE, sizes)))


@lru_cache(maxsize=1024)
def _fixed_size(size: int) -> str:
    return field_as_text(_DIM, as_text(TensorShapeProto.Dimension(dim_value=size)))


def _open_size(size: Sym | None) -> str:
    return field_as_text(_DIM, field_as_text(_DIM_NAME, _utf8(size.name)) if size and size.name else "")


@cache
def _element_type(dtype: int) -> str:
    return as_text(TypeProto.Tensor(elem_type=dtype))


def _probes(node: Node, tag: str) -> list[str]:
    """For each of its inputs, a Slice from 0 to 0. The attribute `stem` starts the names of the new tensors."""
    zero = node.attributes["stem"]
    bounds, ending = field_as_text(_INPUT, zero) * 2, _operator("Slice")
    pieces = [field_as_text(tag, field_as_text(_OUTPUT, zero) + _ending("Constant", IntegerList((0,))))]
    heads, reads, gives = _heads(tag), _heads(_INPUT), _heads(_OUTPUT)
    for number, name in enumerate(node.inputs):
        read = reads[len(name)] + name if len(name) < SHORT and name.isascii() else field_as_text(_INPUT, _utf8(name))
        output = f"{zero}_{number}_probe"
        body = f"{read}{bounds}{gives[len(output)]}{output}{ending}"
        pieces.append(heads[len(body)] + body if len(body) < SHORT else field_as_text(tag, body))
    return pieces


def _joined(pieces: list[str]) -> bytes:
    return "".join(pieces).encode("latin-1")


def add_nodes(
    into: GraphProto | FunctionProto, nodes: Sequence[Node], add_other: Callable[[Node], object]
) -> list[bytes]:
    """Returns the last nodes still encoded. `add_other` gets those that were read, or that are not plain."""
    tag, batches = tag_as_text(into, "node"), list[bytes]()
    heads, reads, gives = _heads(tag), _heads(_INPUT), _heads(_OUTPUT)
    endings: dict[str, dict[Attributes, str]] = defaultdict(dict)
    pending = iter(nodes)
    for _ in range(0, len(nodes), BATCH):
        pieces: list[str] = []
        for node in islice(pending, BATCH):
            ending = "" if node.proto or node.graphs else endings[node.op].get(node.attributes)
            if ending is None:
                ending = endings[node.op][node.attributes] = _ending(node.op, node.attributes)
            if not ending:
                if node.op == PROBE:
                    pieces += _probes(node, tag)
                    continue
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
                pieces.append(field_as_text(tag, _wiring(node) + ending))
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
    tag, pieces = tag_as_text(GraphProto, field), []
    heads, name_heads = _heads(tag), _heads(_NAME)
    for name in names:
        if name in whole:
            entry = as_text(whole[name])
        else:
            if (encoded := encoded_types.get(types[name])) is None:
                encoded = encoded_types[types[name]] = _declared_type(name, types[name])
            if len(name) < SHORT and name.isascii():
                entry = f"{name_heads[len(name)]}{name}{encoded}"
            else:
                entry = field_as_text(_NAME, _utf8(name)) + encoded
        pieces.append(heads[len(entry)] + entry if len(entry) < SHORT else field_as_text(tag, entry))
    return _joined(pieces)
