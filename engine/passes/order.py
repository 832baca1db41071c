"""The order of a graph's nodes: one that frees memory soon, and a cheap way to have ONNX Runtime follow it."""

from collections.abc import Sequence
from dataclasses import replace

from engine.ir.attributes import Attributes
from engine.ir.definitions import BILINEAR, FREE, LAYER, READS_SHAPE
from engine.ir.encode import PROBE
from engine.ir.graph import Graph, Node, ops_of, outputs_of
from engine.ir.model import Model
from engine.ir.types import DOUBLE, FLOAT, FLOAT16

PROBES = 64
"""About so many nodes are probed beside the outputs, so that a graph with few outputs is kept in order too."""
_PROBED = (FLOAT, FLOAT16, DOUBLE)


def with_probes(model: Model, graph: Graph, *, outputs_only: bool = False) -> Graph:
    """`graph` with *probes* at its end: empty slices of its results, which nothing reads, the earliest last.

    ONNX Runtime starts from the last node that nothing reads and runs what that needs, then turns to the one before.
    Other runtimes drop the probes. They cost far less to add than barriers, but stop no merging or folding.
    """
    types, sampled = graph.types, [] if outputs_only else graph.nodes[:: 1 + len(graph.nodes) // PROBES]
    # A Transpose is fused into a product.
    chosen = {*graph.outputs, *outputs_of(node for node in sampled if node.op not in FREE and node.op != "Transpose")}
    results = filter(chosen.__contains__, reversed(outputs_of(graph.nodes)))
    probed = [name for name in results if (x := types[name]).shape and x.dtype in _PROBED and not x.container]
    probes = Node(PROBE, tuple(probed), ("",), Attributes(stem=next(model.names)))
    return replace(graph, nodes=[*graph.nodes, probes])


def eager_order(graph: Graph) -> list[Node]:
    """Each shape is read as soon as its tensor is made, and each weight is updated as soon as its gradient is."""
    nodes = graph.nodes
    tail = next((at for at in range(len(nodes), 0, -1) if _is_layer(nodes[at - 1])), 0)
    if tail == len(nodes) and READS_SHAPE.isdisjoint(ops_of(nodes)):
        return nodes
    # Constants come first, or an update would wait for whichever layer happens to share one with it.
    due = [0 if node.op == "Constant" else at for at, node in enumerate(nodes[:tail])]
    made_at = {name: at for at, node in zip(due, nodes) for name in node.outputs}
    due += _tail_times(nodes[tail:], made_at, graph.outputs, tail)
    made_at |= {name: at for at, node in enumerate(nodes[tail:], tail) for name in node.outputs}
    for at, node in enumerate(nodes):
        if node.op in READS_SHAPE and node.inputs[0] in made_at:
            due[at] = due[made_at[node.inputs[0]]]
    return [nodes[at] for at in sorted(range(len(nodes)), key=due.__getitem__)]


def _is_layer(node: Node) -> bool:
    return node.op in BILINEAR or node.op in LAYER or (node.graphs is not None and node.op != "If")


def _tail_times(tail: Sequence[Node], made_at: dict[str, int], outputs: Sequence[str], end: int) -> list[int]:
    """What follows the last layer, such as an optimizer, runs when the first output that needs it can be finished."""
    ready = made_at | {"": 0}
    for node in tail:
        ready |= dict.fromkeys(filter(None, node.outputs), max([ready.get(name, 0) for name in node.inputs], default=0))
    # An output that waits for no layer, such as a gradient of zeros, gains nothing by coming early.
    due, times = {name: ready.get(name) or end for name in outputs}, []
    for node in reversed(tail):
        times.append(time := min([due.get(name, end) for name in node.outputs if name]))
        for name in node.inputs:
            due[name] = min(due.get(name, end), time)
    return times[::-1]
