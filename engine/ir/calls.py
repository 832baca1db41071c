"""Reads called graphs, each for the types that its call site gives it."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from engine.errors import quoted
from engine.ir.attributes import Attributes
from engine.ir.definitions import DEFINITIONS
from engine.ir.dims import Dim, Sym, is_natural, symbol
from engine.ir.graph import CALLEE, Graph, Node, unique
from engine.ir.model import Model
from engine.ir.nodes import NodeReader, NotDefinedYet, declare, opsets_of, read_initializers
from engine.ir.schema import join_op, operator_of
from engine.ir.structure import captured_names, subgraphs
from engine.ir.types import (
    ABSENT,
    INT64,
    Rebinding,
    Type,
    map_sizes,
    type_from_proto,
    with_symbols,
)


class CallReader(NodeReader):
    def __init__(self, model: Model, source: ModelProto, differentiable_ops: Collection[str] = ()) -> None:
        super().__init__(model, source, differentiable_ops)
        self._specializations: dict[object, Graph] = {}

    def merge_specializations(self, name: str) -> None:
        """Give the function `name` one form that serves all its calls, so that one backward graph does too."""
        if not any(key[1] == name for key in self.functions):
            return
        nodes = (node for graph in self.model.main.family() for node in graph.nodes if node.graphs)
        calls = [(node, callee) for node in nodes if (callee := (node.graphs or {}).get(CALLEE)) and callee.id == name]
        calls = [(node, callee) for node, callee in calls if callee.source is calls[0][1].source]
        forms = list(dict.fromkeys(callee for _, callee in calls))
        if len(forms) < 2 or not isinstance(function := forms[0].source, FunctionProto):
            return
        signatures = [form.types_of(form.inputs) for form in forms]
        if len({node.attributes for node, _ in calls}) > 1 or len({tuple(t.dtype for t in s) for s in signatures}) > 1:
            self.model.warnings.append(
                f"{quoted([name])} is called with different element types or attributes. This is the gradient for "
                "its first call; the other forms have ids of their own, which /inspect lists."
            )
            return
        merged = self.function(function, calls[0][0].attributes.protos, _generalized(signatures))
        for node, _ in calls:
            node.graphs = {CALLEE: merged}

    def read_call(self, graph: Graph, node: Node, proto: NodeProto, opset: int) -> Sequence[Type] | None:
        if function := self.functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._call(graph, node, function)
        sites = {a.name: Site(self, graph, a.g, opset) for a in proto.attribute if a.type == AttributeProto.GRAPH}
        results: list[Type] | None = None
        if read_graphs := DEFINITIONS[node.op].read_graphs:
            if set(sites) != read_graphs.keywords - {"node"}:
                raise ValueError("it lacks a branch or body, or has one of the wrong name")
            results = read_graphs(node, graph.types_of(node.inputs), **sites)
            if len(results) < len(node.outputs):
                raise ValueError(f"it has {len(node.outputs)} outputs, but its graph gives {len(results)}")
            listed = [*node.outputs, *[""] * len(results)][: len(results)]
            node.outputs = tuple(
                name or unique(f"{node.label}/unused{i}", graph.types) for i, name in enumerate(listed)
            )
        else:
            for site in sites.values():
                site.read([with_symbols(type_from_proto(entry.type, lambda _: None)) for entry in site.proto.input])
        if sites:
            node.graphs = {name: site.graph for name, site in sites.items()}
            node.inputs += tuple(name for site in sites.values() for name in site.captured)
        return results

    def _call(self, graph: Graph, node: Node, function: FunctionProto) -> list[Type]:
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise ValueError(f"the function has {len(function.input)} inputs and {len(function.output)} outputs")
        node.inputs += ("",) * (len(function.input) - len(node.inputs))
        # Axes and sizes are worth a specialization; a layer's number or a scale factor is not.
        actual = [
            static_type if static_type.dtype == INT64 and static_type.shape else static_type.plain
            for static_type in graph.types_of(node.inputs)
        ]
        key = (function.domain, function.name, function.overload, node.attributes, _pattern(actual))
        if key not in self._specializations:
            self._specializations[key] = self.function(function, node.attributes.protos, actual)
        callee = self._specializations[key]
        node.op, node.graphs = join_op(callee.operator[0], function.name), {CALLEE: callee}
        return result_types(callee, actual)[: len(node.outputs)]

    def function(self, proto: FunctionProto, attributes: Iterable[AttributeProto], actual: Sequence[Type]) -> Graph:
        graph = Graph(proto.name, "function", proto.input[:], proto.output[:], [], {"": ABSENT}, source=proto)
        graph.operator = operator_of(proto)
        if graph.operator[0] != proto.domain:
            self.model.opsets.setdefault(graph.operator[0], 1)
        declare(graph, graph.inputs, _parameters(actual))
        omitted = {name for name, static_type in zip(graph.inputs, actual) if static_type is ABSENT}
        body = FunctionProto(node=proto.node).node
        _bind(body, {a.name: a for a in (*proto.attribute_proto, *attributes)}, omitted)
        self.read_nodes(graph, body, opsets_of(proto.opset_import).get("", self.model.opset))
        return graph


class Site:
    """A branch or body, where it stands in the enclosing graph."""

    def __init__(self, reader: CallReader, outer: Graph, proto: GraphProto, opset: int) -> None:
        self.reader, self.proto, self.opset = reader, proto, opset
        self.captured = captured_names(proto)
        if any(name not in outer.types for name in self.captured):
            raise NotDefinedYet
        self.captured_types = outer.types_of(self.captured)

    def read(self, declared: Sequence[Type]) -> list[Type]:
        """Read the graph for these inputs. Returns its output types in the enclosing graph's terms."""
        initialized = {tensor.name for tensor in self.proto.initializer}
        names = [entry.name for entry in self.proto.input if entry.name not in initialized]
        if len(names) != len(declared):
            raise ValueError(f"its graph has {len(names)} inputs where {len(declared)} are needed")
        outputs, actual = [entry.name for entry in self.proto.output], [*declared, *self.captured_types]
        self.graph = graph = Graph(self.proto.name, "body", names + self.captured, outputs, [], {"": ABSENT})
        graph.captures, graph.source = len(self.captured), self.proto
        declare(graph, graph.inputs, _parameters(actual))
        read_initializers(graph, self.proto)
        self.reader.read_nodes(graph, self.proto.node, self.opset)
        return result_types(graph, actual)


