"""A Dropout's mask is a random draw, but its result follows from the mask and can be made again."""

from collections.abc import Iterator

from engine.build.builder import constant_attributes
from engine.cost.memory import Buffer
from engine.cost.operators import Cost, operator_cost
from engine.cost.profile import Profile
from engine.cost.step import RECOMPUTED
from engine.ir.attributes import shared_attributes
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.ir.types import Type


def with_dropouts_split(model: Model, graph: Graph, profile: Profile) -> Iterator[tuple[Node, Cost]]:
    """The nodes that a backward graph could repeat, with their costs. New tensors join `graph` and `profile`."""
    for node in graph.nodes:
        ratio = _ratio_dropped(node, graph) if node.op == "Dropout" else None
        if ratio is None:
            yield node, profile.costs[node]
            continue
        x, (y, mask) = node.inputs[0], node.outputs
        factor, kept, share = (model.new_name(RECOMPUTED) for _ in range(3))
        dtype = graph.types[x].dtype
        for types in (graph.types, profile.types):
            types.update({factor: types[x].plain, kept: types[x].plain, share: Type(dtype, (), (1 - ratio,))})
        profile.buffers.update((name, Buffer.of(profile.types[name])) for name in (factor, kept, share))
        for part in (
            Node("Dropout", node.inputs, ("", mask), node.attributes),
            Node("Constant", (), (share,), constant_attributes(graph.types[share])),
            Node("Cast", (mask,), (factor,), shared_attributes(to=dtype)),
            Node("Mul", (factor, x), (kept,)),
            Node("Div", (kept, share), (y,)),
        ):
            inputs, outputs = ([profile.types[name] for name in names] for names in (part.inputs, part.outputs))
            yield part, operator_cost(part.op, part.attributes, inputs, outputs)


def _ratio_dropped(node: Node, graph: Graph) -> float | None:
    """None unless it is known to be training, at a known ratio, and gives its mask."""
    if len(node.inputs) < 3 or len(node.outputs) < 2 or not all(node.outputs):
        return None
    _, ratio, training = graph.types_of(node.inputs)
    dropped = ratio.constant if node.inputs[1] else (0.5,)
    return float(dropped[0]) if training.constant == (True,) and dropped and dropped[0] < 1 else None
