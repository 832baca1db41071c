"""Chooses what a backward graph recomputes, and where."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from math import log

from engine.build.builder import constant_node
from engine.cost.operators import SHAPE_READERS, total
from engine.cost.profile import peak
from engine.cost.sizes import size_in_bytes
from engine.cost.step import StepCost
from engine.ir.graph import Node, is_random, live_nodes
from engine.ir.model import Model
from engine.stitch.budget.cuts import best_at_some_price
from engine.stitch.budget.plans import segmented, steps_between
from engine.stitch.budget.problem import Plan, Problem

SMALL_GRAPH, SMALL_SEARCH = 64, 1024
"""With at most so many nodes and so many plans, every plan is tried."""
SIMULATED_NODES = 300_000
"""About how many nodes may be stepped through in search of a peak."""


class Planner:
    """Works on both graphs with their calls expanded and in one namespace, the forward graph's."""

    def __init__(self, model: Model, step: StepCost, own_outputs: Sequence[str]) -> None:
        self.step, self.own_outputs = step, own_outputs
        self.forward = forward = step.flat_forward.graph
        source = step.flat_backward.graph
        names = {name: c.fwd_id for name, c in zip(source.inputs, step.pair.inputs) if not c.is_gradient}
        names |= {
            name: model.new_name(name) for name in source.types if name in forward.types and name not in names and name
        }
        changed = {name for name, new in names.items() if new != name}
        self.backward = replace(
            source,
            inputs=[names.get(name, name) for name in source.inputs],
            outputs=[names.get(name, name) for name in source.outputs],
            nodes=[n if changed.isdisjoint(n.inputs + n.outputs) else n.renamed(names) for n in source.nodes],
            types={names.get(name, name): known for name, known in source.types.items()},
        )
        self.footprints = {names.get(name, name): size for name, size in step.backward.footprints.items()}
        self.footprints |= step.forward.footprints | {names.get(name, name): 0 for name in step.results}
        self.scratch = step.forward.scratch | {
            node: step.backward.scratch[old] for node, old in zip(self.backward.nodes, source.nodes) if node.graphs
        }
        self.whole_step = total([step.forward.cost, step.backward.cost])
        self.constants: dict[str, Node | None] = {}
        """The forward tensors that need no saving and no computing, with their producers."""
        self.nodes, self.tensors, self.problem = self._problem(model)
        self._peaks: dict[tuple[int, int], int] = {}

    def _problem(self, model: Model) -> tuple[list[Node], list[str], Problem]:
        forward, step = self.forward, self.step
        self.constants.update((name, None) for name in forward.initializers if name not in step.given)
        computing = []
        for node in forward.nodes:
            if node.op == "Constant" or all(
                forward.types[name].constant is not None and not forward.types[name].container for name in node.outputs
            ):
                self.constants.update(dict.fromkeys(node.outputs, node))
            else:
                computing.append(node)
        nodes, needed = live_nodes(computing, step.saved)
        made = [(name, at) for at, node in enumerate(nodes) for name in node.outputs if name in needed]
        numbers = {name: number for number, (name, _) in enumerate(made)}
        asked = set(step.saved)
        problem = Problem(
            asked=[numbers[name] for name in step.saved if name in numbers],
            producer=[at for _, at in made],
            size=[size_in_bytes(step.forward.types[name]) for name in numbers],
            savable=[name in asked or self._can_be_declared(name) for name in numbers],
            inputs=[[numbers[name] for name in dict.fromkeys(node.inputs) if name in numbers] for node in nodes],
            outputs=[[numbers[name] for name in node.outputs if name in numbers] for node in nodes],
            costs=[step.forward.costs[node] for node in nodes],
            random=[is_random(node, forward.types) for node in nodes],
            # A shape is tiny, and may be needed long before its tensor. A custom operator's cost is unknown.
            last_resort=[node.op in SHAPE_READERS or node.op in model.custom_ops for node in nodes],
        )
        return nodes, list(numbers), problem

    def _can_be_declared(self, name: str) -> bool:
        known = self.forward.types[name]
        return bool(known.dtype) and known.shape is not None and not known.container

    def extra_flops(self, plan: Plan) -> float:
        return plan.cost.share_of(self.whole_step)

    def saved(self, plan: Plan) -> list[str]:
        return [self.tensors[tensor] for tensor in sorted(self.problem.saved_under(plan.nodes))]

    def schedule(self, plan: Plan) -> list[Node]:
        """The backward graph's nodes, with each recomputed one just before the first that needs it."""
        due = dict(self._first_use)
        end = len(self.backward.nodes)
        bursts: dict[int, list[Node]] = {}
        for number in sorted(plan.nodes, reverse=True):
            node = self.nodes[number]
            position = min([due.get(name, end) for name in node.outputs if name])
            bursts.setdefault(position, []).append(node)
            for name in node.inputs:
                if due.get(name, end) > position:
                    due[name] = position
        nodes = []
        for position, node in enumerate(self.backward.nodes):
            if position in bursts:
                nodes += reversed(bursts[position])
            nodes.append(node)
        return nodes + bursts.get(end, [])[::-1]

    def constant(self, name: str) -> Node | None:
        if name not in self.constants:
            return None
        return constant_node(name, self.forward.types[name], self.forward, self.constants[name])

    @cached_property
    def _first_use(self) -> dict[str, int]:
        nodes, known = self.backward.nodes, self.forward.types
        return {name: at for at in reversed(range(len(nodes))) for name in nodes[at].inputs if name in known}

    def peak_bytes(self, plan: Plan) -> int:
        if (key := (id(plan.order), plan.length)) not in self._peaks:
            outputs = {*self.own_outputs, *self.saved(plan)}
            self._peaks[key] = max(
                peak(self.forward.nodes, self.footprints, outputs, self.scratch),
                plan.saved_bytes + self._beside_saved(self.schedule(plan)),
            )
        return self._peaks[key]

    def lowest_peak(self) -> int:
        first, *others = sorted(self.peak_plans, key=lambda plan: plan.saved_bytes)
        lowest = self.peak_bytes(first)
        for plan in others:
            if plan.saved_bytes + self.least_beside_saved < lowest:
                lowest = min(lowest, self.peak_bytes(plan))
        return lowest

    def _beside_saved(self, nodes: Sequence[Node]) -> int:
        seeds = self.step.bytes_of(self.step.pair.provided)
        return seeds + peak(nodes, self.footprints, set(self.backward.outputs), self.scratch)

    @cached_property
    def least_beside_saved(self) -> int:
        """No plan's peak is below its saved bytes plus this."""
        return self._beside_saved(self.backward.nodes)

    @cached_property
    def _every_plan(self) -> list[Plan] | None:
        return self.problem.every_plan(SMALL_SEARCH) if len(self.nodes) <= SMALL_GRAPH else None

    @cached_property
    def plans(self) -> list[Plan]:
        """Those worth trying for saved bytes, cheapest first."""
        return self._cheapest_first(self._every_plan or steps_between(self.problem, best_at_some_price(self.problem)))

    @cached_property
    def peak_plans(self) -> list[Plan]:
        """Those worth trying for the peak, cheapest first. Each has to be simulated, so there are fewer."""
        if self._every_plan:
            return self.plans
        count = max(24, SIMULATED_NODES // (2 * len(self.forward.nodes) + len(self.backward.nodes)))
        steps = thinned(self.plans, count, lambda plan: log(1 + plan.saved_bytes + self.least_beside_saved))
        bases = thinned(self.plans, 3, self.extra_flops)[1:]
        return self._cheapest_first([*steps, *segmented(self.problem, bases)])

    def _cheapest_first(self, plans: Sequence[Plan]) -> list[Plan]:
        return sorted(plans, key=lambda plan: (self.extra_flops(plan), plan.saved_bytes, plan.length))


def thinned(plans: Sequence[Plan], count: int, measure: Callable[[Plan], float]) -> list[Plan]:
    """The first and the last, and at most `count` in all, about evenly spaced in `measure`."""
    if len(plans) <= count:
        return list(plans)
    gap = abs(measure(plans[-1]) - measure(plans[0])) / (count - 1)
    kept = [plans[0]]
    for plan in plans[1:-1]:
        if len(kept) < count - 1 and abs(measure(plan) - measure(kept[-1])) >= gap:
            kept.append(plan)
    return [*kept, plans[-1]]
