"""When a backward graph recomputes each node, and what is live meanwhile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import add

from engine.cost.operators import VIEWS
from engine.cost.profile import live_bytes, peak
from engine.ir.graph import Graph, Node


@dataclass
class Timeline:
    """In each method, `again` are forward nodes in their own order, and bytes leave out the graph's inputs."""

    graph: Graph
    """It reads forward tensors by their own names."""
    footprints: Mapping[str, int]
    scratch: Mapping[Node, int]

    def schedule(self, again: Sequence[Node]) -> list[Node]:
        """The graph's nodes, with each of `again` just before the first that needs it."""
        bursts: dict[int, list[Node]] = {}
        for node, position in zip(again, self._due(again)):
            bursts.setdefault(position, []).append(node)
        nodes = []
        for position, node in enumerate(self.graph.nodes):
            if position in bursts:
                nodes += bursts[position]
            nodes.append(node)
        return nodes + bursts.get(len(self.graph.nodes), [])

    def peak(self, again: Sequence[Node]) -> int:
        return peak(self.schedule(again), self.footprints, set(self.graph.outputs), self.scratch)

    def peak_at_least(self, again: Sequence[Node]) -> int:
        """Several times quicker, and usually equal: it overlooks only what lives and dies between two nodes."""
        ends, changes = dict(self._ends), [0] * (len(self.graph.nodes) + 2)
        for node, position in zip(reversed(again), reversed(self._due(again))):
            end = position
            if node.op in VIEWS:
                end = ends.get(node.outputs[0], end)
            else:
                for name in node.outputs:
                    changes[position] += self.footprints[name]
                    changes[ends.get(name, position)] -= self.footprints[name]
            for name in node.inputs[: 1 if node.op in VIEWS else None]:
                if ends.get(name, 0) < end:
                    ends[name] = end
        return int(max(map(add, self.own_bytes, accumulate(changes))))

    @cached_property
    def own_bytes(self) -> list[int]:
        """What is live at each node if nothing is recomputed."""
        return live_bytes(self.graph.nodes, self.footprints, set(self.graph.outputs), self.scratch)

    def _due(self, again: Sequence[Node]) -> list[int]:
        needed_at, end, positions = dict(self._starts), len(self.graph.nodes), []
        for node in reversed(again):
            position = min([needed_at.get(name, end) for name in node.outputs if name])
            positions.append(position)
            for name in node.inputs:
                if needed_at.get(name, end) > position:
                    needed_at[name] = position
        return positions[::-1]

    @cached_property
    def _starts(self) -> dict[str, int]:
        """The position of each input's first reader."""
        nodes, inputs = self.graph.nodes, set(self.graph.inputs)
        return {name: at for at in reversed(range(len(nodes))) for name in nodes[at].inputs if name in inputs}

    @cached_property
    def _ends(self) -> dict[str, int]:
        """The position after the last reader of each input or a view of it."""
        owner, outputs, ends = {name: name for name in self.graph.inputs}, set(self.graph.outputs), {}
        for at, node in enumerate(self.graph.nodes):
            for name in node.inputs:
                if name in owner:
                    ends[owner[name]] = at + 1
            if node.op in VIEWS and node.inputs[0] in owner and node.outputs[0] not in outputs:
                owner[node.outputs[0]] = owner[node.inputs[0]]
        return ends
