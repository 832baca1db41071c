"""Nodes and graphs.

Every graph is closed: what a branch or body captures from outside is listed among its inputs, and
among the inputs of its node. So a branch, a body and a function are all just *called graphs*.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, Literal

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto

from engine.ir.attributes import NO_ATTRIBUTES, Attributes
from engine.ir.definitions import COPYING, INTERNAL_DOMAIN, RANDOM
from engine.ir.types import Type

CALLEE = ""
"""The key, in `Node.graphs`, of the function that a node calls."""


@dataclass(eq=False, slots=True)
class Node:
    op: str
    """`Add`, or `domain::OpType` outside the default domain."""
    inputs: tuple[str, ...]
    """Its own inputs, "" for an omitted one, then what each of its graphs captures."""
    outputs: tuple[str, ...]
    attributes: Attributes = NO_ATTRIBUTES
    graphs: dict[str, Graph] | None = None
    """The graphs that it calls, by attribute name."""
    proto: NodeProto | None = None
    """The node as it was read. It is written back as it is, so such a node is never edited: see `changed`."""
    detached: tuple[int, ...] = ()
    """The positions of the inputs that it passes no gradient to."""
    recomputed: bool = False
    """It repeats work of the forward graph, in place of a saved tensor."""

    @property
    def label(self) -> str:
        """How messages refer to the node."""
        return (self.proto.name if self.proto else "") or next(filter(None, self.outputs), self.op)

    @property
    def own_inputs(self) -> tuple[str, ...]:
        captured = sum(graph.captures for graph in (self.graphs or {}).values())
        return self.inputs[: len(self.inputs) - captured]

    def capture_positions(self, of: Graph) -> range:
        """Where, in `inputs`, the tensors that the graph `of` captures stand."""
        graphs = list((self.graphs or {}).values())
        start = len(self.own_inputs) + sum(graph.captures for graph in graphs[: graphs.index(of)])
        return range(start, start + of.captures)

    def captured_by(self, of: Graph) -> dict[str, str]:
        """What the graph `of` captures: by its name in that graph, its name among the node's inputs."""
        return {inner: self.inputs[at] for inner, at in zip(of.captured_inputs, self.capture_positions(of))}

    def renamed(self, names: Mapping[str, str]) -> Node:
        """A copy for another graph, with `names` replaced."""
        inputs, outputs = substituted(self.inputs, names), substituted(self.outputs, names)
        return Node(self.op, inputs, outputs, self.attributes, self.graphs, None, self.detached, self.recomputed)

    def changed(self, **fields: Any) -> Node:
        """A copy with other inputs, outputs or attributes, which keeps the node's name and metadata."""
        node = replace(self, **fields)
        if self.proto is not None and not node.graphs:
            proto = node.proto = copy(self.proto)
            proto.input[:], proto.output[:] = node.inputs, node.outputs
            del proto.attribute[:]
            proto.attribute.extend(node.attributes.protos)
        return node

    def rewired(self, names: Mapping[str, str]) -> Node:
        """`renamed`, for the same graph."""
        bare = self.renamed(names)
        return self.changed(inputs=bare.inputs, outputs=bare.outputs) if self.proto else bare

    def calling(self, others: Mapping[Graph, Graph]) -> Node:
        """A copy that calls `others` in place of the graphs that they stand for."""
        return replace(self, graphs={key: others.get(graph, graph) for key, graph in (self.graphs or {}).items()})


@dataclass(eq=False, slots=True)
class Graph:
    id: str
    kind: Literal["main", "function", "branch", "body"]
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    """In an order in which they can run."""
    types: dict[str, Type]
    """Of every tensor, and `ABSENT` for ""."""
    captures: int = 0
    """How many of the last inputs are captured from the enclosing graph."""
    initializers: dict[str, TensorProto] = field(default_factory=dict)
    passed: dict[str, None] = field(default_factory=dict)
    """The initializers that count as inputs, in order: a backward graph receives them and holds no copy."""
    weights: list[str] = field(default_factory=list)
    """Those of `passed` that can be trained."""
    operator: tuple[str, str, str] = ("", "", "")
    """For a function: its domain, name and overload."""
    source: GraphProto | FunctionProto | None = None

    @property
    def declared_inputs(self) -> list[str]:
        return self.inputs[: len(self.inputs) - self.captures]

    @property
    def captured_inputs(self) -> list[str]:
        return self.inputs[len(self.inputs) - self.captures :]

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def types_of(self, names: Iterable[str]) -> list[Type]:
        types = self.types
        return [types[name] for name in names]

    def taking(self, names: Iterable[str]) -> Graph:
        """A copy that has these among its inputs, and no longer among its initializers."""
        fed = dict.fromkeys([*self.inputs, *names])
        initializers = {name: tensor for name, tensor in self.initializers.items() if name not in fed}
        passed = {name: None for name in self.passed if name not in fed}
        return replace(self, inputs=list(fed), initializers=initializers, passed=passed)

    def called(self) -> list[Graph]:
        """The graphs that its nodes call directly."""
        return [graph for node in self.nodes if node.graphs for graph in node.graphs.values()]

    def family(self) -> list[Graph]:
        """This graph and all that it calls at any depth, each once, callers before their callees."""
        return list(reversed(self._callees_first({})))

    def copies(self) -> dict[Graph, Graph]:
        """A copy of each graph of the family, to add to. Only nodes that call no graph are shared."""
        copies: dict[Graph, Graph] = {}
        for graph in self._callees_first({}):
            copies[graph] = replace(
                graph,
                inputs=list(graph.inputs),
                outputs=list(graph.outputs),
                nodes=[node.calling(copies) if node.graphs else node for node in graph.nodes],
                types=dict(graph.types),
                initializers=dict(graph.initializers),
                passed=dict(graph.passed),
            )
        return copies

    def _callees_first(self, finished: dict[Graph, None]) -> dict[Graph, None]:
        for callee in reversed(self.called()):
            if callee not in finished:
                callee._callees_first(finished)
        finished[self] = None
        return finished


