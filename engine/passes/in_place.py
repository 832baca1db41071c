"""Finds the state of a step that can be updated in place, and orders the updates of weights so that they can.

An output may share its input's memory if every node that reads the input has to run before the node that writes the
output. That must follow from the graph's dependencies, since a runtime is free to choose any order that they allow.
"""

from collections import defaultdict
from collections.abc import Container, Mapping

from engine.build.editor import editing
from engine.build.value import Value, named
from engine.cost.sizes import elements
from engine.ir.definitions import COMBINING, ELEMENTWISE, READS_SHAPE, VIEW
from engine.ir.graph import CALLEE, Graph, Node
from engine.ir.inline import Inlined
from engine.ir.model import Model
from engine.ir.types import ABSENT
from engine.passes.schedule import can_wait, emptied, token_after, waiting_for


def order_updates(
    model: Model, graph: Graph, state: Mapping[str, str], may_wait: Container[str]
) -> tuple[Graph, set[str]]:
    """`state` gives each input's output. Returns the graph, and the inputs that it can update in place.

    The update of each input that `may_wait` gains a barrier, if that is what makes it safe.
    """
    flat = Inlined(graph).graph if any(CALLEE in (node.graphs or ()) for node in graph.nodes) else graph
    uses = _Uses(flat, state)
    safe, waits = set[str](), dict[tuple[str, ...], tuple[str, list[str]]]()
    ordered = {node.outputs for node in graph.nodes}
    for name, output in state.items():
        if (writer := uses.writer(name, output)) is None:
            continue
        if not (readers := uses.unordered(name, writer)):
            safe.add(name)
        elif name in may_wait and writer.outputs in ordered and writer.outputs not in waits:
            results = [next(filter(None, reader.outputs)) for reader in readers]
            held = next(
                (x for x in writer.inputs if uses.is_computed(x) and can_wait(graph.types.get(x, ABSENT))), None
            )
            is_earlier = all(uses.position[reader] < uses.position[writer] for reader in readers)
            if held and is_earlier and all(can_wait(graph.types.get(x, ABSENT)) for x in results):
                waits[writer.outputs] = held, results
                safe.add(name)
    return _with_barriers(model, graph, waits) if waits else graph, safe


def _with_barriers(model: Model, graph: Graph, waits: Mapping[tuple[str, ...], tuple[str, list[str]]]) -> Graph:
    """Each result is sliced as soon as it is made. A forward one would otherwise be held until the update."""
    awaited, slices = {name for _, results in waits.values() for name in results}, dict[str, Value]()
    with editing(model, graph) as editor:
        for node in graph.nodes:
            if node.outputs in waits:
                held, results = waits[node.outputs]
                token = token_after([slices[name] for name in results], None)
                node = node.rewired({held: waiting_for(editor, named(held), token)})
            editor.keep(node)
            slices |= {name: emptied(named(name)) for name in node.outputs if name in awaited}
        return editor.finish()


class _Uses:
    """Who reads each state input, and which of those each node depends on."""

    def __init__(self, graph: Graph, state: Mapping[str, str]) -> None:
        self.graph, self.producers, self.outputs = graph, graph.producers(), set(graph.outputs)
        self.position = {node: at for at, node in enumerate(graph.nodes)}
        self.constants = {"", *graph.initializers}
        self.aliases = {name: name for name in state}
        """The input that each tensor may turn out to be, once a runtime has dropped or fused the nodes in between."""
        self.readers: dict[str, dict[Node, int]] = defaultdict(dict)
        """Each with a bit of its own."""
        self.after: dict[str, int] = {}
        """For each tensor, the bits of the readers that must have run before it is there."""
        bit = 1
        for node in graph.nodes:
            if node.op in READS_SHAPE or self.constants.issuperset(node.inputs):  # At fixed sizes that is folded.
                self.constants.update(node.outputs)
                continue
            bits, passed = 0, self._passed_on(node)
            for name in node.own_inputs if node.op == "If" else node.inputs[: 1 if node.op.endswith("Like") else None]:
                if earlier := self.after.get(name):  # These are long numbers, and most nodes can share an input's.
                    bits = bits | earlier if bits else earlier
            if passed in self.aliases:
                self.aliases[node.outputs[0]] = self.aliases[passed]
            read = [self.aliases[name] for name in node.inputs if name in self.aliases]
            if read and (passed not in self.aliases or node.outputs[0] in self.outputs):
                for name in read:
                    self.readers[name][node] = bit
                bits, bit = bits | bit, bit << 1
            if bits:
                self.after.update(dict.fromkeys(filter(None, node.outputs), bits))

    def _passed_on(self, node: Node) -> str | None:
        """The one input that a node computes from, beside constants."""
        if node.op in VIEW:
            return node.inputs[0]
        variable = [name for name in node.inputs if name not in self.constants]
        is_single = len(variable) == 1 and not any(node.outputs[1:]) and not node.graphs
        return variable[0] if is_single else None

    def is_computed(self, name: str) -> bool:
        return name not in self.constants and name not in self.aliases

    def writer(self, name: str, output: str) -> Node | None:
        """The first node that might write into `output`, if it could do so while it reads `name`."""
        before, after = self.graph.types[name], self.graph.types[output]
        if not before.is_sized or before.plain != after.plain or not elements(before) or name in self.outputs:
            return None
        node = self.producers.get(output)
        while node and (passed := self._passed_on(node)) in self.producers and self.is_computed(passed):
            node = self.producers[passed]
        if node is None or self.constants.issuperset(node.outputs):
            return None
        read = [x for x in node.inputs if self.aliases.get(x) == name]
        # These read each element before they write it. A Sum of three would add its last input after overwriting it.
        return node if not read or (node.op in COMBINING and all(map(self._keeps_places, read))) else None

    def _keeps_places(self, alias: str) -> bool:
        while (node := self.producers.get(alias)) and node.op in ELEMENTWISE:
            alias = self._passed_on(node) or ""
        return node is None

    def unordered(self, name: str, writer: Node) -> list[Node]:
        """The readers of `name` that might run after `writer`."""
        done = self.after.get(next(filter(None, writer.outputs)), 0)
        return [node for node, bit in self.readers[name].items() if not done & bit]
