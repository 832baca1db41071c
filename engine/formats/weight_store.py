"""Keeps large initializers out of protobuf, which would copy them at every parse and write."""

import secrets
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from engine.errors import invalid_graph, quoted
from engine.formats import tensors, wire
from engine.formats.blobs import Bytes
from engine.formats.written import Written

Wanted = Callable[[TensorProto], bool]

_VALUE = (NodeProto.ATTRIBUTE_FIELD_NUMBER, AttributeProto.T_FIELD_NUMBER)
_RAW = TensorProto.RAW_DATA_FIELD_NUMBER
# Packed floats and doubles have the very bytes that raw data would.
_PACKED = {
    TensorProto.FLOAT_DATA_FIELD_NUMBER: TensorProto.FLOAT,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: TensorProto.DOUBLE,
}
_LARGE_NODE_BYTES = 2**16
_TABLES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL, TensorProto.DOUBLE)
"""A Constant node keeps these, since a target may have to fold or narrow them."""


class WeightStore:
    """Holds views of the bytes of large initializers. To the compiler they look like external data.

    Their `location` is random, so that no posted model can refer to it. It is never written out.
    """

    def __init__(self) -> None:
        self._location = f"#{secrets.token_hex(16)}"
        self._views: dict[str, memoryview] = {}
        self._size = 0

    def set_aside(self, model: memoryview) -> bytes:
        """The binary model without the bytes of its large weights, which the store keeps."""
        changes: dict[int, wire.Change] = {
            GraphProto.INITIALIZER_FIELD_NUMBER: self._extract,
            GraphProto.NODE_FIELD_NUMBER: self._extract_value,
        }
        return b"".join(_in_graph(model, changes, least=tensors.SMALL_BYTES))

    def hold(self, tensor: TensorProto, data: memoryview) -> None:
        tensors.point_to(tensor, self._location, self._size, len(data))
        self._views[str(self._size)] = data
        self._size += max(len(data), 1)

    def data(self, tensor: TensorProto) -> memoryview | None:
        """The tensor's bytes, if the store has them."""
        reference = tensors.reference(tensor)
        return self._views[reference["offset"]] if reference.get("location") == self._location else None

    def restore(self, model: ModelProto, wanted: Wanted | None = None) -> None:
        """Copy the bytes back into the model: all, or those of the `wanted` tensors."""
        for tensor in filter(wanted, tensors.all_tensors(model)) if self._views else ():
            if (data := self.data(tensor)) is not None:
                tensors.fill(tensor, bytes(data))

    def serialize(self, written: Written) -> list[Bytes]:
        """The whole binary model, in pieces, without copying the stored bytes."""
        model, skeleton = written.proto, written.binary()
        held = skeleton.count(self._location.encode()) if self._views else 0
        if not held:
            return [skeleton]
        changes: dict[int, wire.Change] = {GraphProto.INITIALIZER_FIELD_NUMBER: self._insert}
        if held := held - self._count(model.graph.initializer):
            changes[GraphProto.NODE_FIELD_NUMBER] = self._insert_value
            if held > self._count(attribute.t for node in model.graph.node for attribute in node.attribute):
                # Only the main graph's tensors can be spliced in, and the compiler moved one elsewhere.
                self.restore(model)
                return [written.binary()]
        return _in_graph(memoryview(skeleton), changes)

    def _count(self, among: Iterable[TensorProto]) -> int:
        return sum(self.data(tensor) is not None for tensor in among)

    def _extract_value(self, node: memoryview) -> list[Bytes]:
        if len(node) > _LARGE_NODE_BYTES:
            operator = wire.delimited_fields(node, (NodeProto.OP_TYPE_FIELD_NUMBER, NodeProto.DOMAIN_FIELD_NUMBER))
            if b"".join(node[content:end] for _, content, end in operator) == b"Constant":
                return wire.rewrite(node, _VALUE, partial(self._extract, but=_TABLES))
        return [node]

    def _insert_value(self, node: memoryview) -> list[Bytes]:
        return wire.rewrite(node, _VALUE, self._insert) if self._location.encode() in bytes(node) else [node]

    def _extract(self, message: memoryview, but: Container[int] = ()) -> list[Bytes]:
        fields = list(wire.delimited_fields(message, (_RAW, *_PACKED)))
        if len(fields) != 1:
            return [message]
        start, content, end = fields[0]
        tensor = TensorProto.FromString(b"".join((message[:start], message[end:])))
        stored_type = _PACKED.get(message[start] >> 3, tensor.data_type)
        size, needed = end - content, tensors.byte_size(tensor)
        if size <= tensors.SMALL_BYTES or stored_type != tensor.data_type or tensor.data_location or stored_type in but:
            return [message]
        if size != needed and but:  # The reader refuses it, and knows its name.
            return [message]
        if size != needed:
            name = str(tensor.name)
            raise invalid_graph(
                f"Initializer {quoted([name])} holds {size} bytes, but its type and shape need {needed}.",
                tensors=[name],
            )
        self.hold(tensor, message[content:end])
        return [tensor.SerializeToString()]

    def _insert(self, message: memoryview) -> list[Bytes]:
        tensor = TensorProto.FromString(bytes(message))
        if (data := self.data(tensor)) is None:
            return [message]
        tensors.clear_data(tensor)
        return [tensor.SerializeToString(), *wire.field(_RAW, [data])]


def _in_graph(model: memoryview, changes: Mapping[int, wire.Change], least: int = 0) -> list[Bytes]:
    return wire.rewrite(model, [ModelProto.GRAPH_FIELD_NUMBER], lambda graph: wire.changed(graph, changes, least))
