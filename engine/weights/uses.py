"""Where a graph reads its stored tensors, and for what."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from engine.ir.definitions import (
    COMMUTATIVE,
    COPYING,
    DEFINITIONS,
    DEQUANTIZING,
    LAYER,
    LOOKUP,
    READS_SHAPE,
    REARRANGING,
    SHAPED_BY_NUMBERS,
)
from engine.ir.graph import Graph, Node
from engine.ir.wiring import is_wired, wiring_of

MOST_VIEWS = 4

Role = Literal["layer", "table", "bias", "affine", "positions", "setting", "state", "other"]
"""What a tensor serves as: a layer's operand, an embedding, a term added to a layer's result, another term or factor,
a term added to embeddings, an exponent or a bound, or the start of a recurrence."""


class Use(NamedTuple):
    node: Node
    position: int
    views: tuple[Node, ...]
    """The nodes that the tensor passes on its way there, which only rename, transpose or cast it."""


def find_uses(graph: Graph, names: Iterable[str]) -> dict[str, list[Use]]:
    """The nodes of this graph that read each tensor's values."""
    uses: dict[str, list[Use]] = {name: [] for name in names}
    forms: dict[str, tuple[str, tuple[Node, ...]]] = {name: (name, ()) for name in uses}
    unrelated = forms.keys().isdisjoint
    for node in graph.nodes:
        if unrelated(node.inputs) or node.op in READS_SHAPE:
            continue
        for position, name in enumerate(node.inputs[:1] if node.op in COPYING else node.inputs):
            if name in forms:
                tensor, views = forms[name]
                if (node.op in COPYING or node.op == "Transpose") and len(node.inputs) == 1 and len(views) < MOST_VIEWS:
                    forms[node.outputs[0]] = (tensor, (*views, node))
                else:
                    uses[tensor].append(Use(node, position, views))
    return uses


class Captures:
    """Follows tensors into the branches and bodies that capture them."""

    def __init__(self) -> None:
        self._uses: dict[Graph, dict[str, list[Use]]] = {}

    def within(self, use: Use) -> list[Use]:
        """The uses inside the node's branch or body. For any other node, the use itself."""
        if (graph := capturing_graph(use)) is None:
            return [use]
        if graph not in self._uses:
            self._uses[graph] = find_uses(graph, graph.captured_inputs)
        name = graph.captured_inputs[use.node.capture_positions(graph).index(use.position)]
        found = (deeper for inner in self._uses[graph][name] for deeper in self.within(inner))
        return [inner._replace(views=use.views + inner.views) for inner in found]


def capturing_graph(use: Use) -> Graph | None:
    graphs = use.node.graphs
    return next((g for g in graphs.values() if use.position in use.node.capture_positions(g)), None) if graphs else None


def is_layer(node: Node, position: int = 0) -> bool:
    """Whether a tensor stored for this input was probably learned. ONNX Runtime's own operators are fused layers."""
    return (node.op in LAYER or node.op.startswith("com.microsoft::")) and position not in DEFINITIONS[node.op].states


def find_roles(graph: Graph) -> dict[str, set[Role]]:
    """What each tensor of the graph serves as, at any depth of calls."""
    roles: dict[Graph, dict[str, set[Role]]] = {}
    for member in reversed(graph.family()):
        roles[member] = _roles(member, roles)
    return roles[graph]


def _roles(graph: Graph, of_called: dict[Graph, dict[str, set[Role]]]) -> dict[str, set[Role]]:
    roles: dict[str, set[Role]] = defaultdict(set)
    from_layers = {name for node in graph.nodes if is_layer(node) for name in node.outputs}
    lookups = {node.outputs[0] for node in graph.nodes if _is_lookup(node, graph)}
    for node in reversed(graph.nodes):
        if node.op == "Add" and lookups:
            for name, other in (node.inputs, node.inputs[::-1]):
                roles[name] |= {"positions"} if other in lookups else set()
        elif not lookups.isdisjoint(node.outputs) and not roles[node.outputs[0]].isdisjoint({"layer", "positions"}):
            # Stacked experts, or embeddings. Rotary tables and masks are looked up too, but for other uses.
            roles[node.inputs[0]].add("layer")
        if node.graphs and is_wired(node):
            for called in node.graphs.values():
                wiring = wiring_of(node, called)
                states = {carried.initial for carried in wiring.carried if carried.before != carried.after}
                for position, name in wiring.inputs:
                    roles[node.inputs[position]] |= {"state"} if position in states else of_called[called][name]
        elif node.op in COPYING or node.op in REARRANGING or node.op in DEQUANTIZING:
            roles[node.inputs[0]] |= roles[node.outputs[0]]
        else:
            for position, name in enumerate(node.inputs):
                roles[name].add(_role(node, position, graph, from_layers))
    return roles


def _is_lookup(node: Node, graph: Graph) -> bool:
    return node.op in LOOKUP and len(graph.types[node.inputs[0]].shape or ()) >= 2


def _role(node: Node, position: int, graph: Graph, from_layers: set[str]) -> Role:
    shape = graph.types[node.inputs[position]].shape or ()
    if is_layer(node, position):
        return "layer"
    if position in DEFINITIONS[node.op].states:
        return "state"
    if position == 0 and len(shape) == 2 and _is_lookup(node, graph):
        return "table"
    if node.op in COMMUTATIVE:
        return "bias" if node.op == "Add" and shape and node.inputs[1 - position] in from_layers else "affine"
    return "setting" if node.op in SHAPED_BY_NUMBERS and position else "other"
