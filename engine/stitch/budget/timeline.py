"""When a backward graph recomputes each node, and how long each buffer then lives."""

from collections.abc import Container, Iterable, Mapping, Sequence
from operator import itemgetter

import numpy as np

from engine.cost.memory import Buffer, Lives, lives
from engine.ir.graph import Graph, Node

_APART = 2**24
"""The steps between two of the graph's own nodes, which leave room for all that are recomputed."""


class Timeline:
    """`graph` reads forward tensors by their own names. `again` are forward nodes, in their own order."""

    def __init__(self, graph: Graph, buffers: Mapping[str, Buffer], scratch: Mapping[Node, int]) -> None:
        self.graph, self.buffers, self.scratch = graph, buffers, scratch
        self._outputs, inputs = set(graph.outputs), set(graph.inputs)
        self._steps = range(_APART, _APART * (len(graph.nodes) + 1), _APART)
        ends: dict[str, int] = {}
        self._lives = lives(graph.nodes, buffers, self._outputs, scratch, self._steps, ends)
        self._last_reads = {name: ends[name] for name in graph.inputs if name in ends}
        timed = zip(reversed(self._steps), reversed(graph.nodes))
        self._first_reads = {name: step for step, node in timed for name in node.inputs if name in inputs}

    def schedule(self, again: Sequence[Node]) -> list[Node]:
        """The graph's nodes, with each of `again` just before the first that needs it."""
        timed = [*zip(self._steps, self.graph.nodes), *zip(self._steps_of(again), again)]
        return [node for _, node in sorted(timed, key=itemgetter(0))]

    def lives(self, again: Sequence[Node]) -> Lives:
        """Those of `schedule(again)`, without the graph's inputs."""
        return self._lives_with(again, dict(self._last_reads))

    def joint_lives(
        self, forward: Sequence[Node], outputs: Container[str], saved: Iterable[str], again: Sequence[Node]
    ) -> Lives:
        """Those of `forward` and `schedule(again)` as one graph, in which a saved tensor ends with its last reader."""
        backward = self._lives_with(again, ends := dict(self._last_reads))
        ends = {name: ends[name] for name in saved if name in ends}
        return np.concatenate([lives(forward, self.buffers, outputs, self.scratch, ends=ends), backward])

    def _lives_with(self, again: Sequence[Node], ends: dict[str, int]) -> Lives:
        added = lives(again, self.buffers, self._outputs, self.scratch, self._steps_of(again), ends)
        return np.concatenate([self._lives, added])

    def _steps_of(self, again: Sequence[Node]) -> list[int]:
        due, end, steps = dict(self._first_reads), self._steps.stop, list[int]()
        for node in reversed(again):
            step = min([due.get(name, end) for name in node.outputs if name])
            steps.append(step - len(steps) - 1)
            for name in node.inputs:
                if due.get(name, end) > step:
                    due[name] = step
        return steps[::-1]
