"""Remembers the nodes that a rule built, to build them again for the next node like it.

Models repeat their layers, and copying a few nodes is several times as fast as running the rule. It is
sound because a rule sees only what `Recipes._situation` lists: attributes, types, and the views that
lead to its tensors.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, cast

from engine.build.builder import VIEWS, Builder
from engine.build.value import Value
from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, Sym, is_named
from engine.ir.graph import Node
from engine.ir.types import Type
from engine.rules.registry import Placed

Contributions = Iterable[tuple[str, Value | Placed]]
"""Gradients for a node's inputs, by tensor name."""

MAX_NODES = 200


class Recipe(NamedTuple):
    """Tensors are numbered: first the situation's, then `constants`, then the outputs of `nodes`."""

    constants: list[str]
    nodes: list[tuple[str, list[int], Attributes, list[Type]]]
    results: list[tuple[int, int, tuple[int, Dim] | None]]
    """An input, its gradient, and where in the input that lies if it is only a part."""
    finite: bool


class Unrepeatable(Exception):
    """What the rule built depends on more than its situation."""


class Recipes:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._known = cast(dict[tuple[object, ...], Recipe], builder.memo.setdefault(Recipes, {}))

    def apply(
        self, node: Node, g: list[Value | None], purpose: Iterable[object], rule: Callable[[], Contributions]
    ) -> Contributions:
        """What `rule` gives for `node`. `purpose` holds whatever else the rule depends on."""
        builder = self._builder
        key, tensors = self._situation(node, g, purpose)
        if recipe := self._known.get(key):
            return self._follow(recipe, tensors)
        merged_before = len(builder.merged)
        contributions = list(rule())
        # If something that the rule built happens to be one of its own arguments, the two cannot be told apart.
        if not any(name in tensors for node in builder.merged[merged_before:] for name in node.outputs):
            with suppress(Unrepeatable):
                self._known[key] = _Recording(builder, tensors).of(contributions)
        return contributions

    def _situation(
        self, node: Node, g: list[Value | None], purpose: Iterable[object]
    ) -> tuple[tuple[object, ...], list[str]]:
        types, producers = self._builder.types, self._builder.producers
        key: list[object] = [node.op, node.attributes, self._builder.finite, len(node.inputs), *purpose]
        tensors = list(node.outputs)
        for name in (*node.inputs, *[gradient.name if gradient else "" for gradient in g]):
            tensors.append(name)
            while (view := producers.get(name)) and view.op in VIEWS:
                key += (len(tensors), view.op, view.attributes)
                tensors.append(name := view.inputs[0])
        key += map(types.__getitem__, tensors)
        if len(set(tensors)) < len(tensors):
            key += map(tensors.index, tensors)
        return tuple(key), tensors

    def _follow(self, recipe: Recipe, tensors: list[str]) -> Contributions:
        builder = self._builder
        tensors += recipe.constants
        name_of, emit, types = tensors.__getitem__, builder.emit, builder.types
        for op, inputs, attributes, results in recipe.nodes:
            tensors += emit(op, tuple(map(name_of, inputs)), attributes, len(results), results).outputs
        builder.finite = recipe.finite
        contributions: list[tuple[str, Value | Placed]] = []
        for target, result, place in recipe.results:
            gradient = Value(name := tensors[result], types[name])
            contributions.append((tensors[target], Placed(gradient, *place) if place else gradient))
        return contributions


class _Recording:
    """Works back from a rule's results to its arguments."""

    def __init__(self, builder: Builder, tensors: list[str]) -> None:
        self.builder = builder
        self.tensors = tensors
        self.sizes = {dim for name in tensors for dim in builder.types[name].shape or ()}
        self.seen = {*tensors}
        self.constants: list[str] = []
        self.nodes: list[Node] = []

    def of(self, contributions: Contributions) -> Recipe:
        parts = [
            (name, x.part, (x.axis, x.start)) if isinstance(x, Placed) else (name, x, None) for name, x in contributions
        ]
        for _, gradient, place in parts:
            self._check_sizes(Type(0, place))
            self._visit(gradient.name)
        order = [*self.tensors, *self.constants, *[name for node in self.nodes for name in node.outputs]]
        number = {name: index for index, name in enumerate(order)}
        types = self.builder.types
        return Recipe(
            self.constants,
            [(n.op, [number[x] for x in n.inputs], n.attributes, [types[x] for x in n.outputs]) for n in self.nodes],
            [(number[name], number[gradient.name], place) for name, gradient, place in parts],
            self.builder.finite,
        )

    def _visit(self, name: str) -> None:
        if name in self.seen:
            return
        builder = self.builder
        known, node = builder.types[name], builder.producers.get(name)
        if not name or (known.value is not None and None not in known.value) or (node and node.op == "Constant"):
            self._check_sizes(known)
            self.seen.add(name)
            self.constants.append(name)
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
            raise Unrepeatable
        self.seen.update(node.outputs)
        for other in node.inputs:
            self._visit(other)
        for output in node.outputs:
            self._check_sizes(builder.types[output])
        self.nodes.append(node)

    def _check_sizes(self, known: Type) -> None:
        """A size that depends on data would be another one each time."""
        for dim in (*(known.shape or ()), *(known.value or ())):
            if isinstance(dim, Sym) and dim not in self.sizes:
                if not is_named(dim):
                    raise Unrepeatable
                self.sizes.add(dim)
