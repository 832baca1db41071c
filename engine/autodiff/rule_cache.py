"""Caches the nodes that a rule built, and copies them for the next node with the same signature.

Models repeat their layers, and copying a few nodes is several times as fast as running the rule. It is sound
because a rule sees only what the signature holds: attributes, types, and the views that lead to its tensors.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from engine.build.builder import Builder, Step
from engine.build.value import Value
from engine.ir.definitions import ARITHMETIC, REARRANGING
from engine.ir.dims import Dim, Sym
from engine.ir.graph import Node, nodes_with, outputs_of, types_at
from engine.ir.types import Type
from engine.ops.define import Placed

Contributions = Iterable[tuple[str, Value | Placed]]
"""Gradients for a node's inputs, by tensor name."""

MAX_NODES = 200


@dataclass(slots=True)
class FirstUse:
    """What a rule gave. Many signatures occur only once, so it becomes a template only on the second use."""

    tensors: list[str]
    contributions: Contributions


@dataclass(slots=True)
class Template:
    """Tensors are numbered: first the signature's, then `constants`, then the outputs of `nodes`."""

    constants: list[str]
    nodes: list[Step]
    results: list[tuple[int, int, tuple[int, Dim] | None]]
    """An input, its gradient, and where in the input that lies if it is only a part."""


class NotCacheable(Exception):
    """What the rule built depends on more than its signature."""


class RuleCache:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._entries: dict[tuple[object, ...], Template | FirstUse] = builder.shared(RuleCache, dict)

    def apply(
        self,
        node: Node,
        g: list[Value | None],
        extras: Sequence[Any],
        rule: Callable[[Node, list[Value | None], Any], Contributions],
    ) -> Contributions:
        """`rule(node, g, extras)`, where `extras` holds whatever else the rule depends on."""
        key, tensors = self._signature(node, g, extras)
        entry, builder = self._entries.get(key), self._builder
        if type(entry) is FirstUse and (template := _Recording(builder, entry).template()):
            entry = self._entries[key] = template
        if type(entry) is Template:
            tensors += entry.constants
            builder.replay(entry.nodes, tensors)
            copied: list[tuple[str, Value | Placed]] = []
            for target, result, place in entry.results:
                gradient = Value(name := tensors[result], builder.types[name])
                copied.append((tensors[target], Placed(gradient, *place) if place else gradient))
            return copied
        merged_before = len(builder.merged)
        contributions = list(rule(node, g, extras))
        # If something that the rule built happens to be one of its own arguments, the two cannot be told apart.
        if set(tensors).isdisjoint(outputs_of(builder.merged[merged_before:])):
            self._entries[key] = FirstUse(tensors, contributions)
        return contributions

    def _signature(
        self, node: Node, g: list[Value | None], extras: Sequence[Any]
    ) -> tuple[tuple[object, ...], list[str]]:
        producers, types, tensors = self._builder.producers, self._builder.types, [*node.inputs]
        for gradient in g:
            tensors.append(gradient.name if gradient else "")
        key: list[object] = [node.op, node.attributes, len(node.inputs), *extras]
        for name in tensors:  # Grows, as a view may be of another view.
            key.append(types[name])
            if name in producers and (view := producers[name]).op in REARRANGING:
                key += view.op, view.attributes
                tensors.append(view.inputs[0])
        for name in node.outputs:
            key.append(types[name])
            tensors.append(name)
        if len(set(tensors)) < len(tensors):
            key += map(tensors.index, tensors)
        return tuple(key), tensors


class _Recording:
    """Works back from a rule's results to its arguments."""

    def __init__(self, builder: Builder, first_use: FirstUse) -> None:
        self.builder = builder
        self.first_use = first_use
        self.seen = {*first_use.tensors}
        self.constants: dict[str, None] = {}
        """What is the same at every use: literals, sizes, and all that is made of those alone."""
        self.nodes: list[Node] = []

    def template(self) -> Template | None:
        tensors, contributions = self.first_use.tensors, self.first_use.contributions
        parts = [
            (name, x.part, (x.axis, x.start)) if isinstance(x, Placed) else (name, x, None) for name, x in contributions
        ]
        try:
            for _, gradient, _ in parts:
                if gradient.name not in self.seen:
                    self._visit(gradient.name)
        except NotCacheable:
            return None
        types, names = self.builder.types, [*tensors, *self.constants, *outputs_of(self.nodes)]
        made = {types[name] for name in names[len(tensors) :]} | {Type(0, place) for _, _, place in parts if place}
        if _has_new_sizes(made, map(types.__getitem__, tensors)):
            return None
        number = {name: index for index, name in enumerate(names)}
        # What reads a rule's own arithmetic is seldom built again, and is not worth a place in the builder's table.
        own = set(outputs_of(nodes_with(ARITHMETIC, self.nodes)))
        steps: list[Step] = []
        for node in self.nodes:
            pick, results = _picker(number, node.inputs), types_at(types, node.outputs)
            steps.append((node.op, pick, node.attributes, len(results), results, own.isdisjoint(node.inputs)))
        return Template([*self.constants], steps, [(number[name], number[x.name], at) for name, x, at in parts])

    def _visit(self, name: str) -> None:
        builder = self.builder
        value, node = builder.types[name].value, builder.producers.get(name)
        if not name or (value is not None and None not in value) or (node and node.op == "Constant"):
            self.seen.add(name)
            self.constants[name] = None
            return
        outside = name in builder.forward.types or name in builder.helpers
        if (
            outside
            or node is None
            or node.graphs
            or not node.inputs
            or "" in node.outputs
            or len(self.seen) > MAX_NODES
        ):
            raise NotCacheable
        self.seen.update(node.outputs)
        varies = False
        for other in node.inputs:
            if other not in self.seen:
                self._visit(other)
            varies = varies or other not in self.constants
        if varies:
            self.nodes.append(node)
        else:
            self.constants |= dict.fromkeys(node.outputs)


def _has_new_sizes(made: Iterable[Type], given: Iterable[Type]) -> bool:
    """A size that depends on data would be another one each time."""
    sizes: list[object] = []
    for static_type in made:
        sizes += static_type.shape or ()
        sizes += static_type.value or ()
    nameless = {size for size in set(sizes) if type(size) is Sym and not size.name}
    return bool(nameless and nameless.difference(*[x.shape or () for x in given]))


def _picker(number: dict[str, int], names: Sequence[str]) -> Callable[[list[str]], Sequence[str]]:
    if len(names) == 1:
        return itemgetter(slice(at := number[names[0]], at + 1))
    return itemgetter(*[number[name] for name in names])
