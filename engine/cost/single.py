"""The memory of one graph that holds both passes: a joint graph, or a training step."""

from collections.abc import Collection
from typing import NamedTuple

from engine.cost.memory import Memory, resident_peak
from engine.cost.profile import profile
from engine.cost.sizes import size_in_bytes
from engine.cost.step import StepCost
from engine.ir.backward import Backward
from engine.ir.graph import Graph
from engine.ir.inline import Inlined
from engine.ir.model import Model


class SingleGraph(NamedTuple):
    model: Model
    graph: Graph
    results: Collection[str]
    """The outputs that no way of stitching can shrink: gradients of inputs and weights, or a step's new state."""

    @staticmethod
    def of_joint(model: Model, joint: Graph, backward: Backward) -> "SingleGraph":
        given = {*backward.forward.inputs, *backward.forward.passed}
        gradients = zip(reversed(joint.outputs), reversed(backward.outputs))
        return SingleGraph(model, joint, [name for name, of in gradients if of in given])

    def memory(self, step: StepCost) -> Memory:
        """`step` is the cost of the pair that the graph was made of."""
        flat = Inlined(self.graph).graph
        found = profile(flat, step.sizer.nested())
        peak = resident_peak(found.lives(flat, self.results), planned=False) + step.bytes_of(step.pair.provided)
        given = sum(size_in_bytes(found.types[name]) for name in {*flat.inputs, *flat.initializers})
        total = resident_peak(found.lives(flat), planned=False) + given
        return Memory(peak, total, peak + resident_peak(found.pattern(flat), planned=False))
