"""The reverse sweep: applies each node's rule along a path, last node first.

The sweep alone prunes, sums and undoes broadcasting, so that a rule is only its formula.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

from engine.autodiff.accumulate import Gradients
from engine.autodiff.adjoints import adjoint
from engine.autodiff.formulas import FormulaFinder
from engine.autodiff.hazards import DROPPED, UNBOUNDED, Hazards
from engine.autodiff.paths import Path, PathFinder, Step
from engine.autodiff.ranges import Ranges
from engine.autodiff.rule_cache import Contributions, RuleCache
from engine.autodiff.unsupported import Unsupported
from engine.build.builder import current
from engine.build.tensors import sum_to
from engine.build.value import Value, named, retyped
from engine.errors import CannotDifferentiate
from engine.ir.definitions import BILINEAR, CONTROL_FLOW, CUSTOM, DEFINITIONS, ROUNDING, SCALING, Definition
from engine.ir.graph import Node, is_random, live_nodes
from engine.ir.nodes import FAULTS, invalid_node
from engine.ir.types import gradient_type
from engine.ops.define import Decomposed, Placed
from engine.ops.guards import Guard, linear_in_infinities
from engine.ops.patterns import FORMULAS

CallRule = Callable[[Step, list[Value | None]], Contributions | None]
"""Differentiates a node that calls graphs or has a custom gradient. None for any other node."""


class Sweep:
    def __init__(
        self,
        paths: PathFinder,
        unsupported: Unsupported,
        call_rule: CallRule,
        straight_through: bool,
        overridden: Container[str],
        across_calls: int,
        hazards: type[Hazards] = Hazards,
    ) -> None:
        self.paths = paths
        self.unsupported = unsupported
        self.call_rule = call_rule
        self.straight_through = straight_through
        self.overridden = overridden
        """The operators whose gradient the user gives."""
        self.across_calls = across_calls
        """The marks of a cotangent that enters or leaves a called graph."""
        self.hazards = hazards

    def run(self, path: Path, seeds: Iterable[tuple[str, Value]], stops: Iterable[str] = ()) -> Gradients:
        """Build the gradients of every tensor on `path` through the current builder's forward graph."""
        builder = current()
        forward = builder.forward
        ranges = Ranges(builder.producers, builder.types, set(forward.inputs), path.sources, path.varied)
        marks = DROPPED if forward.kind == "main" else self.across_calls
        return self._run(path, seeds, stops, self.hazards(ranges, path.sinks, marks, self.across_calls))

    def _run(self, path: Path, seeds: Iterable[tuple[str, Value]], stops: Iterable[str], hazards: Hazards) -> Gradients:
        gradients, stopped, builder = Gradients(), set(stops), current()
        types, marked, by_rule = builder.types, hazards.marks, self._by_rule
        rule_cache = RuleCache(builder)
        formulas = FormulaFinder(builder, rule_cache, path.varied, stopped | path.sources)
        ops = {step.node.op for step in path.steps}
        called = {op for op in ops if DEFINITIONS[op] is CUSTOM or op in CONTROL_FLOW or op in self.overridden}
        for name, seed in seeds:
            gradients.add(name, seed)
        for step in path.steps:
            node, g = step.node, []
            op = node.op
            for name in node.outputs:
                g.append(None if name in stopped else gradients.total(name))
            if g[0] is None and not any(g):
                continue
            guard, marks = hazards.at(node)
            try:
                if op in called:
                    contributions = self._by_call_rule(step, g)
                elif op in FORMULAS and not self.overridden and (whole := formulas.gradient(node, g, guard)):
                    contributions, marks = whole, marked.get(node.outputs[0], 0)
                elif node.graphs:
                    contributions = self._by_rule(node, g, (guard, *step.wanted))
                else:
                    contributions = rule_cache.apply(node, g, (guard, *step.wanted), by_rule)
                for name, gradient in contributions:
                    if type(gradient) is Value and gradient.type != types[name]:
                        gradient = retyped(gradient, gradient_type(types[name]))
                    gradients.add(name, gradient)
                    if marks:
                        marked[name] = marked.get(name, 0) | marks
            except CannotDifferentiate as reason:
                self.unsupported.add(node, builder.forward, str(reason))
                # Go on with stand-ins, so that one error can list everything that is unsupported.
                for name in (node.inputs[position] for position in step.wanted):
                    stand_in = builder.append(Node("Unsupported", (), ()), [gradient_type(types[name])])
                    gradients.add(name, named(stand_in.outputs[0]))
            except FAULTS as fault:  # A rule's nodes do not fit together only if the forward node's inputs do not.
                raise invalid_node(node, [types[name] for name in node.inputs], fault) from fault
        return gradients

    def _by_call_rule(self, step: Step, g: list[Value | None]) -> Contributions:
        if (contributions := self.call_rule(step, g)) is None:
            raise CannotDifferentiate("")
        return contributions

    def _by_rule(self, node: Node, g: list[Value | None], extras: Sequence[Any]) -> Contributions:
        definition, (guard, *wanted) = DEFINITIONS[node.op], extras
        if definition.reason:
            raise CannotDifferentiate(definition.reason)
        if node.op in ROUNDING and not self.straight_through:
            raise CannotDifferentiate(
                "it rounds activations, so the true gradient is zero; "
                "set straightThrough to treat rounding as the identity"
            )
        types = current().types
        inputs = [Value(name, types[name]) if name else None for name in node.inputs]
        result: Any = _apply(definition, node, g, inputs, guard)
        if isinstance(result, Decomposed):
            return self._through_decomposition(
                result.compute or partial(definition.decompose, node), node, g, wanted, inputs, guard
            )
        contributions = []
        for position in wanted:
            gradient, x = _pick(result, position), inputs[position]
            if guard.linear and position == 0 and g[0] and x:
                gradient = adjoint(node, g[0], x) or gradient
            if (guard.zero_cotangent or guard.zero_slope) and g[0] and isinstance(gradient, Value):
                pullback = partial(_pullback, node, inputs, guard, position)
                if node.op in SCALING:
                    gradient = guard.apply(g[0], pullback)
                elif node.op in BILINEAR:
                    gradient = linear_in_infinities(g[0], pullback)
            if gradient is not None and x is not None:
                contributions.append((x.name, sum_to(gradient, x) if definition.broadcasts else gradient))
        return contributions

    def _through_decomposition(
        self,
        compute: Callable[..., Any],
        node: Node,
        g: list[Value | None],
        wanted: Sequence[int],
        inputs: list[Value | None],
        guard: Guard,
    ) -> Contributions:
        """Build the simpler form among the backward nodes and sweep it. What no gradient reads is dropped later."""
        builder = current()
        start = len(builder.nodes)
        # A new name for each input keeps merging and simplification from reaching past it.
        sources = {}
        for position in wanted:
            name = node.inputs[position]
            alias = builder.append(Node("Identity", (name,), ()), [builder.types[name].plain]).outputs[0]
            sources[alias], inputs[position] = name, named(alias)
        results = compute(*inputs)
        outputs: Sequence[Value | None] = [results] if isinstance(results, Value) else results
        seeds = []
        for position, gradient in enumerate(g):
            if gradient is not None:
                if position >= len(outputs) or (output := outputs[position]) is None:
                    raise CannotDifferentiate(f"a gradient reaches its output {position}, which has none")
                retyped(output, builder.types[node.outputs[position]].plain._replace(dtype=output.dtype))
                seeds.append((output.name, gradient))
        nodes, _ = live_nodes(builder.nodes[start:], [name for name, _ in seeds])
        if any(is_random(part, builder.types) for part in nodes):
            raise CannotDifferentiate("it draws random numbers that it does not give out")
        path = self.paths.between(nodes, builder.types, sources, [name for name, _ in seeds])
        # The node's result is remembered by its types, so nothing may be proved from the nodes around it.
        producers = {name: lowered for lowered in nodes for name in lowered.outputs}
        ranges = Ranges(producers, builder.types, (), path.sources, builder.types)
        with self.unsupported.within(node):
            hazards = self.hazards(ranges, path.sinks, UNBOUNDED * guard.unbounded, UNBOUNDED)
            gradients = self._run(path, seeds, (), hazards)
        return [(name, total) for alias, name in sources.items() if (total := gradients.total(alias))]


def _pullback(node: Node, inputs: list[Value | None], guard: Guard, position: int, g: Value) -> Any:
    """The gradient of one input, for any cotangent."""
    return _pick(_apply(DEFINITIONS[node.op], node, [g], inputs, guard), position)


def _pick(result: Any, position: int) -> Any:
    """The gradient of one input, from what a rule returned."""
    gradient = result if result is None or isinstance(result, (Value, Placed)) else result[position]
    return gradient() if callable(gradient) else gradient


def _apply(
    definition: Definition, node: Node, g: list[Value | None], inputs: list[Value | None], guard: Guard
) -> object:
    if definition.gradient is None:
        return Decomposed()
    if definition.all_outputs:
        return definition.gradient(
            node, g, [named(name) if name else None for name in node.outputs], *inputs, guard=guard
        )
    if len(g) > 1 and any(g[1:]):
        raise CannotDifferentiate("a gradient reaches one of its side outputs, which has none")
    return definition.gradient(node, g[0], named(node.outputs[0]), *inputs, guard=guard)