def substituted(names: tuple[str, ...], others: Mapping[str, str]) -> tuple[str, ...]:
    if len(names) == 1:
        return (others.get(names[0], names[0]),)
    return tuple([others.get(name, name) for name in names])


def types_at(types: Mapping[str, Type], names: tuple[str, ...]) -> tuple[Type, ...]:
    """Nearly every node has one input or two, which are looked up faster without a loop."""
    if len(names) == 2:
        return types[names[0]], types[names[1]]
    if len(names) == 1:
        return (types[names[0]],)
    return itemgetter(*names)(types) if names else ()


def changes_nothing(node: Node, types: Mapping[str, Type]) -> bool:
    return node.op in COPYING and types[node.inputs[0]].dtype == types[node.outputs[0]].dtype != 0


def is_random(node: Node, types: Mapping[str, Type]) -> bool:
    """Whether running `node` again may give other values. Such a node is never recomputed."""
    if node.graphs:
        family = {member for graph in node.graphs.values() for member in graph.family()}
        return any(_draws(inner, graph.types) for graph in family for inner in graph.nodes)
    return _draws(node, types)


def _draws(node: Node, types: Mapping[str, Type]) -> bool:
    if node.op == "Dropout":
        return len(node.inputs) > 2 and node.inputs[2] != "" and types[node.inputs[2]].value != (False,)
    if "::" in node.op and not node.graphs:
        # Of ONNX Runtime's operators the fused dropouts draw. Nothing says that anyone else's do not.
        return "Dropout" in node.op or not node.op.startswith(("com.microsoft", "ai.onnx", INTERNAL_DOMAIN))
    return node.op in RANDOM


def live_nodes(nodes: Sequence[Node], outputs: Iterable[str]) -> tuple[list[Node], list[str]]:
    """The nodes that `outputs` depend on, in order, and the tensors that those take from elsewhere."""
    missing = dict.fromkeys(outputs)
    kept = []
    for node in reversed(nodes):
        if len(node.outputs) == 1:  # Nearly all, which are spared a loop.
            if (name := node.outputs[0]) not in missing or not name:
                continue
            del missing[name]
        elif needed := missing.keys() & filter(None, node.outputs):
            for name in needed:
                del missing[name]
        else:
            continue
        kept.append(node)
        for name in node.inputs:
            missing[name] = None
    missing.pop("", None)
    kept.reverse()
    return kept, list(reversed(missing))


def ops_of(nodes: Iterable[Node]) -> list[str]:
    return [node.op for node in nodes]


def nodes_with(ops: Container[str], nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op in ops]


def inputs_of(nodes: Iterable[Node]) -> list[str]:
    names: list[str] = []
    for node in nodes:
        names += node.inputs
    return names


def outputs_of(nodes: Iterable[Node]) -> list[str]:
    names: list[str] = []
    for node in nodes:
        names += node.outputs
    return names


def without_identities(nodes: Sequence[Node], kept: Container[str] = ()) -> tuple[list[Node], dict[str, str]]:
    """`nodes` less each Identity whose output is not `kept`, and what the readers of those must read instead."""
    dropped, sources = set[Node](), dict[str, str]()
    for node in nodes_with({"Identity"}, nodes):
        if node.outputs[0] not in kept:
            sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
            dropped.add(node)
    return [node for node in nodes if node not in dropped] if dropped else list(nodes), sources


def unique(name: str, taken: Container[str]) -> str:
    """`name`, or `name_<n>` on a clash."""
    candidate, suffix = name, 0
    while candidate in taken:
        suffix += 1
        candidate = f"{name}_{suffix}"
    return candidate
