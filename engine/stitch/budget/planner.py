"""Turns a pair of graphs into a `Problem`, and puts figures to its plans."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from math import log2

from engine.autodiff.recompute import runs_once
from engine.build.builder import constant_node
from engine.cost.memory import Buffer, Lives, held_peak, kept_by_arena, lives, resident_peak
from engine.cost.operators import total
from engine.cost.sizes import size_in_bytes
from engine.cost.step import StepCost
from engine.ir.definitions import CUSTOM, DEFINITIONS, READS_SHAPE
from engine.ir.graph import Graph, Node, inputs_of, live_nodes
from engine.ir.model import Model
from engine.ir.types import Type
from engine.stitch.budget.cuts import best_at_some_price
from engine.stitch.budget.plans import segmented, steps_between
from engine.stitch.budget.problem import Plan, Problem
from engine.stitch.budget.repeatable import Splitter
from engine.stitch.budget.timeline import Timeline
from schemas.autodiff import PairOptions

SMALL_GRAPH, SMALL_SEARCH = 64, 1024
"""With at most so many nodes and so many plans, every plan is tried."""
SIMULATED_NODES = 120_000
"""About how many forward nodes may be stepped through in search of a peak."""


class Planner:
    """Works on both graphs with their calls expanded, and in one namespace: the forward graph's."""

    def __init__(self, model: Model, step: StepCost, own_outputs: Sequence[str], options: PairOptions) -> None:
        self.as_pair, self.as_joint = options.returns_pair, "jointGraph" in options.include
        self.step, self.own_outputs = step, own_outputs
        self.forward = step.flat_forward.graph
        self.whole_step = total([step.forward.cost, step.backward.cost])
        self.constants: dict[str, Node | None] = {n: None for n in self.forward.initializers if n not in step.given}
        """The forward tensors that need neither saving nor computing, with their producers."""
        self.nodes, self.tensors, self.problem = self._problem(model)
        self.timeline = self._timeline(model)
        self.seed_bytes = step.bytes_of(step.pair.provided)
        self.peak_bytes, self._sessions = cache(self._peak_bytes), lru_cache(1)(self._sessions_under)

    def _problem(self, model: Model) -> tuple[list[Node], list[str], Problem]:
        types, step = self.forward.types, self.step
        splitter = Splitter(model, self.forward, step.forward)
        costs = splitter.costs()
        computing = []
        for node in costs:
            static_type = self.forward.types_of(node.outputs)
            if node.op == "Constant" or all(x.constant is not None and not x.container for x in static_type):
                self.constants.update(dict.fromkeys(node.outputs, node))
            else:
                computing.append(node)
        nodes, _ = live_nodes(computing, step.saved)
        needed = {*step.saved, *inputs_of(nodes)} - {""}
        made = {name: at for at, node in enumerate(nodes) for name in node.outputs if name in needed}
        numbers = {name: number for number, name in enumerate(made)}
        asked = set(step.saved)
        problem = Problem(
            asked=[numbers[name] for name in step.saved if name in numbers],
            producer=list(made.values()),
            size=[size_in_bytes(step.forward.types[name]) for name in made],
            savable=[
                name in asked or (_can_be_an_output(types[name]) and name not in splitter.invented) for name in made
            ],
            inputs=[[numbers[name] for name in dict.fromkeys(node.inputs) if name in numbers] for node in nodes],
            outputs=[[numbers[name] for name in node.outputs if name in numbers] for node in nodes],
            costs=[costs[node] for node in nodes],
            random=[runs_once(node, types) for node in nodes],
            # A shape is tiny, and may be needed long before its tensor. A custom operator's cost is unknown.
            last_resort=[
                node.op in READS_SHAPE or (node.op in model.custom_ops and DEFINITIONS[node.op] is CUSTOM)
                for node in nodes
            ],
        )
        return nodes, list(made), problem

    def _timeline(self, model: Model) -> Timeline:
        step, source = self.step, self.step.flat_backward.graph
        names = {name: c.fwd_id for name, c in zip(source.inputs, step.pair.inputs) if not c.is_gradient}
        for name in source.types:
            if name and name not in names and name in self.forward.types:
                names[name] = next(model.names)
        graph = _renamed(source, {old: new for old, new in names.items() if old != new})
        buffers = {names.get(name, name): buffer for name, buffer in step.backward.buffers.items()}
        buffers |= step.forward.buffers | {names.get(name, name): Buffer(0) for name in step.results}
        scratch = {
            node: size for node, old in zip(graph.nodes, source.nodes) if (size := step.backward.scratch.get(old))
        }
        return Timeline(graph, buffers, step.forward.scratch | scratch)

    def constant(self, name: str) -> Node | None:
        if name not in self.constants:
            return None
        return constant_node(name, self.forward.types[name], self.forward, self.constants[name])

    def saved(self, plan: Plan) -> list[str]:
        return [self.tensors[tensor] for tensor in sorted(self.problem.saved_under(plan.nodes))]

    def recomputed(self, plan: Plan) -> list[Node]:
        return [self.nodes[number] for number in sorted(plan.nodes)]

    def extra_flops(self, plan: Plan) -> float:
        return plan.cost.share_of(self.whole_step)

    def peaks_within(self, plan: Plan, limit: float) -> bool:
        """Whether `peak_bytes(plan) <= limit`. Most plans are ruled out by less work."""
        beside = self._beside_saved if self.as_pair else self.seed_bytes
        if plan.saved_bytes + beside > limit:
            return False
        return self.peak_bytes(plan, gaps=False) <= limit and self.peak_bytes(plan) <= limit

    def lowest_peak(self) -> int:
        first, *others = sorted(self.peak_plans, key=lambda plan: plan.saved_bytes)
        lowest = self.peak_bytes(first)
        for plan in others:
            if self.peaks_within(plan, lowest - 1):
                lowest = self.peak_bytes(plan)
        return lowest

    def _peak_bytes(self, plan: Plan, *, gaps: bool = True) -> int:
        """As `StepCost` and `SingleGraph` will find it."""
        peaks = [resident_peak(table, planned, gaps=gaps) for table, planned in self._sessions(plan)]
        if not self.as_pair:
            return self.seed_bytes + peaks[0]
        forward, backward, *joint = peaks
        held = plan.saved_bytes + kept_by_arena(forward, plan.saved_bytes)
        return max(forward, self.seed_bytes + max([held + backward, *joint]))

    def _sessions_under(self, plan: Plan) -> list[tuple[Lives, bool]]:
        """Of the pair's two graphs, then the joint one: the buffers, and whether a runtime plans them."""
        timeline, saved, again, sessions = self.timeline, self.saved(plan), self.recomputed(plan), []
        nodes, outputs = self.forward.nodes, set(self.own_outputs)
        if self.as_pair:
            sessions.append((lives(nodes, timeline.buffers, outputs.union(saved), timeline.scratch), True))
            sessions.append((timeline.lives(again), self.step.is_planned(saved, again)))
        if self.as_joint:
            sessions.append((timeline.joint_lives(nodes, outputs, saved, again), False))
        return sessions

    @cached_property
    def _beside_saved(self) -> int:
        """The least that any plan's backward graph holds beside the saved tensors."""
        return self.seed_bytes + held_peak(self.timeline.lives(()), planned=False)

    @cached_property
    def _every_plan(self) -> list[Plan] | None:
        return self.problem.every_plan(SMALL_SEARCH) if len(self.nodes) <= SMALL_GRAPH else None

    @cached_property
    def plans(self) -> list[Plan]:
        """Those worth trying for saved bytes, cheapest first."""
        return self.cheapest_first(self._every_plan or steps_between(self.problem, best_at_some_price(self.problem)))

    @cached_property
    def peak_plans(self) -> list[Plan]:
        """Those worth trying for the peak, cheapest first. Each has to be simulated, so there are fewer."""
        if self._every_plan:
            return self.plans

        def scale(plan: Plan) -> float:
            """Spreads the plans over both axes: halving the memory counts like a tenth of a step."""
            return log2(1 + plan.saved_bytes + self._beside_saved) - 10 * self.extra_flops(plan)

        count = max(24, SIMULATED_NODES // len(self.nodes))
        checkpointed = segmented(self.problem, self.plans, thinned(self.plans, count // 3, scale))
        return self.cheapest_first([*thinned(self.plans, count, scale), *checkpointed])

    def cheapest_first(self, plans: Sequence[Plan]) -> list[Plan]:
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


def _can_be_an_output(static_type: Type) -> bool:
    return bool(static_type.dtype) and static_type.shape is not None and not static_type.container


def _renamed(graph: Graph, names: dict[str, str]) -> Graph:
    changed = set(names)
    return replace(
        graph,
        inputs=[names.get(name, name) for name in graph.inputs],
        outputs=[names.get(name, name) for name in graph.outputs],
        nodes=[node if changed.isdisjoint(node.inputs + node.outputs) else node.renamed(names) for node in graph.nodes],
        types={names.get(name, name): static_type for name, static_type in graph.types.items()},
    )
