"""Copies forward nodes into a backward graph, each just before its first use."""

from collections.abc import Collection, Iterable, Mapping

from engine.build.builder import constant_node
from engine.ir.attributes import Attributes, shared_attributes
from engine.ir.backward import Backward, Connection
from engine.ir.definitions import ELEMENTWISE, REARRANGING
from engine.ir.graph import Node, changes_nothing, inputs_of, is_random, substituted
from engine.ir.model import Model
from engine.ir.types import Type


def recompute(
    model: Model,
    backward: Backward,
    names: Collection[str],
    saved: Iterable[str] = (),
    producers: Mapping[str, Node] | None = None,
) -> list[str]:
    """Replace the `Fwd` inputs `names` by their computation.

    It starts from the inputs that stay, the forward graph's inputs and weights, and `saved`. A random
    draw is never repeated, so it stays or becomes an input too: those are returned, for the caller to save.
    A caller that has the forward graph's `producers` at hand passes them.
    """
    if not names:
        return []
    return _Recomputation(model, backward, set(names), saved, producers or backward.forward.producers()).run()


def cheap_to_repeat(backward: Backward) -> list[str]:
    """The saved tensors that an activation function makes of other saved ones, and that no product reads.

    The gate of a gated layer is one. Its gradient works out the same function anyway, so saving it gains no time.
    """
    producers, saved = backward.forward.producers(), set(backward.saved)

    def follows(name: str, depth: int) -> bool:
        node = producers.get(name)
        if not depth or node is None or node.op not in ELEMENTWISE or runs_once(node, backward.forward.types):
            return False
        return all(source in saved or follows(source, depth - 1) for source in node.inputs)

    heavily_read = set(inputs_of(node for node in backward.graph.nodes if node.op not in ELEMENTWISE))
    taken = zip(backward.graph.inputs, backward.inputs)
    return [c.fwd_id for name, c in taken if not c.is_gradient and name not in heavily_read and follows(c.fwd_id, 2)]


class _Recomputation:
    def __init__(
        self, model: Model, backward: Backward, names: set[str], saved: Iterable[str], producers: Mapping[str, Node]
    ) -> None:
        self.model, self.backward, self.producers = model, backward, producers
        forward, graph = backward.forward, backward.graph
        self.draws = [name for name in backward.saved if name in names and self._is_drawn(name)]
        names.difference_update(self.draws)
        self.pending: dict[str, str] = {}
        """The inputs still to replace: the forward tensor, by its name in the backward graph."""
        self.present = {"": ""}
        """The forward tensors that the backward graph has so far, with their names in it."""
        entries = zip(graph.inputs, backward.inputs)
        graph.inputs, backward.inputs = [], []
        for name, connection in entries:
            if not connection.is_gradient and connection.fwd_id in names:
                self.pending[name] = connection.fwd_id
                continue
            graph.inputs.append(name)
            backward.inputs.append(connection)
            if not connection.is_gradient:
                self.present[connection.fwd_id] = name
        self.reserved = {fwd_id: name for name, fwd_id in self.pending.items()}
        self.obtainable = {*forward.inputs, *forward.passed, *(name for name in saved if name not in names)}
        self.nodes: list[Node] = []

    def run(self) -> list[str]:
        graph, pending = self.backward.graph, self.pending
        replaced, names = set(pending), dict[str, str]()
        for node in graph.nodes:
            if not replaced.isdisjoint(node.inputs):
                for name in node.inputs:
                    if name in pending:
                        names[name] = self._supply(pending.pop(name))
                if substituted(node.inputs, names) != node.inputs:
                    node = node.renamed(names)
            self.nodes.append(node)
        for name in dict.fromkeys(graph.outputs):
            if name in replaced and (made := names.get(name) or self._supply(pending[name])) != name:
                self.nodes.append(Node("Identity", (made,), (name,)))
        graph.nodes = self.nodes
        return self.draws

    def _supply(self, fwd_id: str) -> str:
        stack = [fwd_id]
        while stack:
            if stack[-1] in self.present:
                stack.pop()
            elif missing := self._obtain(stack[-1]):
                stack += reversed(missing)
        return self.present[fwd_id]

    def _obtain(self, fwd_id: str) -> list[str]:
        """Make the tensor present, or return what has to be present first."""
        forward, producer = self.backward.forward, self.producers.get(fwd_id)
        node = constant_node(fwd_id, forward.types[fwd_id], forward, producer)
        if node or fwd_id not in self.obtainable:
            if node := node or (None if self._is_drawn(fwd_id) else producer):
                if missing := [name for name in node.inputs if name not in self.present]:
                    return missing
                # ONNX Runtime's optimizer can break a graph as it removes such nodes, so none is copied.
                if changes_nothing(node, forward.types):
                    self.present[fwd_id] = self.present[node.inputs[0]]
                else:
                    self.nodes.append(self._copy(node))
                return []
            self.draws.append(fwd_id)
        self.backward.graph.inputs.append(self._define(fwd_id))
        self.backward.inputs.append(Connection(fwd_id, is_gradient=False))
        return []

    def _copy(self, node: Node) -> Node:
        inputs, attributes = tuple([self.present[name] for name in node.inputs]), node.attributes
        if not updates_statistics(node):
            outputs = [name and self._define(name) for name in node.outputs]
        else:
            outputs = [self._define(node.outputs[0]), *(self.model.new_name("unused") for _ in node.outputs[1:])]
            self.backward.graph.types.update(zip(outputs[1:], self.backward.forward.types_of(node.outputs[1:])))
            attributes = leaving_statistics(node)
        return Node(node.op, inputs, tuple(outputs), attributes, node.graphs, None, node.detached, recomputed=True)

    def _define(self, fwd_id: str) -> str:
        """A name in the backward graph: the forward tensor's own, unless that is taken."""
        types = self.backward.graph.types
        name = self.reserved.pop(fwd_id, None) or (self.model.new_name(fwd_id) if fwd_id in types else fwd_id)
        types[name] = self.backward.forward.types[fwd_id]
        self.present.setdefault(fwd_id, name)
        return name

    def _is_drawn(self, fwd_id: str) -> bool:
        if (node := self.producers.get(fwd_id)) is None or node.op in REARRANGING:
            return False
        if updates_statistics(node):
            return fwd_id != node.outputs[0]
        return runs_once(node, self.backward.forward.types)


def runs_once(node: Node, types: Mapping[str, Type]) -> bool:
    """Whether running `node` again would give other values, or change something."""
    if is_random(node, types) or updates_statistics(node):
        return True
    return node.graphs is not None and any(
        updates_statistics(x) for called in node.graphs.values() for graph in called.family() for x in graph.nodes
    )


def updates_statistics(node: Node) -> bool:
    """ONNX Runtime moves the running statistics in place, so a copy of such a node must leave them as they are."""
    given = node.attributes
    return node.op == "BatchNormalization" and bool(given.get("training_mode")) and given.get("momentum") != 1


def leaving_statistics(node: Node) -> Attributes:
    return shared_attributes(**node.attributes | {"momentum": 1.0})
