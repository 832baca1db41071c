"""Writes a pair of graphs as the parts of a reply."""

from dataclasses import replace
from typing import Any

from onnx import ModelProto

from engine.autodiff.joint import join
from engine.context import Context
from engine.formats.written import Written
from engine.ir.graph import Graph
from engine.ir.model import Model
from engine.ir.pair import Pair
from engine.ir.weights import with_weights_as_inputs
from engine.ir.write import write_model
from engine.jobs.stages import compile_gradient
from engine.passes.dropout import keep_dropouts
from engine.passes.narrow_weights import holding_narrow_weights, taking_bytes
from engine.passes.saved_sizes import pass_sizes_as_shapes
from engine.passes.shared_sizes import with_size_check
from engine.targets.target import Pass, Target
from engine.views.picture import Panel, picture
from engine.weights.catalog import Catalog
from engine.weights.constants import record_kinds
from schemas.autodiff import AutodiffOptions, PairOptions

Reply = dict[str, Any]
"""JSON data, except that each graph in it is `Written`, which the caller encodes."""

_SAVING = ("SafeAddFwdOutputs", "AddFwdOutputs", "Unstitched")


def write_reply(
    pair: Pair, options: PairOptions, context: Context, target: Target, posted: ModelProto | None = None
) -> Reply:
    """For a reply with phases, `posted` is the model as it came. They take its initializers as inputs."""
    reply: Reply = {"bwdGraphInfo": None}
    if "report" in options.include or "curve" in options.include:
        with context.stage("report"):
            reply["report"] = _report(pair, options)
    panels = list(picture(pair)) if {"dot", "svg"}.intersection(options.include) else []
    declared, is_fed = set(pair.backward.forward.inputs), options.weights == "inputs"

    def feedable(model: Model, graph: Graph) -> Graph:
        return taking_bytes(model, graph, declared) if is_fed else graph

    with context.stage("write"):
        main = keep_dropouts(pair.model, pair.model.main)
        pair = pair.with_main(with_weights_as_inputs(main) if is_fed else main)
        reply |= _graphs(pair.with_main(with_size_check(pair.model, pair.model.main)), options, target, feedable)
    if posted and isinstance(options, AutodiffOptions):
        from engine.jobs.phases import add_phases, plan_phases
        from engine.views.phases import phases_panel

        with context.stage("phases"):  # They have fixed sizes, and so need no check of them.
            joint = feedable(pair.model, join(pair.backward, pair.own_outputs))
            plan = plan_phases(pair.model, joint, pair.backward.forward, posted, options)
            add_phases(reply, pair.model, plan, target)
            panels += [phases_panel(plan)] if panels else []
    return reply | _drawn(panels, options) | {"warnings": pair.model.warnings}


def with_verification(reply: Reply, verification: dict[str, Any]) -> Reply:
    if not verification["passed"]:
        reply["warnings"].append(f"The verification is inconclusive. {verification['detail']}")
    return reply | {"verification": verification}


def _graphs(pair: Pair, options: PairOptions, target: Target, feedable: Pass) -> Reply:
    def written(model: Model, graph: Graph, *, is_forward: bool = False) -> Written:
        fed = feedable(model, graph)
        model = model.with_main(fed) if graph is model.main else model
        return write_model(*target.finish(model, fed, options.dims, is_forward=is_forward))

    # These two passes matter only where the graphs run apart.
    apart = replace(pair, backward=holding_narrow_weights(pair.backward))
    apart = pass_sizes_as_shapes(apart) if target.portable else apart
    reply: Reply = {"bwdGraphInfo": apart.backward.info()}
    if "bwdGraph" in options.include:
        reply["bwdGraph"] = written(apart.model, apart.backward.graph)
    if "fwdGraph" in options.include:
        reply["fwdGraph"] = written(apart.model, apart.model.main, is_forward=True)
    if "jointGraph" in options.include:
        joint = reply["jointGraph"] = written(pair.model, join(pair.backward, pair.own_outputs))
        # It is the graph that is posted again, to train on a gradient.
        if options.weights != "inputs" and not target.fixes_sizes:
            forward = pair.backward.forward
            record_kinds(joint.proto.graph, set(forward.weights), Catalog(forward).constants)
    reply["calledGraphsGradInfo"] = {
        called.forward.id: called.info() | {"bwdGraph": write_model(*target.finish(pair.model, called.graph))}
        for called in pair.called
    }
    return reply


def _report(pair: Pair, options: PairOptions) -> dict[str, Any]:
    from engine.cost.report import report
    from engine.cost.single import SingleGraph

    single = None
    if "jointGraph" in options.include:
        single = SingleGraph.of_joint(pair.model, join(pair.backward, pair.own_outputs), pair.backward)
    return report(pair, options, single) | ({"curve": _curve(pair, options)} if "curve" in options.include else {})


def _drawn(panels: list[Panel], options: PairOptions) -> dict[str, str]:
    pictures = {}
    if "dot" in options.include:
        from engine.views.dot import to_dot

        pictures["dot"] = to_dot(panels)
    if "svg" in options.include:
        from engine.views.svg import to_svg

        pictures["svg"] = to_svg(panels)
    return pictures


def _curve(pair: Pair, options: PairOptions) -> list[dict[str, Any]]:
    from engine.stitch.budget.curve import curve  # Imports scipy, which is slow to load.

    if isinstance(options, AutodiffOptions) and options.stitch_strategy not in _SAVING:
        # The choices start from a backward graph that recomputes nothing.
        plain = options.model_copy(update={"stitch_strategy": "Unstitched", "budget": None})
        pair = compile_gradient(pair.model.source, plain, Context(pair.model.limits))
    return curve(pair, options)
