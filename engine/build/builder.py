"""Collects new nodes, typing each and merging equal ones as they come."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Literal, TypeVar, cast

from engine.ir.attributes import MOST_ENCODED, NO_ATTRIBUTES, Attributes, IntegerList, SmallTensor, make_attributes
from engine.ir.graph import Graph, Node, live_nodes, outputs_of, types_at
from engine.ir.inference import tensor_of
from engine.ir.model import Model
from engine.ir.types import INT64, Shape, Type

MOST_MERGEABLE = 16_384
"""Equal nodes lie close together, and a table of all would slow a very large graph down."""

T = TypeVar("T")
Step = tuple[str, Callable[[list[str]], Sequence[str]], Attributes, int, Sequence[Type], bool]
"""The arguments of `emit`, with a function that picks the inputs, and then whether the node may be merged."""

_current: ContextVar[Builder] = ContextVar("builder")
current = _current.get


class Builder:
    """New nodes may read any tensor of `forward` by name; `close` finds out which ones they did."""

    def __init__(self, model: Model, forward: Graph, parent: Builder | None = None) -> None:
        self.model = model
        self.forward = forward
        self.parent = parent
        self.nodes: list[Node] = []
        self.types: dict[str, Type] = parent.types if parent else dict(forward.types)
        self.producers: dict[str, Node] = parent.producers if parent else forward.producers()
        self.helpers: dict[str, Node] = parent.helpers if parent else {}
        """Nodes for the forward graph, which gets those that turn out to be needed."""
        self._extended: dict[Node, Node] = parent._extended if parent else {}
        """Forward nodes, each with the copy that gives further outputs."""
        self.inputs: list[str] = []
        self.merged: list[Node] = []
        """Each node that was asked for again."""
        self._shared: dict[Hashable, Any] = {}
        self.scalars: dict[tuple[float, int], Any] = {}
        self.vectors: dict[Shape, str] = {}
        self._emitted: dict[tuple[str, tuple[str, ...], Attributes, int], Node] = {}
        self._constants: dict[Type, str] = {}
        self.type_of = self.types.__getitem__
        self._inferred = model.inference.cache

    @contextmanager
    def active(self) -> Iterator[Builder]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def nested(self) -> Builder:
        """A builder for a branch or body. What it reads from this one is captured."""
        return Builder(self.model, self.forward, self)

    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        """The result of `build()`, cached for this graph. `key` must cover all that the result depends on."""
        if key not in self._shared:
            self._shared[key] = build()
        return cast(T, self._shared[key])

    def input(self, static_type: Type, name: str = "") -> str:
        self.inputs.append(name := name or next(self.model.names))
        self.types[name] = static_type
        return name

    def emit(
        self,
        op: str,
        inputs: tuple[str, ...],
        attributes: Attributes = NO_ATTRIBUTES,
        outputs: int = 1,
        results: Sequence[Type] = (),
    ) -> Node:
        """Add a node, or find an equal one. Its output types are inferred unless `results` gives them."""
        key = (op, inputs, attributes, outputs)
        if (node := self._emitted.get(key)) is not None:
            self.merged.append(node)
            return node
        if not results:
            case = (op, attributes, types_at(self.types, inputs), outputs)
            results = self._inferred.get(case) or self.model.inference.work_out(case)
        if outputs == 1:
            (name,) = lone = next(self.model.lone_outputs)
            node = self.producers[name] = Node(op, inputs, lone, attributes)
            self.types[name] = results[0]
            self.nodes.append(node)
        else:
            node = self.append(Node(op, inputs, (), attributes), results)
        if len(self._emitted) > MOST_MERGEABLE:
            self._emitted.clear()
        self._emitted[key] = node
        return node

    def replay(self, steps: Iterable[Step], tensors: list[str]) -> None:
        """`emit` for each step, without the cost of a call. Each step's outputs are added to `tensors`."""
        emitted, names, types, producers = self._emitted, self.model.lone_outputs, self.types, self.producers
        for op, pick, attributes, outputs, results, merges in steps:
            inputs = tuple(pick(tensors))
            if outputs == 1 and (not merges or (key := (op, inputs, attributes, 1)) not in emitted):
                (name,) = lone = next(names)
                node = producers[name] = Node(op, inputs, lone, attributes)
                types[name] = results[0]
                self.nodes.append(node)
                if merges:
                    emitted[key] = node
            else:
                node = self.emit(op, inputs, attributes, outputs, results)
            tensors += node.outputs
        if len(emitted) > MOST_MERGEABLE:
            emitted.clear()

    def append(self, node: Node, results: Sequence[Type]) -> Node:
        """Add a node whose output types the caller knows. It is never merged with another."""
        self.nodes.append(node)
        for static_type in results:
            self.add_output(node, static_type)
        return node

    def add_output(self, node: Node, static_type: Type, purpose: str = "") -> str:
        name = self.model.new_name(purpose) if purpose else next(self.model.names)
        node.outputs += (name,)
        self.types[name] = static_type
        self.producers[name] = node
        return name

    def is_forward(self, node: Node) -> bool:
        return any(name in self.forward.types for name in node.outputs if name)

    def give_outputs(self, node: Node, wanted: Mapping[int, Type]) -> tuple[str, ...]:
        """Have the node being differentiated give the outputs at these positions too. Returns all its outputs."""
        original, node = node, self._extended.get(node, node)
        outputs = [*node.outputs, *[""] * (max(wanted, default=-1) + 1 - len(node.outputs))]
        added: dict[str, Type] = {}
        for position, static_type in wanted.items():
            if not outputs[position]:
                outputs[position] = self.model.new_name("saved")
                added[outputs[position]] = static_type
        self.types.update(added)
        if is_forward := self.is_forward(node):
            self.forward.types.update(added)
        if added and is_forward and not node.graphs:  # The caller's graph shares it.
            node = self._extended[original] = node.changed(outputs=tuple(outputs))
        elif added:
            node.outputs = tuple(outputs)
        self.producers.update(dict.fromkeys(filter(None, outputs), node))
        return node.outputs

    def constant(self, static_type: Type) -> str:
        if (name := self._constants.get(static_type)) is None:
            node = self.append(Node("Constant", (), (), constant_attributes(static_type)), [static_type])
            name = self._constants[static_type] = node.outputs[0]
        return name

    def helper(
        self, op: str, inputs: tuple[str, ...], attributes: Attributes = NO_ATTRIBUTES, outputs: int = 1
    ) -> Node:
        """Like `emit`, but in the forward graph if that holds the inputs, so that they need not be saved."""
        if not self.forward.outputs or not all(name in self.forward.types or name in self.helpers for name in inputs):
            return self.emit(op, inputs, attributes, outputs)
        root = self
        while root.parent:
            root = root.parent
        if (node := root._emitted.get(key := (f"forward {op}", inputs, attributes, outputs))) is None:
            node = root._emitted[key] = Node(op, inputs, (), attributes)
            for static_type in self.model.inference(
                (op, attributes, tuple(self.types[name] for name in inputs), outputs)
            ):
                self.helpers[self.add_output(node, static_type, op.lower())] = node
        return node

    def close(
        self, graph_id: str, kind: Literal["main", "function", "branch", "body"], outputs: Sequence[str]
    ) -> Graph:
        """The graph that computes `outputs`. Its last inputs are the tensors that it reads from outside."""
        nodes, read = live_nodes(self.nodes, outputs)
        given = set(self.inputs)
        outside = [name for name in read if name not in given]
        copied = {
            name: node
            for name in outside
            if (node := constant_node(name, self.types[name], self.forward, self.producers.get(name)))
        }
        captured = [name for name in outside if name not in copied]
        if not self.parent:
            self._add_helpers(captured)
        nodes[:0] = copied.values()
        names = ["", *self.inputs, *captured, *outputs_of(nodes)]
        types = dict(zip(names, map(self.type_of, names)))
        return Graph(graph_id, kind, [*self.inputs, *captured], list(outputs), nodes, types, len(captured))

    def _add_helpers(self, needed: Sequence[str]) -> None:
        if self._extended:
            self.forward.nodes = [self._extended.get(node, node) for node in self.forward.nodes]
        for node in live_nodes(list(dict.fromkeys(self.helpers.values())), needed)[0]:
            self.forward.nodes.append(node)
            self.forward.types.update((name, self.types[name]) for name in node.outputs)


