"""How the inputs and outputs of a node connect to those of the graphs that it calls."""

from typing import NamedTuple

from engine.ir.definitions import CONTROL_FLOW, READS_SHAPE, SELECTING
from engine.ir.graph import CALLEE, Graph, Node


class Carried(NamedTuple):
    """A value that a Loop or a Scan hands from one iteration to the next."""

    initial: int
    """Its position among the node's inputs."""
    before: str
    after: str
    final: str
    """The node's output."""


class Wiring(NamedTuple):
    graph: Graph
    inputs: list[tuple[int, str]]
    """A position among the node's inputs, and the graph's input that it feeds."""
    outputs: list[tuple[str, str]]
    """An output of the graph, and the node's output that it becomes."""
    carried: list[Carried]


def is_wired(node: Node) -> bool:
    return node.graphs is not None and (node.op in CONTROL_FLOW or CALLEE in node.graphs)


def wiring_of(node: Node, graph: Graph) -> Wiring:
    # A Loop's trip count and condition, and its body's counterparts, carry no gradient.
    skipped_inputs, skipped_outputs = (2, 1) if node.op == "Loop" else (0, 0)
    inputs = list(enumerate(graph.declared_inputs))[skipped_inputs:]
    outputs = list(zip(graph.outputs[skipped_outputs:], node.outputs))
    count = len(inputs) - node.attributes.get("num_scan_inputs", 0) if graph.kind == "body" else 0
    carried = [Carried(*entry, *result) for entry, result in zip(inputs[:count], outputs)]
    return Wiring(graph, inputs + list(zip(node.capture_positions(graph), graph.captured_inputs)), outputs, carried)


def looked_up(body: Graph) -> set[str]:
    """The captured tensors of which the body only reads parts."""
    parts, wholes = set[str](), set(body.outputs)
    for node in body.nodes:
        if node.op in SELECTING:
            parts.add(node.inputs[0])
        wholes.update(node.inputs[node.op in SELECTING or node.op in READS_SHAPE :])
    return parts.intersection(body.captured_inputs) - wholes
