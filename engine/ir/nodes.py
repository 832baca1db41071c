"""Reads, checks and types the nodes of one graph.

Nearly every node repeats an earlier one's operator, attributes and input types. Its result types then come from the
inference cache, and it needs no checking. Only a new case takes the slow path, `_check_and_infer`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    checker,
    numpy_helper,
    shape_inference,
)

from engine.errors import Refused, invalid_graph, quoted
from engine.formats.tensors import byte_size
from engine.ir.attributes import NO_ATTRIBUTES, Attributes
from engine.ir.definitions import CALLS_GRAPHS, DEFINITIONS, SPELLINGS
from engine.ir.graph import Graph, Node, types_at
from engine.ir.inference import Case
from engine.ir.model import Model
from engine.ir.schema import STANDARD_DOMAINS, input_dtypes, join_op, schema_of
from engine.ir.structure import check_nodes, in_running_order, undefined
from engine.ir.types import ABSENT, UNKNOWN, Type, dtype_name, type_from_proto, type_of_tensor, with_symbols
from engine.ir.upgrade import Rewrite, changed_between
from engine.ir.weights import is_bulky

FAULTS = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    RuntimeError,
    checker.ValidationError,
    shape_inference.InferenceError,
)
"""How ONNX, numpy and the shape rules answer a node that makes no sense."""


def explain(fault: Exception) -> str:
    lines = str(fault).strip().splitlines() or [type(fault).__name__]
    return lines[0].removeprefix("[ShapeInferenceError] ").removeprefix("[TypeInferenceError] ")[:300].rstrip(".") + "."


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain in STANDARD_DOMAINS else entry.domain: entry.version for entry in imports}


def declare(graph: Graph, names: Iterable[str], types: Iterable[Type]) -> None:
    for name, static_type in zip(names, types, strict=True):
        if name and name in graph.types:
            raise invalid_graph(f"The tensor {quoted([name])} is defined more than once.", tensors=[name[:120]])
        if name:
            graph.types[name] = static_type


def read_initializers(graph: Graph, proto: GraphProto) -> None:
    """Only the bytes of small initializers are looked at, and only a constant's value is relied on."""
    for tensor in proto.initializer:
        name = tensor.name
        try:
            static_type = type_of_tensor(tensor, with_value=name not in graph.passed)
            dtype_name(tensor.data_type)  # Raises for a number that is no type.
            if min(tensor.dims, default=0) < 0:
                raise ValueError("it has a negative size")
            if static_type.value is None and not is_bulky(tensor) and not 0 < len(tensor.raw_data) == byte_size(tensor):
                numpy_helper.to_array(tensor)  # Unlike ONNX's checker, this minds surplus data too.
        except FAULTS as fault:
            detail = f"The initializer {quoted([name])} is not valid: {explain(fault)}"
            raise invalid_graph(detail, tensors=[name[:120]]) from fault
        declare(graph, [name], [static_type])
        graph.initializers[name] = tensor
    for sparse in proto.sparse_initializer:
        declare(graph, [sparse.values.name], [Type(sparse.values.data_type, tuple(sparse.dims))])
        graph.passed[sparse.values.name] = None


