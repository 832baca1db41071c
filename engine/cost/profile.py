"""The cost of each node of a graph, and the size of each tensor."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from engine.cost.memory import Buffer, Lives, lives, peak_of
from engine.cost.operators import Cost, operator_cost, total
from engine.cost.sizes import Sizer
from engine.errors import Refused
from engine.ir.definitions import DEFINITIONS
from engine.ir.graph import Graph, Node
from engine.ir.inline import Inlined
from engine.ir.types import Type

_MOST = 2**61


@dataclass
class Profile:
    types: dict[str, Type]
    """With numbers for sizes."""
    buffers: dict[str, Buffer]
    costs: dict[Node, Cost] = field(default_factory=dict)
    scratch: dict[Node, int] = field(default_factory=dict)
    """What a node holds only while it runs: a kernel's own space, or the peak inside a branch or body."""

    @cached_property
    def cost(self) -> Cost:
        return total(list(self.costs.values()))

    def lives(self, graph: Graph, left_out: Iterable[str] = ()) -> Lives:
        """Of the profiled `graph`, without its inputs."""
        return lives(graph.nodes, self.buffers | dict.fromkeys(left_out, Buffer(0)), set(graph.outputs), self.scratch)

    def pattern(self, graph: Graph) -> Lives:
        """What ONNX Runtime's memory pattern covers: neither outputs nor kernels' own space."""
        inside_calls = {node: size for node, size in self.scratch.items() if node.graphs}
        return replace(self, scratch=inside_calls).lives(graph, graph.outputs)

    def peak(self, graph: Graph) -> int:
        return peak_of(self.lives(graph))


def profile(graph: Graph, sizer: Sizer, given: Mapping[str, Type] | None = None) -> Profile:
    """`graph` calls no functions. `given` are the types of inputs that the sizer cannot tell."""
    types = sizer.types_in(graph, given or {})
    buffer_of, cost_of = cache(Buffer.of), cache(partial(operator_cost, sizer.inference))
    result = Profile(types, {name: buffer_of(static_type) for name, static_type in types.items()})
    for node in graph.nodes:
        inputs = tuple([types[name] for name in node.inputs])
        if node.graphs:
            result.costs[node], result.scratch[node] = _control_flow(node, inputs, sizer)
        else:
            outputs = tuple([types[name] for name in node.outputs])
            result.costs[node] = cost_of(node.op, node.attributes, inputs, outputs)
            if scratch := DEFINITIONS[node.op].scratch:
                result.scratch[node] = scratch(*inputs)
    if result.cost.work + sum([buffer.size for buffer in result.buffers.values()]) >= _MOST:
        detail = "At these sizes the graph would take more than 2^61 FLOPs or bytes. Check dims and the input shapes."
        raise Refused("invalid_argument", detail)
    return result


def _control_flow(node: Node, inputs: Sequence[Type], sizer: Sizer) -> tuple[Cost, int]:
    """An If costs what its dearer branch does, and a loop its body once for each trip."""
    costs, peaks = [], []
    for called in (node.graphs or {}).values():
        given = dict(zip(called.captured_inputs, [inputs[at] for at in node.capture_positions(called)]))
        if node.op == "Loop":
            given |= {name: static_type.plain for name, static_type in zip(called.declared_inputs[2:], inputs[2:])}
        flat = Inlined(called).graph
        inner = profile(flat, sizer.nested(), given)
        costs.append(inner.cost)
        peaks.append(inner.peak(flat))
    trips = 1 if node.op == "If" else sizer.trips(node, inputs)
    dearest = max(costs, key=lambda cost: cost.work)
    return Cost(dearest.flops * trips, dearest.moved * trips), max(peaks)
