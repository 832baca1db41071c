"""The cost of one step: the forward graph, then the backward graph."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from engine.cost.memory import LARGE_ACTIVATION, Memory, is_work, kept_by_arena, resident_peak
from engine.cost.operators import Cost, total
from engine.cost.profile import profile
from engine.cost.sizes import Dimensions, Sizer, size_in_bytes
from engine.ir.backward import Backward
from engine.ir.graph import Node
from engine.ir.inline import Inlined
from engine.ir.model import Model
from engine.ir.types import gradient_type


class StepCost:
    def __init__(self, model: Model, pair: Backward, dims: Mapping[str, int]) -> None:
        self.pair = pair
        self.flat_forward, self.flat_backward = Inlined(pair.forward), Inlined(pair.graph)
        self.dimensions = Dimensions(pair.forward, dims)
        self.sizer = sizer = Sizer(model.inference, self.dimensions.bound)
        """It knows the sizes that only the forward graph settles, such as a seed's."""
        self.forward = profile(self.flat_forward.graph, sizer)
        self.guessed = list(sizer.guessed)
        """The forward tensors and loops whose sizes depend on data."""
        taken = {
            name: gradient_type(self.forward.types[fwd_id]) if is_gradient else self.forward.types[fwd_id]
            for name, (fwd_id, is_gradient) in zip(pair.graph.inputs, pair.inputs)
        }
        self.backward = profile(self.flat_backward.graph, sizer, taken)
        self.given = {*pair.forward.inputs, *pair.forward.passed}
        """Inputs and weights, which the caller holds whatever is saved."""
        self.results = [name for name, of in zip(pair.graph.outputs, pair.outputs) if of in self.given]
        """Their gradients, which no way of stitching can shrink."""
        self.saved = [name for name in dict.fromkeys(pair.saved) if name not in self.given]

    def bytes_of(self, forward_tensors: Iterable[str]) -> int:
        return sum(size_in_bytes(self.forward.types[name]) for name in forward_tensors)

    @cached_property
    def saved_bytes(self) -> int:
        return self.bytes_of(self.saved)

    @cached_property
    def recomputation(self) -> Cost:
        return total([cost for node, cost in self.backward.costs.items() if node.recomputed])

    @cached_property
    def backward_proper(self) -> Cost:
        whole = self.backward.cost
        return Cost(whole.flops - self.recomputation.flops, whole.moved - self.recomputation.moved)

    @property
    def extra_flops(self) -> float:
        return self.recomputation.share_of(total([self.forward.cost, self.backward_proper]))

    @cached_property
    def peak_bytes(self) -> int:
        return self._peak(self.results)

    @property
    def total_bytes(self) -> int:
        """The peak, with inputs, weights and their gradients."""
        return self._peak(()) + self.bytes_of({*self.given, *self.pair.forward.initializers})

    @property
    def memory(self) -> Memory:
        patterns = resident_peak(self.forward.pattern(self.flat_forward.graph), planned=True)
        patterns += resident_peak(self.backward.pattern(self.flat_backward.graph), self._is_planned)
        return Memory(self.peak_bytes, self.total_bytes, self.peak_bytes + patterns)

    @cached_property
    def _forward_peak(self) -> int:
        return resident_peak(self.forward.lives(self.flat_forward.graph), planned=True)

    @cached_property
    def _is_planned(self) -> bool:
        return self.is_planned(self.saved, [node for node in self.backward.costs if node.recomputed])

    def is_planned(self, saved: Iterable[str], recomputed: Iterable[Node]) -> bool:
        """Whether a runtime will know the shapes in a backward graph that takes and recomputes these."""
        if self.dimensions.named or is_work(recomputed):
            return False
        return all(self.bytes_of([name]) < LARGE_ACTIVATION for name in (*saved, *self.pair.provided))

    def _peak(self, left_out: Iterable[str]) -> int:
        """Saved tensors and provided gradients are inputs of the backward graph, so they live throughout it."""
        held = (
            self.saved_bytes + self.bytes_of(self.pair.provided) + kept_by_arena(self._forward_peak, self.saved_bytes)
        )
        backward = resident_peak(self.backward.lives(self.flat_backward.graph, left_out), self._is_planned)
        return max(self._forward_peak, held + backward)