def result_types(called: Graph, actual: Sequence[Type]) -> list[Type]:
    rebind = Rebinding(called.types_of(called.inputs), actual)
    return [rebind(static_type) for static_type in called.types_of(called.outputs)]


def _parameters(actual: Sequence[Type]) -> list[Type]:
    """The types with a symbol of the called graph's own for each size, so that it can find every size itself."""
    sizes = {dim: symbol(dim.name) for static_type in actual for dim in static_type.shape or () if isinstance(dim, Sym)}

    def parameter(size: Sym) -> Sym | None:
        return sizes.get(size) or (sizes.setdefault(size, symbol(size.name)) if is_natural(size) else None)

    return [static_type if static_type is ABSENT else map_sizes(static_type, parameter) for static_type in actual]


def _generalized(signatures: Sequence[Sequence[Type]]) -> list[Type]:
    """Input types that hold for every signature. Sizes that are equal within each one stay equal."""
    symbols: dict[tuple[Dim, ...], Sym] = {}

    def size(seen: tuple[Dim, ...]) -> Dim:
        return seen[0] if len(set(seen)) == 1 else symbols.setdefault(seen, symbol())

    def general(seen: tuple[Type, ...]) -> Type:
        shapes = [static_type.shape for static_type in seen if static_type.shape is not None]
        if len(set(seen)) == 1:
            return seen[0]
        ranked = len(shapes) == len(seen) and len(set(map(len, shapes))) == 1 and not seen[0].container
        return seen[0]._replace(shape=tuple(map(size, zip(*shapes))) if ranked else None, value=None)

    return list(map(general, zip(*signatures)))


def _pattern(actual: Sequence[Type]) -> tuple[Type, ...]:
    """Equal for two calls whose types differ only in what their symbolic sizes are called."""
    numbers: dict[Sym, object] = {}
    return tuple(
        map_sizes(static_type, lambda size: numbers.setdefault(size, (len(numbers), is_natural(size))))
        for static_type in actual
    )


def _bind(nodes: Iterable[NodeProto], attributes: Mapping[str, AttributeProto], omitted: set[str]) -> None:
    for node in nodes:
        for graph in subgraphs(node):
            _bind(graph.node, attributes, omitted)
        if omitted:
            node.input[:] = ["" if name in omitted else name for name in node.input]
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if (given := attributes.get(attribute.ref_attr_name)) is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(given)
                attribute.name = name


def scan_layout(attributes: Attributes, side: str, count: int) -> list[tuple[int, bool]]:
    """For each of Scan's scan inputs or outputs (`side`): its axis, and whether it runs backwards."""
    axes, directions = (attributes.get(f"scan_{side}_{what}", ()) for what in ("axes", "directions"))
    return [(axes[i] if i < len(axes) else 0, i < len(directions) and directions[i] == 1) for i in range(count)]