def constant_attributes(static_type: Type) -> Attributes:
    elements, shape = static_type.value, static_type.shape
    if static_type.dtype == INT64 and elements and shape is not None and len(shape) == 1:
        return IntegerList(elements)
    return number_attributes(static_type) if elements and len(elements) == 1 else _tensor_attributes(static_type)


def number_attributes(static_type: Type) -> Attributes:
    """One element as the attribute `value`: one object for equal ones, so that their nodes can be merged."""
    return _number_attributes(static_type, repr(static_type.value))


@lru_cache(maxsize=1024)
def _number_attributes(static_type: Type, spelling: str) -> Attributes:
    """`spelling` tells 0.0 from -0.0, which compare equal."""
    return _tensor_attributes(static_type)


def _tensor_attributes(static_type: Type) -> Attributes:
    tensor = tensor_of(static_type)
    return SmallTensor(tensor) if len(static_type.value or ()) <= MOST_ENCODED else make_attributes(value=tensor)


def constant_node(name: str, static_type: Type, graph: Graph, producer: Node | None) -> Node | None:
    """A node that makes the tensor `name` of `graph` from nothing, if it is a constant."""
    if producer is not None and producer.op == "Constant":
        return Node("Constant", (), (name,), producer.attributes)
    if name in graph.initializers and name not in graph.passed:
        return Node("Constant", (), (name,), make_attributes(value=graph.initializers[name]))
    if static_type.value is not None and static_type.constant is not None and not static_type.container:
        return Node("Constant", (), (name,), constant_attributes(static_type))
    return None
