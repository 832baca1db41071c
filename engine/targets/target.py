"""A target is data: the operators that it allows, and the passes that each graph goes through."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from engine.ir.graph import Graph
from engine.ir.model import Model
from engine.ir.pair import Pair
from engine.ir.types import Shape
from engine.passes.schedule import schedule, schedule_forward
from engine.passes.specialize import specialize, specialize_pair, with_fixed_sizes
from engine.passes.specialize.dialect import Dialect

Pass = Callable[[Model, Graph], Graph]
"""It leaves its argument as it is, and keeps the positions of the graph's inputs and outputs."""


@dataclass(frozen=True)
class Target:
    dialect: Dialect | None = None
    """The opset, operators and forms of a target that fixes every size."""
    passes: Sequence[Pass] = ()
    """Run on each graph as it is written, so they see a joint graph or a step whole."""
    speedups: Sequence[Pass] = ()
    """Passes that spend memory to save time. Phases, which are cut to a limit beforehand, go without them."""
    last: Sequence[Pass] = ()
    """Run after scheduling, which adds views, and needs the sizes under their own names."""
    barriers: bool = True
    """Whether nodes may be added whose only purpose is to hold a runtime to an order."""
    portable: bool = True
    """Whether the graphs are for more runtimes than ONNX Runtime. See `Model.portable`."""

    @property
    def fixes_sizes(self) -> bool:
        return self.dialect is not None

    def sized(self, source: ModelProto, dims: Mapping[str, int]) -> ModelProto:
        """The model to differentiate for this target."""
        return with_fixed_sizes(source, dims) if self.dialect else source

    def lower_pair(self, pair: Pair, shapes: Mapping[str, Shape] = {}) -> Pair:
        """Both graphs in the target's dialect. Each is then written through `finish`."""
        return specialize_pair(self.dialect, pair, shapes) if self.dialect else pair

    def apply(self, model: Model, graph: Graph, dims: Mapping[str, int] | None = None) -> tuple[Model, Graph]:
        """A graph that stands alone, such as a step, ready for `write_model`."""
        return self.finish(*self.lower(model, graph, dims or {}), dims)

    def lower(self, model: Model, graph: Graph, dims: Mapping[str, int]) -> tuple[Model, Graph]:
        """The first half of `apply`: the graph in the target's dialect."""
        if self.dialect:
            model = specialize(self.dialect, model, graph, dims)
            graph = model.main
        return model, graph

    def finish(
        self, model: Model, graph: Graph, dims: Mapping[str, int] | None = None, *, is_forward: bool = False
    ) -> tuple[Model, Graph]:
        """Run the passes on a graph that is lowered already. Given `dims`, it is then scheduled for those sizes."""
        result = graph
        for run in (*self.speedups, *self.passes):
            result = run(model, result)
        if self.barriers and dims is not None:
            result = (schedule_forward if is_forward else schedule)(model, result, dims)
        for run in self.last if dims is not None else ():
            result = run(model, result)
        return model.with_main(result) if result is not graph and graph is model.main else model, result