class NodeReader(ABC):
    def __init__(self, model: Model, source: ModelProto, differentiable_ops: Collection[str]) -> None:
        self.model = model
        self._differentiable_ops = differentiable_ops
        self.functions = {
            (function.domain, function.name, function.overload): function for function in source.functions
        }
        self._attributes: dict[object, Attributes] = {}
        self._checked: set[tuple[str, Attributes, tuple[tuple[int, str], ...], int]] = set()
        self._declared: dict[Graph, dict[str, Type]] = {}
        self._nodes_read = 0
        self._context = checker.C.CheckerContext()
        self._context.ir_version = checker.DEFAULT_CONTEXT.ir_version
        self._context.opset_imports = model.opsets

    @abstractmethod
    def read_call(self, graph: Graph, node: Node, proto: NodeProto, opset: int) -> Sequence[Type] | None:
        """Read the graphs that `node` calls into it, and type its outputs. None if ONNX does not say how."""

    def read_nodes(self, graph: Graph, protos: Sequence[NodeProto], opset: int) -> None:
        """Add `protos`, written for `opset`, to `graph`, which holds its inputs already."""
        self._nodes_read += len(protos)
        check_nodes(self._nodes_read, self.model.limits)
        changes = changed_between(opset, self.model.opset)
        taken = {*graph.types, *(name for proto in protos for name in proto.output)} if changes else set()
        # ONNX asks for nodes in running order, and most files obey. The rest are sorted from the first stray node on.
        done = self._read_in_order(graph, protos, opset, changes, taken)
        if done < len(protos):
            self._read_in_order(graph, in_running_order(protos[done:], graph.types), opset, changes, taken)
        if missing := [name for name in graph.outputs if graph.types.get(name, ABSENT) is ABSENT]:
            raise undefined(missing)
        _make_node_names_unique(graph)

    def _read_in_order(
        self,
        graph: Graph,
        protos: Sequence[NodeProto],
        opset: int,
        changes: dict[str, list[Callable[[Rewrite], object]]],
        taken: set[str],
    ) -> int:
        """Stops before a node whose inputs are not defined yet. Returns how many were read.

        `changes` are the opset upgrades to apply, and `taken` the names that those must not use.
        """
        types, cache = graph.types, self.model.inference.cache
        for done, proto in enumerate(protos):
            op, inputs, outputs = proto.op_type, tuple(proto.input[:]), tuple(proto.output[:])
            if domain := proto.domain:
                op = join_op(domain, op)
            op = SPELLINGS.get(op, op)
            try:
                input_types = types_at(types, inputs)
            except KeyError:
                return done
            try:
                if op in changes:
                    self._read_in_order(graph, _upgraded(proto, graph, changes[op], taken), opset, {}, taken)
                    continue
                node = Node(op, inputs, outputs, NO_ATTRIBUTES, None, proto)
                if domain or op in CALLS_GRAPHS:
                    if (results := self._read_call_or_foreign(graph, node, proto, opset, input_types)) is None:
                        return done
                else:
                    if attributes := proto.attribute:
                        node.attributes = self._intern(attributes[:])
                    case = (op, node.attributes, input_types, len(outputs))
                    results = cache.get(case) or self._check_and_infer(graph, node, proto, case)
                if len(outputs) == 1 and outputs[0] not in types and not node.graphs:
                    types[outputs[0]] = results[0]  # The usual case of `declare`, without the call.
                else:
                    declare(graph, node.outputs, results)
            except FAULTS as fault:
                raise invalid_node(Node(op, inputs, outputs, proto=proto), input_types, fault) from fault
            graph.nodes.append(node)
        return len(protos)

    def _intern(self, protos: Sequence[AttributeProto]) -> Attributes:
        """Equal attributes become one object, so that cases can be compared by its identity."""
        key = protos[0].SerializeToString() if len(protos) == 1 else tuple([x.SerializeToString() for x in protos])
        if (attributes := self._attributes.get(key)) is None:
            if any(proto.ref_attr_name for proto in protos):
                raise ValueError("it refers to a function's attribute outside any function")
            attributes = self._attributes[key] = Attributes(protos)
        return attributes

    def _read_call_or_foreign(
        self, graph: Graph, node: Node, proto: NodeProto, opset: int, input_types: tuple[Type, ...]
    ) -> Sequence[Type] | None:
        """A node that may call graphs, or is of another domain. None if it captures what is not defined yet."""
        calls_function = (proto.domain, proto.op_type, proto.overload) in self.functions
        if plain := [a for a in proto.attribute if calls_function or a.type != AttributeProto.GRAPH]:
            node.attributes = self._intern(plain)
        if proto.domain == "com.microsoft":  # ONNX Runtime needs no import of its own domain.
            self.model.opsets.setdefault(proto.domain, 1)
        if proto.domain not in STANDARD_DOMAINS and proto.domain not in self.model.opsets:
            raise ValueError("the model imports no opset for its domain")
        try:
            results = self.read_call(graph, node, proto, opset)
        except NotDefinedYet:
            return None
        if results is not None:
            return results
        return self._check_and_infer(graph, node, proto, (node.op, node.attributes, input_types, len(node.outputs)))

    def _infer_custom(self, graph: Graph, node: Node, case: Case) -> Sequence[Type]:
        """For an operator that ONNX does not define."""
        self.model.custom_ops.add(node.op)
        results = self.model.inference(case)
        if node.op in DEFINITIONS and all(result.dtype for result in results):
            return results
        self.model.inference.cache.pop(case, None)  # Its next node may be declared differently.
        return self._declared_types(graph, node, results)

    def _check_and_infer(self, graph: Graph, node: Node, proto: NodeProto, case: Case) -> Sequence[Type]:
        op, attributes, input_types, outputs = case
        # The checks do not look at shapes, so one run serves all nodes of this form.
        kinds = tuple([(static_type.dtype, static_type.container) for static_type in input_types])
        if (form := (op, attributes, kinds, outputs)) in self._checked:
            return self.model.inference(case)
        if (schema := schema_of(op, self.model.opsets)) is None:
            return self._infer_custom(graph, node, case)
        if op != "Constant":
            checker.check_node(_in_default_domain(proto), self._context)
        dtypes = input_dtypes(schema, kinds)
        if all(static_type.dtype for static_type in input_types):
            self._checked.add(form)
        else:  # A custom operator's output has had no element type so far. The other inputs of its reader can tell it.
            input_types = tuple([static_type._replace(dtype=dtype) for static_type, dtype in zip(input_types, dtypes)])
            graph.types.update((name, static_type) for name, static_type in zip(node.inputs, input_types) if name)
        return self.model.inference((op, attributes, input_types, outputs))

    def _declared_types(self, graph: Graph, node: Node, inferred: Sequence[Type]) -> list[Type]:
        """Only for a custom operator are the model's annotations believed: nothing else tells its types."""
        if graph not in self._declared:
            source = graph.source or FunctionProto()
            entries = [*source.value_info, *(source.output if isinstance(source, GraphProto) else ())]
            sizes = {str(dim): dim for static_type in graph.types_of(graph.inputs) for dim in static_type.shape or ()}
            self._declared[graph] = {
                entry.name: with_symbols(
                    type_from_proto(entry.type, lambda name: sizes.get(name) if name != "?" else None)
                )
                for entry in entries
            }
        declared = self._declared[graph]
        assumed = UNKNOWN
        if node.op in self._differentiable_ops and node.inputs:
            assumed = Type(max(graph.types[node.inputs[0]].dtype, 0), None)
        return [
            static_type if static_type.dtype else declared.get(name, assumed)
            for name, static_type in zip(node.outputs, inferred)
        ]


