"""Backward graphs that the user gives: `calledGraphsGradInfo`, and the one posted to /stitch."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy

from onnx import AttributeProto, FunctionProto, ModelProto

from engine.autodiff.accumulate import zero_gradient
from engine.autodiff.carried import by_state_names, pass_on_unchanged
from engine.autodiff.paths import Names, Step
from engine.autodiff.rule_cache import Contributions
from engine.build.builder import current
from engine.build.control import inline
from engine.build.value import Value, named
from engine.errors import Refused, quoted
from engine.formats import decode
from engine.ir.attributes import NO_ATTRIBUTES, Attributes, make_attributes
from engine.ir.backward import Backward, Connection
from engine.ir.graph import CALLEE, Graph, Node
from engine.ir.model import Model
from engine.ir.read import read_companion, read_function
from engine.ir.schema import join_op, split_op
from engine.ir.types import Type, gradient_type, type_from_proto
from schemas.graphs import BwdGraphInfo, CalledGraphGradInfo

POSITIONAL = re.compile(r"(input|output)[_:]?(\d{1,6})")


class CustomGradients:
    def __init__(self, entries: Mapping[str, CalledGraphGradInfo]) -> None:
        self._entries = entries
        self._sources = {key: decode(entry.bwd_graph) for key, entry in entries.items() if entry.bwd_graph}
        self._graphs: dict[Graph, str] = {}
        self._ops = {join_op(*split_op(key)): key for key in entries if "::" in key}
        self._for_ops: dict[object, Backward] = {}
        self._written_for: dict[str, Node] = {}
        """For each entry, the node that it names, or else the first that it served."""

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def models(self) -> list[ModelProto]:
        return list(self._sources.values())

    @property
    def ops(self) -> Collection[str]:
        return self._ops

    def of(self, model: Model) -> "CustomGradients":
        """A copy that knows what each entry is for in `model`."""
        attached = copy(self)
        attached._ops, attached._graphs, attached._for_ops, attached._written_for = dict(self._ops), {}, {}, {}
        attached._attach(model)
        return attached

    def _attach(self, model: Model) -> None:
        """An entry for a function also serves its specializations that have none."""
        self._model = model
        for key in self._entries:
            op = join_op(*split_op(key))
            nodes = [node for node in _nodes(model) if _op_as_read(node) == op] if "::" in key else []
            if key in model.graphs or not nodes:
                named_graphs = [model.graph(key)]
            else:
                named_graphs = [
                    callee for node in nodes for callee in (node.graphs or {}).values() if callee.kind == "function"
                ]
            if model.main in named_graphs:
                raise _mismatch(key, "it names the main graph, which nothing calls")
            if named_graphs:
                self._ops.pop(op, None)
            for graph in model.graphs.values():
                if any(graph.source is other.source for other in named_graphs):
                    self._graphs[graph] = graph.id if graph.id in self._entries else key
        for node in _nodes(model) if self._graphs else ():
            if (callee := (node.graphs or {}).get(CALLEE)) and callee.id in self._entries:
                self._written_for.setdefault(callee.id, node)

    def has(self, graph: Graph) -> bool:
        return graph in self._graphs

    def covered_inputs(self, node: Node, graph: Graph | None) -> Collection[int] | None:
        if graph is None:
            return () if node.op in self._ops else None
        if graph not in self._graphs:
            return None
        given = {connection.fwd_id for connection in self._entries[self._graphs[graph]].expected_outputs}
        return [position for position, name in enumerate(graph.inputs) if name in given]

    def for_graph(self, graph: Graph, sources: Names, sinks: Names, node: Node) -> Backward:
        key = self._graphs[graph]
        entry = by_state_names(self._entries[key], graph) if graph.kind == "body" else self._entries[key]
        self._check_attributes(key, node)
        source = self._sources.get(key)
        backward = read_backward(self._model, graph, entry, source, node.attributes, strict=graph.id == key)
        _check_ends(backward)
        if graph.kind == "body":
            pass_on_unchanged(self._model, backward, sinks)
        _check_covers(backward, sources, sinks)
        return backward

    def operator_gradients(self, step: Step, g: list[Value | None]) -> Contributions | None:
        node = step.node
        if node.op not in self._ops:
            return None
        values = {f"{side}{i}": named(name) for side, names in _sides(node) for i, name in enumerate(names) if name}
        seeds = {f"output{i}": gradient for i, gradient in enumerate(g) if gradient}
        wanted = [f"input{position}" for position in step.wanted]
        backward = self._for_operator(node, {name: value.type.plain for name, value in values.items()})
        _check_covers(backward, wanted, seeds)
        arguments = [
            (seeds.get(fwd_id) or zero_gradient(values[fwd_id])) if is_gradient else values[fwd_id]
            for fwd_id, is_gradient in backward.inputs
        ]
        results = dict(zip(backward.outputs, inline(backward.graph, arguments)))
        return [(values[name].name, results[name]) for name in wanted]

    def _for_operator(self, node: Node, types: dict[str, Type]) -> Backward:
        if (case := (node.op, node.attributes, tuple(types.items()))) not in self._for_ops:
            key = self._ops[node.op]
            inputs, outputs = ([name for name in types if name.startswith(side)] for side in ("input", "output"))
            signature = Graph(key, "function", inputs, outputs, [], types)
            info, named_node = _by_position(self._entries[key], node.op, current().model)
            self._written_for.setdefault(key, named_node or node)
            self._check_attributes(key, node)
            self._for_ops[case] = read_backward(self._model, signature, info, self._sources.get(key), node.attributes)
            _check_ends(self._for_ops[case])
        return self._for_ops[case]

    def _check_attributes(self, key: str, node: Node) -> None:
        """One gradient serves nodes with different attributes only if it is a function that takes them."""
        first = self._written_for.setdefault(key, node)
        ours, theirs = _attributes(node), _attributes(first)
        differing = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
        for function in self._model.source.functions if differing and key not in self._sources else ():
            if function.name == self._entries[key].bwd_graph_id:
                differing -= {*function.attribute, *(default.name for default in function.attribute_proto)}
        if differing:
            raise _mismatch(
                key,
                f"it would serve the nodes {quoted([first.label, node.label])}, which differ in the attribute "
                f"{quoted(sorted(differing))}. Name as bwdGraphId a function of the model that takes that attribute, "
                "or give each form of a function its own entry",
            )


def _nodes(model: Model) -> Iterator[Node]:
    return (node for graph in model.graphs.values() for node in graph.nodes)


def _op_as_read(node: Node) -> str:
    """A call of a function may since have moved to another domain."""
    return join_op(node.proto.domain, node.proto.op_type) if node.proto else node.op


def _attributes(node: Node) -> dict[str, AttributeProto]:
    """With the defaults of the function that the node calls."""
    callee = (node.graphs or {}).get(CALLEE)
    defaults = callee.source.attribute_proto if callee and isinstance(callee.source, FunctionProto) else ()
    return {attribute.name: attribute for attribute in (*defaults, *node.attributes.protos)}


def _sides(node: Node) -> list[tuple[str, Sequence[str]]]:
    return [("input", node.inputs), ("output", node.outputs)]


def _by_position(info: BwdGraphInfo, op: str, model: Model) -> tuple[BwdGraphInfo, Node | None]:
    """An operator's tensors go by `input0`, `output0` and so on, or by their names at any one of its nodes.

    Returns the entry in the first form, and the node that it named, if any.
    """
    info = info.model_copy(deep=True)
    connections = [*info.expected_inputs, *info.expected_outputs]
    named_node = None
    for node in (node for node in _nodes(model) if node.op == op):
        places = {name: f"{side}{i}" for side, names in _sides(node) for i, name in enumerate(names)}
        if all(connection.fwd_id in places for connection in connections):
            named_node = node
            break
    else:
        places = {
            c.fwd_id: f"{match[1]}{int(match[2])}" for c in connections if (match := POSITIONAL.fullmatch(c.fwd_id))
        }
    for connection in connections:
        connection.fwd_id = places.get(connection.fwd_id, connection.fwd_id)
    return info, named_node


def read_backward(
    model: Model,
    forward: Graph,
    info: BwdGraphInfo,
    source: ModelProto | None,
    attributes: Attributes = NO_ATTRIBUTES,
    *,
    strict: bool = True,
) -> Backward:
    """A given backward graph, typed and checked by `forward`. `strict` holds it to the shapes it declares too."""
    inputs = [Connection(entry.fwd_id, entry.type == "FwdGrad") for entry in info.expected_inputs]
    outputs = [entry.fwd_id for entry in info.expected_outputs]
    if unknown := [name for name in (*(c.fwd_id for c in inputs), *outputs) if not name or name not in forward.types]:
        ends = quoted([*forward.inputs, *forward.outputs])
        detail = (
            f"The BwdGraphInfo names {quoted(unknown)}, but {quoted([forward.id])} has no such tensor. It has {ends}."
        )
        raise Refused("unknown_tensor", detail, tensors=[name[:200] for name in unknown[:100]])
    if any(entry.type != "FwdGrad" for entry in info.expected_outputs):
        raise _mismatch(forward.id, "every entry of expectedOutputs must be of type FwdGrad")
    types = [gradient_type(forward.types[name]) if is_gradient else forward.types[name] for name, is_gradient in inputs]
    if source is None:
        function = next((f for f in model.source.functions if f.name == info.bwd_graph_id), None)
        if function is None:
            missing = quoted([info.bwd_graph_id])
            detail = f"The entry for {quoted([forward.id])} has no bwdGraph, and the model has no function {missing}."
            raise Refused("unknown_graph", detail, graphs=[info.bwd_graph_id[:120]])
        _check_count(forward, "inputs", len(function.input), len(inputs))
        graph = read_function(model, function, attributes.protos, types)
    else:
        constants = {tensor.name for tensor in source.graph.initializer}
        declared = [entry for entry in source.graph.input if entry.name not in constants]
        _check_count(forward, "inputs", len(declared), len(inputs))
        if strict:
            _check_types(forward, "input", [type_from_proto(entry.type, lambda _: None) for entry in declared], types)
        graph = read_companion(model, source, types)
        graph.nodes[:0] = [Node("Constant", (), (n,), make_attributes(value=t)) for n, t in graph.initializers.items()]
        graph.initializers, graph.passed, graph.source = {}, {}, None
    _check_count(forward, "outputs", len(graph.outputs), len(outputs))
    _check_types(forward, "output", graph.types_of(graph.outputs), map(gradient_type, forward.types_of(outputs)))
    graph.id = model.new_id(f"{forward.id}_bwd" if source is None else info.bwd_graph_id or f"{forward.id}_bwd")
    graph.kind, graph.operator = "function", (forward.operator[0], graph.id, "")
    model.operators.add(graph.operator)  # Another given gradient may bring a function of this name.
    return Backward(forward, graph, inputs, outputs)


def _check_count(forward: Graph, side: str, actual: int, listed: int) -> None:
    if actual != listed:
        raise _mismatch(
            forward.id, f"the backward graph has {actual} {side}, but expected{side.title()} lists {listed}"
        )


def _check_types(forward: Graph, side: str, actual: Iterable[Type], expected: Iterable[Type]) -> None:
    for position, (have, need) in enumerate(zip(actual, expected)):
        fits = not have.dtype or not need.dtype or have.dtype == need.dtype
        if have.shape is not None and need.shape is not None:
            sizes = [(a, b) for a, b in zip(have.shape, need.shape) if isinstance(a, int) and isinstance(b, int)]
            fits = fits and len(have.shape) == len(need.shape) and all(a == b for a, b in sizes)
        if not fits:
            raise _mismatch(
                forward.id, f"{side} {position} of the backward graph is a {have}, where a {need} is needed"
            )


def _check_ends(backward: Backward) -> None:
    """A caller has gradients only of a called graph's outputs, and takes them only for its inputs."""
    forward = backward.forward
    if stray := [name for name in backward.provided if name not in forward.outputs]:
        raise _mismatch(forward.id, f"it takes the gradient of {quoted(stray)}, which is not among the outputs")
    if stray := [name for name in backward.outputs if name not in forward.inputs]:
        raise _mismatch(forward.id, f"it gives the gradient of {quoted(stray)}, which is not among the inputs")


def _check_covers(backward: Backward, sources: Iterable[str], sinks: Iterable[str]) -> None:
    """A gradient that is left out would silently be zero."""
    advice = "Add it, as zeros if that is meant, or cut the path with stopGradients"
    if missing := sorted(set(sources) - set(backward.outputs)):
        raise _mismatch(backward.forward.id, f"the gradient of the input {quoted(missing)} is needed. {advice}")
    if missing := sorted(set(sinks) - set(backward.provided)):
        raise _mismatch(backward.forward.id, f"it does not take the gradient that reaches {quoted(missing)}. {advice}")


def _mismatch(graph_id: str, why: str) -> Refused:
    return Refused(
        "invalid_grad_info",
        f"The BwdGraphInfo does not fit {quoted([graph_id])}: {why}.",
        graphs=[graph_id[:120]],
    )
