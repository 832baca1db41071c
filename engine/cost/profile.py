"""The cost of each node of a graph, the size of each tensor, and the peak of live bytes."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate

from engine.cost.flat import Flat
from engine.cost.operators import VIEWS, Cost, footprint, operator_cost, total
from engine.cost.sizes import Sizer
from engine.ir.graph import Graph, Node
from engine.ir.types import Type


@dataclass
class Profile:
    types: dict[str, Type]
    """With numbers for sizes."""
    footprints: dict[str, int]
    costs: dict[Node, Cost] = field(default_factory=dict)
    scratch: dict[Node, int] = field(default_factory=dict)
    """The peak inside each node that has branches or a body."""

    @property
    def cost(self) -> Cost:
        return total(list(self.costs.values()))


def profile(graph: Graph, sizer: Sizer, given: Mapping[str, Type] | None = None) -> Profile:
    """`graph` calls no functions. `given` are the types of inputs that the sizer cannot tell."""
    types = sizer.types_in(graph, given or {})
    bytes_of, cost_of = cache(footprint), cache(operator_cost)
    result = Profile(types, {name: bytes_of(known) for name, known in types.items()})
    for node in graph.nodes:
        inputs = tuple([types[name] for name in node.inputs])
        if node.graphs:
            result.costs[node], result.scratch[node] = _control_flow(node, inputs, sizer)
        else:
            outputs = tuple([types[name] for name in node.outputs])
            result.costs[node] = cost_of(node.op, node.attributes, inputs, outputs)
    return result


def _control_flow(node: Node, inputs: Sequence[Type], sizer: Sizer) -> tuple[Cost, int]:
    """An If costs what its dearer branch does, and a loop its body once for each trip."""
    costs, peaks = [], []
    for called in (node.graphs or {}).values():
        given = dict(zip(called.captured_inputs, [inputs[at] for at in node.capture_positions(called)]))
        if node.op == "Loop":
            given |= {name: known.plain for name, known in zip(called.declared_inputs[2:], inputs[2:])}
        flat = Flat(called).graph
        inner = profile(flat, sizer.nested(), given)
        costs.append(inner.cost)
        peaks.append(peak(flat.nodes, inner.footprints, set(flat.outputs), inner.scratch))
    trips = 1 if node.op == "If" else sizer.trips(node, inputs)
    dearest = max(costs, key=lambda cost: cost.work)
    return Cost(dearest.flops * trips, dearest.moved * trips), max(peaks)


def peak(nodes: Sequence[Node], sizes: Mapping[str, int], outputs: Container[str], scratch: Mapping[Node, int]) -> int:
    return max(live_bytes(nodes, sizes, outputs, scratch))


def live_bytes(
    nodes: Sequence[Node], sizes: Mapping[str, int], outputs: Container[str], scratch: Mapping[Node, int]
) -> list[int]:
    """What `nodes` hold while each one runs, and at the end, if each tensor is freed after its last use."""
    owner: dict[str, str] = {}
    last_use: dict[str, int] = {}
    changes = [0] * (len(nodes) + 1)
    for step, node in enumerate(nodes):
        for name in node.inputs:
            if (name := owner.get(name, name)) in last_use:
                last_use[name] = step
        if node.op in VIEWS and node.outputs[0] not in outputs:
            owner[node.outputs[0]] = owner.get(node.inputs[0], node.inputs[0])
        elif node.op != "Constant":
            for name in node.outputs:
                changes[step] += sizes[name]
                if name not in outputs:
                    last_use[name] = step
            if node.graphs:
                changes[step] += scratch[node]
                changes[step + 1] -= scratch[node]
    for name, step in last_use.items():
        changes[step + 1] -= sizes[name]
    return list(accumulate(changes))
