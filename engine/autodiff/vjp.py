"""Reverse mode, as a function from a graph to a pair of graphs."""

from collections.abc import Callable, Iterable, Sequence

from engine.autodiff.accumulate import zero_gradient
from engine.autodiff.assemble import assemble
from engine.autodiff.calls import call_gradients, if_gradients
from engine.autodiff.custom import CustomGradients
from engine.autodiff.hazards import DROPPED, UNBOUNDED, Hazards, marks_across_calls
from engine.autodiff.loops import invariants, loop_gradients, stitch_body
from engine.autodiff.paths import Names, Path, PathFinder, Step
from engine.autodiff.recompute import recompute
from engine.autodiff.rule_cache import Contributions
from engine.autodiff.selection import select
from engine.autodiff.sweep import Sweep
from engine.autodiff.unsupported import Unsupported
from engine.build.builder import Builder
from engine.build.tensors import full, shape_of
from engine.build.value import Value, named
from engine.ir.amend import add_outputs
from engine.ir.backward import GRADIENT_PREFIX, Backward
from engine.ir.graph import CALLEE, Graph, Node, unique
from engine.ir.model import Model
from engine.ir.pair import Pair
from engine.ir.types import gradient_type
from engine.ir.wiring import is_wired
from engine.weights.catalog import Catalog
from schemas.autodiff import AutodiffOptions

Stitch = Callable[[Model, Backward], None]


def save_internal(model: Model, backward: Backward) -> None:
    add_outputs(model, backward.forward, backward.internal)


def vjp(
    model: Model,
    options: AutodiffOptions,
    custom: CustomGradients | None = None,
    stitch_function: Stitch = save_internal,
    catalog: Catalog | None = None,
    hazards: type[Hazards] = Hazards,
) -> Pair:
    """The backward graph that the options ask for, not yet stitched, beside a copy of the forward graph.

    `model` stays as it is. The copy gains the masks, shapes and histories that the backward graph reads. Each
    function that it calls is differentiated once, and stitched by `stitch_function`. A caller that has the graph's
    `catalog` already can pass it.
    """
    model = model.with_main(model.main.copies()[model.main])
    graph = model.graph(options.fwd_graph_id)
    own_outputs = list(graph.outputs)
    custom = (custom or CustomGradients({})).of(model)
    differentiation = _Differentiation(model, options, stitch_function, custom, hazards)
    backward = differentiation.differentiate(graph, catalog or Catalog(graph))
    called = [entry for entry in differentiation.called.values() if model.graphs.get(entry.forward.id) is entry.forward]
    return Pair(model, backward, own_outputs, called)


class _Differentiation:
    def __init__(
        self,
        model: Model,
        options: AutodiffOptions,
        stitch_function: Stitch,
        custom: CustomGradients,
        hazards: type[Hazards],
    ) -> None:
        self.model = model
        self.options = options
        self.stitch_function = stitch_function
        self.custom = custom
        self.hazards = hazards
        self.paths = PathFinder(custom.covered_inputs if custom else None)
        self.unsupported = Unsupported()
        self.called: dict[tuple[Graph, Names, Names], Backward] = {}
        """The backward graph of each called graph, stitched."""
        self._demands: dict[Graph, tuple[Names, Names]] = {}
        self._across_calls = DROPPED | UNBOUNDED

    def differentiate(self, graph: Graph, catalog: Catalog) -> Backward:
        provided, required, path = select(graph, catalog, self.options, self.paths, self.model.warnings)
        self._gather_demands(graph, path)
        loss = self.options.loss
        backward = self._build(graph, path, [] if loss else provided, required, loss, self.options.stop_gradients)
        self.unsupported.refuse_if_any()
        return backward

    def _build(
        self,
        graph: Graph,
        path: Path,
        provided: Sequence[str],
        required: Sequence[str],
        loss: str | None = None,
        stops: Iterable[str] = (),
    ) -> Backward:
        with Builder(self.model, graph).active() as builder:
            seeds = []
            for name in provided:
                seed = builder.input(gradient_type(graph.types[name]), unique(GRADIENT_PREFIX + name, builder.types))
                seeds.append((name, named(seed)))
            if loss:
                seeds.append((loss, full(shape_of(named(loss)), self.options.loss_scaling, graph.types[loss].dtype)))
            sweep = Sweep(
                self.paths,
                self.unsupported,
                self._call_rule,
                self.options.straight_through,
                self.custom.ops,
                self._across_calls,
                self.hazards,
            )
            gradients = sweep.run(path, seeds, stops)
            totals = [gradients.total(name) or zero_gradient(named(name)) for name in required]
            return assemble(builder, provided, required, totals)

    def _gather_demands(self, root: Graph, path: Path) -> None:
        """A function gets one backward function, which serves what any of its calls asks for."""
        self._note_demands(path)
        if self._demands:
            self._across_calls = marks_across_calls(root)
            for graph in root.family():
                if graph in self._demands and not self.custom.has(graph):
                    self._note_demands(self.paths.through(graph, *self._demands[graph]))

    def _note_demands(self, path: Path) -> None:
        for step in path.steps:
            for graph, inner in step.inner.items() if step.inner else ():
                sources, sinks = self._demands.get(graph, (frozenset(), frozenset()))
                self._demands[graph] = (sources | inner.sources, sinks | inner.sinks)

    def _backward_of(self, node: Node, graph: Graph, path: Path) -> Backward:
        sources, sinks = self._demands.get(graph, (path.sources, path.sinks))
        if graph.kind == "body":
            sinks = sinks.difference(carried.after for carried in invariants(node, graph))
        if (key := (graph, sources, sinks)) not in self.called:
            if self.custom.has(graph):
                backward = self.custom.for_graph(graph, sources, sinks, node)
            else:
                provided = [name for name in dict.fromkeys(graph.outputs) if name in sinks]
                required = [name for name in graph.inputs if name in sources]
                backward = self._build(graph, self.paths.through(graph, sources, sinks), provided, required)
            if graph.kind == "function":
                self.stitch_function(self.model, backward)
            elif graph.kind == "branch":  # Only what cannot be recomputed is worth an output of both branches.
                add_outputs(self.model, graph, recompute(self.model, backward, backward.internal))
            else:
                stitch_body(self.model, backward)
            self.called[key] = backward
        return self.called[key]

    def _call_rule(self, step: Step, g: list[Value | None]) -> Contributions | None:
        node = step.node
        if not is_wired(node):
            return self.custom.operator_gradients(step, g)
        backwards = {
            graph: self._backward_of(node, graph, path) for graph, path in (step.inner or {}).items() if path.sources
        }
        if CALLEE in (node.graphs or {}):
            return call_gradients(step, g, backwards)
        return (if_gradients if node.op == "If" else loop_gradients)(step, g, backwards)