class NotDefinedYet(Exception):
    """A branch or body captures a tensor that a later node defines."""


def _upgraded(
    proto: NodeProto, graph: Graph, changes: list[Callable[[Rewrite], object]], taken: set[str]
) -> list[NodeProto]:
    rewrite = Rewrite(proto, graph.types, taken)
    for change in changes:
        change(rewrite)
    return rewrite.nodes()


def _in_default_domain(proto: NodeProto) -> NodeProto:
    if proto.domain == "ai.onnx":
        proto.domain = ""
    return proto


def invalid_node(node: Node, input_types: Sequence[Type], fault: Exception) -> Refused:
    op, label = node.op, node.label[:120]
    given = (
        ", ".join(str(static_type)[:80] for static_type in input_types[:8] if static_type is not ABSENT) or "no inputs"
    )
    return invalid_graph(f"The {op[:80]} node {label!r}, given {given}, is not valid: {explain(fault)}", nodes=[label])


def _make_node_names_unique(graph: Graph) -> None:
    """ONNX Runtime refuses two nodes of one name."""
    names = [node.proto.name if node.proto else "" for node in graph.nodes]
    if len(distinct := set(names) - {""}) == len(names) - names.count(""):
        return
    for position, (node, name) in enumerate(zip(graph.nodes, names)):
        if name in distinct:
            distinct.remove(name)
        elif name and node.proto:
            node.proto = copy(node.proto)
            node.proto.name = f"{name}#{position}"
