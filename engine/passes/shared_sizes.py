"""Makes a graph fail when inputs that share a dimension's name are fed different sizes.

The gradient is compiled for equal sizes. Runtimes do not check them, and a size of 1 would broadcast in the
forward graph and give a wrong gradient.
"""

import math
from collections import Counter
from dataclasses import replace

from engine.build.builder import Builder
from engine.build.checks import zero_if_equal
from engine.build.value import Value, named, op
from engine.ir.definitions import READS_SHAPE
from engine.ir.dims import Dim, Sym
from engine.ir.graph import Graph
from engine.ir.model import Model
from engine.ir.types import DOUBLE, FLOAT, FLOAT16, INT32, INT64, Shape

_MESSAGE = "Inputs that share a dimension name must have the same size"
"""The name of the node that fails, which runtimes print."""
_SUBTRACTABLE = (FLOAT, DOUBLE, FLOAT16, INT32, INT64)
_TYPICAL_SIZE = 32


def with_size_check(model: Model, graph: Graph) -> Graph:
    """`graph` with the check at its start, if it needs one. Its inputs and outputs stay as they are."""
    shapes = _sharing_inputs(graph)
    if not shapes or _is_checked(graph, shapes):
        return graph
    # Nearly every request comes here, and an editor would go through all nodes to change one.
    nodes, inputs_alone = list(graph.nodes), Graph("", "main", [], [], [], {x: graph.types[x] for x in shapes})
    with Builder(model, inputs_alone).active() as builder:
        zero = _zero_or_failure(shapes)
        # Some runtimes drop a node that no output depends on, so one node reads an input minus that zero.
        if reader := _cheapest_reader(graph, shapes):
            position, name = reader
            x = named(name)
            nodes[position] = nodes[position].rewired({name: (x - zero.cast(x.dtype)).name})
    return replace(graph, nodes=builder.nodes + nodes, types=graph.types | builder.types)


def _sharing_inputs(graph: Graph) -> dict[str, Shape]:
    """The inputs with a symbolic size that stands in more than one place."""
    given = zip(graph.inputs, graph.types_of(graph.inputs))
    shapes = {name: x.shape for name, x in given if x.shape and Sym in map(type, x.shape) and not x.container}
    sizes: Counter[Dim] = Counter(size for shape in shapes.values() for size in shape if isinstance(size, Sym))
    shared = {size for size, count in sizes.items() if count > 1}
    return {name: shape for name, shape in shapes.items() if not shared.isdisjoint(shape)}


def _is_checked(graph: Graph, shapes: dict[str, Shape]) -> bool:
    """A reply may be posted again. Its check then starts with the shapes of these same inputs."""
    start = [(node.op, node.inputs) for node in graph.nodes[: len(shapes)]]
    return start == [("Shape", (name,)) for name in shapes] and any(n.label.startswith(_MESSAGE) for n in graph.nodes)


def _zero_or_failure(shapes: dict[str, Shape]) -> Value:
    sizes = [size for shape in shapes.values() for size in shape]
    firsts = {at: first for at, size in enumerate(sizes) if isinstance(size, Sym) and (first := sizes.index(size)) < at}
    actual = op.Concat(*[op.Shape(named(name)) for name in shapes], axis=0)
    return zero_if_equal(op.Gather(actual, list(firsts)), op.Gather(actual, list(firsts.values())), _MESSAGE)


def _cheapest_reader(graph: Graph, shapes: dict[str, Shape]) -> tuple[int, str] | None:
    """The position of a node that reads the values of one of the smallest inputs, and that input."""

    def elements(name: str) -> int:
        return math.prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in shapes[name])

    for name in sorted((name for name in shapes if graph.types[name].dtype in _SUBTRACTABLE), key=elements):
        for position, node in enumerate(graph.nodes):
            if name in node.inputs and node.op not in READS_SHAPE:
                return position, name
    return None
