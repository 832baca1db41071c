"""A graph as runtimes run it: function calls are expanded, and a Cast that changes nothing is an Identity."""

from dataclasses import replace

from engine.ir.amend import add_outputs
from engine.ir.graph import CALLEE, Graph, Node, changes_nothing, unique
from engine.ir.model import Model
from engine.ir.types import Rebinding

Calls = tuple[Node, ...]
"""A call in the graph, a call in its function, and so on inward."""


class Flat:
    """The graph's own tensors keep their names. One inside a call is `<the call's output>/<its name>`."""

    def __init__(self, source: Graph) -> None:
        self.source = source
        self.graph = replace(source, nodes=[], types=dict(source.types))
        self.copied_from: dict[Node, Calls] = {}
        """For a node out of a function: the calls that lead to it, then the node itself."""
        self._origins: dict[str, tuple[Calls, str]] = {}
        for node in source.nodes:
            if node.graphs and CALLEE in node.graphs:
                self._expand(node, (node,))
            else:
                self._add(node, ())

    def expose(self, model: Model, name: str) -> None:
        """Make `name` a tensor of the source graph, by handing it out through the calls around it."""
        calls, inner = self._origins.get(name, ((), name))
        for owner, call in reversed(list(zip([self.source, *map(_callee, calls)], calls))):
            callee = _callee(call)
            add_outputs(model, callee, [inner])
            position = callee.outputs.index(inner)
            outputs = [*call.outputs, *[""] * (position + 1 - len(call.outputs))]
            if not outputs[position]:
                outputs[position] = name if owner is self.source else model.new_name("saved")
                rebind = Rebinding(callee.types_of(callee.inputs), owner.types_of(call.inputs))
                owner.types[outputs[position]] = rebind(callee.types[inner])
                call.outputs = tuple(outputs)
            inner = outputs[position]

    def _expand(self, call: Node, calls: Calls) -> None:
        """`call` is the last of `calls`, in the flat graph's names."""
        callee, types = _callee(call), self.graph.types
        rebind = Rebinding(callee.types_of(callee.inputs), self.graph.types_of(call.inputs))
        names = dict(zip(callee.inputs, call.inputs))
        results = [(inner, outer) for inner, outer in zip(callee.outputs, call.outputs) if outer]
        for inner, outer in results:
            names.setdefault(inner, outer)
        prefix = call.label
        for node in callee.nodes:
            for inner in node.outputs:
                if inner and inner not in names:
                    name = names[inner] = unique(f"{prefix}/{inner}", types)
                    types[name] = rebind(callee.types[inner])
                    self._origins[name] = (calls, inner)
            copy = node.renamed(names)
            if node.graphs and CALLEE in node.graphs:
                self._expand(copy, (*calls, node))
            else:
                self._add(copy, (*calls, node))
        for inner, outer in results:
            if names[inner] != outer:
                self._add(Node("Identity", (names[inner],), (outer,)), calls)

    def _add(self, node: Node, calls: Calls) -> None:
        if node.op == "Cast" and changes_nothing(node, self.graph.types):
            node = Node("Identity", node.inputs, node.outputs)
        self.graph.nodes.append(node)
        if calls:
            self.copied_from[node] = calls


def _callee(call: Node) -> Graph:
    return (call.graphs or {})[CALLEE]
