"""From graphs back to a ModelProto."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from copy import copy
from operator import is_
from typing import Any

from google.protobuf.message import Message
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TypeProto,
    ValueInfoProto,
    helper,
)

from engine.formats.written import Written
from engine.ir.dims import Sym
from engine.ir.encode import add_nodes, declarations
from engine.ir.graph import CALLEE, Graph, Node, inputs_of, nodes_with, outputs_of
from engine.ir.model import Model
from engine.ir.schema import split_op
from engine.ir.types import Type, type_to_proto
from engine.ir.upgrade import BASE_OPSET

LOWEST_IR_VERSION = 8
"""The first with opset 17 and functions."""
POPART_IR_VERSION = 6
"""For the IPU target, the only one with an older opset."""
REWRITTEN = ("input", "output", "initializer", "value_info")
MOST_INSERTED = 128
"""Each node that is put before the copied ones moves them all."""

Scopes = tuple[tuple[Container[str], Container[str]], ...]
"""For each enclosing graph: its tensors, and those of them that the enclosing node has yet to make."""


def write_model(model: Model, graph: Graph) -> Written:
    """A model whose main graph is `graph`. One that was read keeps its metadata."""
    proto = ModelProto(producer_name="gradstitch")
    if graph.source is not None and graph.source is model.main.source:
        _copy_fields(proto, model.source, but=("graph", "functions", "opset_import"))
    proto.ir_version = (
        max(model.source.ir_version, LOWEST_IR_VERSION) if model.opset >= BASE_OPSET else POPART_IR_VERSION
    )
    writer = Writer(model)
    written = Written(proto, writer.main(proto.graph, graph))
    for function in writer.functions:  # Grows as functions that call others are written.
        writer.function(proto.functions.add(), function)
    proto.functions.reverse()
    if graph is model.main:
        proto.functions.extend(model.uncalled)
    proto.opset_import.extend(writer.imports)
    return written


class Writer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.functions: list[Graph] = []
        self.imports = [helper.make_opsetid(*entry) for entry in model.opsets.items()]

    def main(self, proto: GraphProto, graph: Graph) -> dict[int, list[bytes]]:
        """Returns the fields that it leaves encoded."""
        source = graph.source if isinstance(graph.source, GraphProto) else GraphProto()
        if not self._copy_at_once(proto, graph, source):
            _copy_fields(proto, source, but=("node", *REWRITTEN))
        proto.name = graph.id
        described = {entry.name: entry for entry in source.input[:]}
        # From IR version 4 an initializer may be listed among the inputs, to let callers override it.
        listable = {*graph.inputs, *(graph.initializers if self.model.source.ir_version >= 4 else ())}
        inputs = dict.fromkeys([*filter(listable.__contains__, described), *graph.inputs])
        described = {entry.name: entry for entry in source.output} | described
        proto.initializer.extend(graph.initializers.values())
        return {
            GraphProto.INPUT_FIELD_NUMBER: [self._declare("input", list(inputs), graph, described)],
            GraphProto.OUTPUT_FIELD_NUMBER: [self._declare("output", graph.outputs, graph, described)],
            GraphProto.NODE_FIELD_NUMBER: self._nodes(proto, graph, {}, ()),
        }

    def _copy_at_once(self, proto: GraphProto, graph: Graph, source: GraphProto) -> bool:
        """Ten times as fast as node by node. It applies if all but the first few nodes of `source` are unchanged."""
        if not (theirs := source.node[:]):
            return False
        ours = [None if node.graphs else node.proto for node in graph.nodes]
        end = next((at for at in range(len(ours), 0, -1) if ours[at - 1] is theirs[-1]), 0)
        unchanged = [*map(is_, reversed(theirs), reversed(ours[:end])), False].index(False)
        if not unchanged or end - unchanged > MOST_INSERTED:
            return False
        proto.CopyFrom(source)
        for field in REWRITTEN:
            proto.ClearField(field)
        del proto.node[: len(theirs) - unchanged]
        first = GraphProto()
        first.MergeFromString(b"".join(add_nodes(first, graph.nodes[: end - unchanged], self._adder(first, graph))))
        for position, node in enumerate(first.node):
            proto.node.insert(position, node)
        return True

    def function(self, proto: FunctionProto, graph: Graph) -> None:
        if isinstance(graph.source, FunctionProto):
            _copy_fields(proto, graph.source, but=("node", "input", "output", "opset_import", "value_info"))
        proto.domain, proto.name, overload = graph.operator
        proto.ClearField("overload")
        if overload:
            proto.overload = overload
        proto.opset_import.extend(self.imports)
        proto.input.extend(graph.inputs)
        proto.MergeFromString(b"".join(self._nodes(proto, graph, {}, ())))
        proto.output.extend(self._own_outputs(proto, graph, {}))

    def _subgraph(self, proto: GraphProto, graph: Graph, captured: Sequence[str], visible: Scopes) -> None:
        proto.name = graph.id
        names = {inner: outer for inner, outer in zip(graph.captured_inputs, captured) if inner != outer}
        # No name may hide one of an enclosing graph.
        captures = set(graph.captured_inputs)
        for name in graph.types:
            if name and name not in captures and any(name in types and name not in hidden for types, hidden in visible):
                names[name] = self.model.new_name(name)
        for name in graph.declared_inputs:
            proto.input.add(name=names.get(name, name), type=_type(graph.types[name], nested=True))
        for name, tensor in graph.initializers.items():
            proto.initializer.append(tensor)
            proto.initializer[-1].name = names.get(name, name)
        source = graph.source if isinstance(graph.source, GraphProto) else GraphProto()
        proto.sparse_initializer.extend(source.sparse_initializer)
        proto.MergeFromString(b"".join(self._nodes(proto, graph, names, visible)))
        # ONNX Runtime needs the rank of a body's outputs, so where none was inferred the declared one stays.
        declared = {entry.name: entry.type for entry in source.output if graph.kind == "body"}
        for name, written in zip(graph.outputs, self._own_outputs(proto, graph, names)):
            static_type = graph.types[name]
            inferred = _type(static_type, nested=True) if static_type.dtype else None
            proto.output.add(name=written, type=declared.get(name, inferred) if static_type.shape is None else inferred)

    def _own_outputs(self, proto: GraphProto | FunctionProto, graph: Graph, names: Mapping[str, str]) -> list[str]:
        """Runtimes want each output of a called graph to come from a node, and to be listed once."""
        unavailable = {*graph.inputs, *graph.initializers}
        outputs = []
        for name in graph.outputs:
            outputs.append(written := names.get(name, name))
            if name in unavailable:
                outputs[-1] = self.model.new_name("output")
                proto.node.add(op_type="Identity", input=[written], output=outputs[-1:])
            unavailable.add(name)
        return outputs

    def _nodes(
        self, proto: GraphProto | FunctionProto, graph: Graph, names: Mapping[str, str], outer: Scopes
    ) -> list[bytes]:
        """Add the nodes that `proto` does not hold yet. The last ones come back encoded instead."""
        add_one = self._adder(proto, graph, names, outer)
        if self.model.custom_ops and (isinstance(proto, GraphProto) or self.model.source.ir_version >= 10):
            for name in _beyond_inference(graph, self.model.custom_ops):
                if graph.types[name].dtype > 0 and name not in graph.outputs:
                    proto.value_info.add(
                        name=names.get(name, name), type=_type(graph.types[name], graph.kind != "main")
                    )
        nodes = graph.nodes[len(proto.node) :] if proto.node else graph.nodes
        if not names:
            return add_nodes(proto, nodes, add_one)
        for node in nodes:
            add_one(node)
        return []

    def _adder(
        self, proto: GraphProto | FunctionProto, graph: Graph, names: Mapping[str, str] = {}, outer: Scopes = ()
    ) -> Callable[[Node], None]:
        declares_scans = self.model.portable and isinstance(proto, GraphProto) and not outer

        def add_one(node: Node) -> None:
            if declares_scans and node.op == "Scan" and node.proto is None:
                proto.value_info.extend(_scanned(node, graph))
            if node.graphs or names or node.proto is None:
                self._rewrite(proto.node.add(), node, graph, names, outer)
            else:
                proto.node.append(node.proto)

        return add_one

    def _rewrite(self, proto: NodeProto, node: Node, graph: Graph, names: Mapping[str, str], outer: Scopes) -> None:
        if node.proto is not None:
            _copy_fields(proto, node.proto, but=("input", "output", "attribute", "op_type", "domain", "overload"))
        node = node.renamed(names)
        graphs = node.graphs or {}
        proto.input.extend(node.own_inputs)
        proto.output.extend(node.outputs)
        proto.attribute.extend(node.attributes.protos)
        callee = graphs.get(CALLEE)
        domain, proto.op_type, overload = callee.operator if callee else (*split_op(node.op), "")
        proto.MergeFrom(NodeProto(domain=domain or None, overload=overload or None))
        if callee:
            # Stitching may have given the function more outputs than this call uses.
            proto.output[:] = [name or next(self.model.names) for name in node.outputs]
            proto.output.extend(next(self.model.names) for _ in callee.outputs[len(node.outputs) :])
            if callee not in self.functions:
                self.functions.append(callee)
        elif graphs:
            visible = (*outer, (graph.types, node.outputs))
            for attribute, called in graphs.items():
                captured = [node.inputs[position] for position in node.capture_positions(called)]
                self._subgraph(
                    proto.attribute.add(name=attribute, type=AttributeProto.GRAPH).g,
                    called,
                    captured,
                    visible,
                )

    def _declare(self, field: str, names: list[str], graph: Graph, described: Mapping[str, ValueInfoProto]) -> bytes:
        whole = {}
        for name in described.keys() & names:
            entry, static_type = described[name], graph.types[name]
            if entry.doc_string or entry.metadata_props or static_type.container or not static_type.dtype:
                entry = whole[name] = copy(entry)
                if static_type.dtype and not (static_type.container and name in graph.inputs):
                    entry.type.CopyFrom(_type(static_type, nested=False))
        return declarations(field, names, graph.types, whole, self.model.encoded_types)


def _beyond_inference(graph: Graph, custom_ops: Container[str]) -> list[str]:
    """The tensors whose types a runtime must be told: what custom operators give, and the views that they read.

    ONNX Runtime's EmbedLayerNormalization insists on shapes, which a barrier's Reshape hides.
    """
    custom = list(nodes_with(custom_ops, graph.nodes))
    views = set(outputs_of(nodes_with({"Reshape"}, graph.nodes)))
    return list(dict.fromkeys([*outputs_of(custom), *filter(views.__contains__, inputs_of(custom))]))


def _scanned(node: Node, graph: Graph) -> Iterator[ValueInfoProto]:
    """The open sizes that a Scan's body works on. tract needs them, and loses them at a barrier or ConvTranspose."""
    states = len(node.own_inputs) - node.attributes["num_scan_inputs"]
    axes = [None] * states + list(node.attributes.get("scan_input_axes") or [0] * (len(node.own_inputs) - states))
    for name, axis in dict(zip(node.own_inputs, axes)).items():
        static_type = graph.types[name]
        if name not in graph.inputs and name not in graph.outputs and static_type.shape and not static_type.is_sized:
            shape: Any = [size if isinstance(size, int) or _is_plain(size) else None for size in static_type.shape]
            if axis is not None:
                shape[axis] = None
            yield ValueInfoProto(name=name, type=_type(Type(static_type.dtype, tuple(shape)), nested=False))


def _is_plain(size: Sym | None) -> bool:
    return bool(size and size.atom and not size.atom.function)


def _type(static_type: Type, nested: bool) -> TypeProto:
    """Within a called graph sizes go unnamed: a name would claim the same size for every call."""
    return type_to_proto(static_type, lambda size: "" if nested else size.name)


def _copy_fields(to: Message, source: Message, but: Container[str]) -> None:
    kept = {field.name: value for field, value in source.ListFields() if field.name not in but}
    to.MergeFrom(type(source)(**kept))
