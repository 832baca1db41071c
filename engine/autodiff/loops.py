"""The gradient of Loop and Scan: another that revisits the iterations, last first.

The forward node records what each iteration started from. Each backward iteration recomputes the
body from that, and carries the sums for captured tensors, so those take constant memory. Where it only
picks a few slices of such a tensor, their gradients are stacked instead, and scattered once at the end.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from itertools import chain
from operator import and_
from typing import NamedTuple

from engine.autodiff.accumulate import add, total, zero_gradient
from engine.autodiff.history import History, keeps_its_shape, record
from engine.autodiff.paths import Step
from engine.autodiff.recompute import recompute
from engine.autodiff.rule_cache import Contributions
from engine.autodiff.scattered import Scatter, picked_slices
from engine.autodiff.uneven import Uneven, uneven_axis
from engine.build.builder import current
from engine.build.control import if_else, inline, loop, scan
from engine.build.tensors import concat, expand, flip, full, move_axis, reshape, reshape_like, scatter_add, widened
from engine.build.value import Value, named, op
from engine.errors import CannotDifferentiate
from engine.ir.backward import Backward
from engine.ir.calls import scan_layout
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.ir.types import Rebinding, Shape, Type, gradient_type
from engine.ir.wiring import Carried, looked_up, wiring_of
from engine.ops.indexing.adjoints import along, with_size
from engine.ops.sequences import single_elements, stacked_zeros, unstacked


class Stacked(NamedTuple):
    """A tensor with one slice for each iteration, which the body knows as `name`."""

    name: str
    whole: Value
    axis: int
    backwards: bool


def stitch_body(model: Model, backward: Backward) -> None:
    """Recompute all that can be: by the time an iteration is revisited, even its outputs are gone.

    What stays is recorded: the iteration's inputs, random draws, and what it read from a sequence that changes.
    """
    body = backward.forward
    changing = {name for name, static_type in body.types.items() if static_type.container}.difference(
        body.captured_inputs
    )
    readers = [node for node in body.nodes if not changing.isdisjoint(node.inputs)] if changing else []
    read = [name for node in readers for name in node.outputs if name not in changing]
    recompute(model, backward, set(backward.saved).difference(body.inputs, read), read)


def invariants(node: Node, body: Graph) -> list[Carried]:
    """The carried tensors that the body only hands on. They are as good as captured, and need no history."""
    copied = {
        inner.outputs[0]: inner.inputs[0] for inner in body.nodes if inner.op == "Identity" and not inner.detached
    }
    return [
        c
        for c in wiring_of(node, body).carried
        if copied.get(c.after, c.after) == c.before
        and body.outputs.count(c.after) == 1
        and not body.types[c.before].container.startswith("optional")
    ]


def loop_gradients(step: Step, g: list[Value | None], backwards: Mapping[Graph, Backward]) -> Contributions:
    body = (step.node.graphs or {})["body"]
    # A body that ignores what it is handed has no backward graph, yet after no trips a gradient passes.
    nothing = Backward(body, Graph("", "function", [], [], [], {}), [], [])
    reversed_loop = ReversedLoop(step, g, backwards.get(body, nothing))
    if not (uneven := reversed_loop.uneven_sequences()):
        return reversed_loop.gradients()
    if step.node.op == "Scan":  # It can carry no sequence.
        return reversed_loop.padding(uneven).gradients()
    # Gradients of uneven elements can be stacked only if they are padded. Only the run knows what that would cost.
    names: list[str] = []

    def branch(way: ReversedLoop) -> list[Value]:
        found = sorted(way.gradients(), key=lambda entry: entry[0])
        names[:] = [name for name, _ in found]
        return [gradient for _, gradient in found]

    pads = reduce(and_, [sequence.is_worth_padding() for sequence in uneven.values()])
    results = if_else(pads, lambda: branch(reversed_loop.padding(uneven)), lambda: branch(reversed_loop))
    return zip(names, results)


class ReversedLoop:
    def __init__(self, step: Step, g: list[Value | None], backward: Backward) -> None:
        node, body = step.node, backward.forward
        wiring = wiring_of(node, body)
        self.backward = backward
        self.outer = {inner: named(node.inputs[at]) for at, inner in wiring.inputs}
        self.wanted = {inner for at, inner in wiring.inputs if at in step.wanted}
        self.given = {name: gradient for name, gradient in zip(node.outputs, g) if gradient}
        provided, required, count = set(backward.provided), set(backward.outputs), len(wiring.carried)

        # A custom gradient may take an invariant's gradient from the next iteration, like any other's.
        self.handed_on = [c for c in invariants(node, body) if c.after not in provided]
        fixed = [*body.captured_inputs, *(c.before for c in self.handed_on)]
        self.carried = [
            c
            for c in wiring.carried
            if c not in self.handed_on and (c.before in required or c.after in provided or c.final in self.given)
        ]
        captured = [name for name in fixed if name in required and name in self.wanted]
        states = body.inputs[:count] if node.op == "Scan" else []
        self.picked = picked_slices(backward, captured, states + fixed)
        self.summed = [name for name in captured if name not in self.picked]
        self.padded: dict[str, Uneven] = {}
        scanned = body.declared_inputs[count:] if node.op == "Scan" else []
        self.scanned = _stacked(node, "input", [(name, self.outer[name]) for name in scanned])
        self.sliced = [entry for entry in self.scanned if entry.name in required and entry.name in self.wanted]
        results = _stacked(node, "output", [(inner, named(outer)) for inner, outer in wiring.outputs[count:]])
        self.emitted = [entry._replace(whole=self._seed(entry.whole)) for entry in results if entry.name in provided]

        recorded = [name for name in backward.saved if name not in (*fixed, *scanned)]
        recorded += [
            c.before for c in self.carried if c.before not in required and not keeps_its_shape(node, body, c.before)
        ]
        # A Loop that only counts need not run for its gradient's sake, which forward mode relies on.
        self.counter = body.inputs[0] if _only_counts(node, body) else None
        recorded = [name for name in recorded if name != self.counter]
        if not recorded and not scanned and not self.counter:
            recorded = body.inputs[:1]  # The iteration numbers tell how many trips there were.
        self.histories: dict[str, History] = {name: record(node, body, name) for name in dict.fromkeys(recorded)}
        self.trips = None
        if node.op == "Loop" and not (current().model.scans_loops and self._fits_a_scan(node, body)):
            self.trips = named(node.inputs[0]) if self.counter else self.histories[recorded[0]].length()

    def _fits_a_scan(self, node: Node, body: Graph) -> bool:
        """A Scan takes only tensors that keep their shapes, and ONNX Runtime's needs at least one trip.

        Some runtimes' must also carry what it reads from outside, which would copy a whole table in each trip.
        """
        starts = all((named(name).constant or (0,))[0] > 0 for name in node.inputs[:2] if name)
        steady = [*self.histories, *self.summed, *(carried.before for carried in self.carried)]
        return (
            starts
            and bool(self.histories)
            and not self.counter
            and not looked_up(body)
            and all(keeps_its_shape(node, body, name) for name in steady)
        )

    def uneven_sequences(self) -> dict[str, Uneven]:
        """The captured ones of which each iteration reads single elements."""
        return {
            name: Uneven(self.outer[name], axis)
            for name in self.summed
            if (axis := uneven_axis(self.outer[name].type)) is not None and self._elements(name)
        }

    def padding(self, sequences: dict[str, Uneven]) -> "ReversedLoop":
        other = copy(self)
        other.padded, other.summed = sequences, [name for name in self.summed if name not in sequences]
        return other

    def _elements(self, sequence: str) -> list[tuple[str, str]]:
        graph = self.backward.graph
        return single_elements(graph.outputs[self.backward.outputs.index(sequence)], graph.producers())

    def gradients(self) -> Iterator[tuple[str, Value]]:
        finals = [named(carried.final) for carried in self.carried]
        sums = [_summable(zero_gradient(self.outer[name])) for name in self.summed]
        initial = [*map(self._seed, finals), *sums]
        if self.trips:
            results = self._by_index(self.trips, initial, [gradient_type(x.type) for x in (*finals, *sums)])
        else:
            results = self._by_slice(initial)
        names = [carried.before for carried in self.carried] + self.summed
        for name, gradient in zip(names, results):
            if name in self.wanted:
                yield self.outer[name].name, gradient.cast(gradient_type(self.outer[name].type).dtype)
        for carried in self.handed_on:
            if carried.final in self.given and carried.before in self.wanted:
                yield self.outer[carried.before].name, self.given[carried.final]
        stacks = iter(results[len(names) :])
        for entry, gradient in zip(self.sliced, stacks):
            gradient = flip(gradient, [0]) if entry.backwards else gradient
            yield entry.whole.name, move_axis(gradient, 0, entry.axis) if entry.axis else gradient
        for name, scatters in self.picked.items():
            x = self.outer[name]
            terms = [self._scattered(x, scatter, next(stacks), next(stacks)) for scatter in scatters]
            yield x.name, total(terms).cast(gradient_type(x.type).dtype)
        for name, sequence in self.padded.items():
            parts, positions = zip(*[(next(stacks), next(stacks)) for _ in self._elements(name)])
            slices = concat([_joined(part, sequence.padded_shape, sequence.axis) for part in parts], sequence.axis)
            yield self.outer[name].name, sequence.gradient_of_padded(slices, concat(positions, 0))

    def _scattered(self, x: Value, scatter: Scatter, indices: Value, updates: Value) -> Value:
        """The gradient of `x`, from the `indices` and `updates` that `scatter` had in all iterations."""
        body, axis = self.backward.forward, scatter.axis
        outside = Rebinding(body.types_of(self.outer), [given.type for given in self.outer.values()])
        into, each = (
            outside(static_type) for static_type in self.backward.graph.types_of((scatter.zeros, scatter.updates))
        )
        shape = each.shape or ()
        updates = _joined(updates, shape, axis)
        if len({static_type.shape for static_type in self.backward.graph.types_of(scatter[1:3])}) == 1:
            indices = _joined(indices, shape, axis)
        else:
            indices = expand(along(reshape(indices, [updates.shape[axis]]), axis, updates.rank), updates.shape)
        if x.type.container:
            return unstacked(scatter_add(stacked_zeros(x), indices, updates, axis), x)
        return reshape_like(scatter_add(full(into.shape or (), 0, into.dtype), indices, updates, axis), x)

    def _by_index(self, trips: Value, initial: list[Value], types: list[Type]) -> list[Value]:
        last = trips - 1

        def body(turn: Value, state: list[Value]) -> list[Value]:
            index = last - turn
            values = {name: history.at(index) for name, history in self.histories.items()}
            values |= {self.counter: index} if self.counter else {}
            return self._revisit(state, [op.Gather(entry.whole, index, axis=0) for entry in self.emitted], values)

        return loop(trips, initial, body, types)

    def _by_slice(self, initial: list[Value]) -> list[Value]:
        if any(x.type.container for x in initial):
            raise CannotDifferentiate("it would have to carry the gradient of a sequence, which only a Loop can")
        recorded = [Stacked(name, history.values, 0, False) for name, history in self.histories.items()]
        read = [entry for entry in self.scanned if entry.name in self.backward.saved] + recorded
        # With nothing to read, any input still gives the length.
        stacks = [*self.emitted, *read] or self.scanned[:1]

        def step(state: list[Value], slices: list[Value]) -> list[Value]:
            values = {entry.name: x for entry, x in zip(read, slices[len(self.emitted) :])}
            return self._revisit(state, slices, values)

        return scan(step, initial, list(map(_in_order_of_iterations, stacks)), backwards=True)

    def _revisit(self, state: list[Value], emitted: list[Value], values: dict[str, Value]) -> list[Value]:
        """One iteration, given the gradients of what it carried and `emitted`, and the `values` that it had."""
        seeds = [(carried.after, gradient) for carried, gradient in zip(self.carried, state)]
        seeds += [(entry.name, gradient) for entry, gradient in zip(self.emitted, emitted)]
        values = self.outer | values
        arguments = [
            total([seed for name, seed in seeds if name == fwd_id]) if is_gradient else values[fwd_id]
            for fwd_id, is_gradient in self.backward.inputs
        ]
        graph, scatters = self.backward.graph, chain(*self.picked.values())
        slices = [name for scatter in scatters for name in (scatter.indices, scatter.updates)]
        elements = [(sequence, *read) for name, sequence in self.padded.items() for read in self._elements(name)]
        slices += [name for _, *read in elements for name in read]
        made = inline(replace(graph, outputs=graph.outputs + slices), arguments)
        for at, (sequence, *_) in zip(range(len(made) - 2 * len(elements), len(made), 2), elements):
            made[at] = sequence.padded(made[at])
        results = dict(zip(self.backward.outputs, made))
        return [
            *(results.get(carried.before) or zero_gradient(values[carried.before]) for carried in self.carried),
            *(add(so_far, _summable(results[name])) for name, so_far in zip(self.summed, state[len(self.carried) :])),
            *(results[entry.name] for entry in self.sliced),
            *made[len(graph.outputs) :],
        ]

    def _seed(self, output: Value) -> Value:
        return self.given.get(output.name) or zero_gradient(output)


def _only_counts(node: Node, body: Graph) -> bool:
    """Whether it is a Loop of the kind that `loop` builds: its count is a scalar, and its condition is always true."""
    if node.op != "Loop" or node.proto or not all(node.inputs[:2]) or body.outputs[0] != body.inputs[1]:
        return False
    return (
        named(node.inputs[1]).constant == (True,)
        and named(node.inputs[0]).type.shape == body.types[body.inputs[0]].shape == ()
    )


def _stacked(node: Node, side: str, tensors: Sequence[tuple[str, Value]]) -> list[Stacked]:
    return [
        Stacked(*entry, *layout) for entry, layout in zip(tensors, scan_layout(node.attributes, side, len(tensors)))
    ]


def _joined(stack: Value, shape: Shape, axis: int) -> Value:
    """The tensors of that shape in `stack`, joined along `axis`. After no trips, a stack has lost its other sizes."""
    trips = stack.shape[0]
    whole = op.Reshape(stack, [trips, *shape], allowzero=1)
    return reshape(move_axis(whole, 0, axis), with_size(shape, axis, trips * shape[axis]))


def _summable(x: Value) -> Value:
    return x if x.type.container else widened(x)


def _in_order_of_iterations(entry: Stacked) -> Value:
    x = move_axis(entry.whole, entry.axis, 0) if entry.axis else entry.whole
    return flip(x, [0]) if entry.backwards else x
