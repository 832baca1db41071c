"""The stages that several jobs share."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from onnx import ModelProto

from engine.autodiff.custom import CustomGradients
from engine.autodiff.gradient_cuts import restore_gradient_cuts
from engine.autodiff.selection import requested
from engine.autodiff.vjp import vjp
from engine.context import Context
from engine.errors import Refused, quoted
from engine.ir.model import Model
from engine.ir.pair import Pair
from engine.ir.read import read_model
from engine.precision.reduce import lowered_pair, reduced
from engine.stitch.strategies import stitcher_for
from engine.targets import target_named
from engine.weights.catalog import Catalog
from engine.weights.fingerprints import Fingerprints
from engine.weights.read import read_with_weights
from engine.weights.warnings import export_warnings
from schemas.autodiff import AutodiffOptions


@contextmanager
def collector_paused() -> Iterator[None]:
    """A compilation makes many objects and few cycles, so Python's collector would walk them in vain."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def compile_gradient(source: ModelProto, options: AutodiffOptions, context: Context) -> Pair:
    model, custom = read_request(source, options, context)
    catalog = Catalog(model.graph(options.fwd_graph_id))
    if options.precision == "exact":
        pair = differentiate(model, custom, options, context, catalog)
    else:
        pair = _in_less_precision(model, custom, options, context, catalog)
    backward = pair.backward
    if options.bwd_graph_id and options.bwd_graph_id != backward.graph.id:
        _name_backward_graph(pair, options.bwd_graph_id)
    fingerprints = Fingerprints(context.weight_bytes, options.fingerprints)
    pair.model.warnings += export_warnings(catalog, backward.outputs, fingerprints)
    return pair


def _name_backward_graph(pair: Pair, graph_id: str) -> None:
    if pair.model.new_id(graph_id) != graph_id:
        detail = f"bwdGraphId {quoted([graph_id])} is the id of another graph. Choose one that the model does not use."
        raise Refused("invalid_argument", detail, graphs=[graph_id[:120]])
    graph = pair.backward.graph
    graph.id, graph.operator = graph_id, (graph.operator[0], graph_id, "")


def _in_less_precision(
    model: Model, custom: CustomGradients, options: AutodiffOptions, context: Context, catalog: Catalog
) -> Pair:
    if model.graph(options.fwd_graph_id) is not model.main:
        raise Refused("invalid_argument", "precision applies only to the main graph; leave out fwdGraphId.")
    with context.stage("precision"):
        varying, _ = requested(catalog, options.grads_required)
        model, prepared = reduced(model, options.precision, varying, options.called_graphs_grad_info)
    return lowered_pair(differentiate(model, custom, options, context, catalog), prepared)


def read_request(
    source: ModelProto, options: AutodiffOptions, context: Context, companions: Sequence[ModelProto] = ()
) -> tuple[Model, CustomGradients]:
    """`companions` will be read into the same model later."""
    with context.stage("read"):
        custom = CustomGradients(options.called_graphs_grad_info)
        required = frozenset(options.grads_required or ())
        read = partial(
            read_model,
            limits=context.limits,
            root=options.fwd_graph_id,
            required=required,
            companions=[*custom.models, *companions],
            differentiable_ops=custom.ops,
        )
        model = read_with_weights(read, source, required, options.called_graphs_grad_info)
        target = target_named(options.target)
        model.portable, model.fixes_sizes = target.portable, target.fixes_sizes
        restore_gradient_cuts(model)
    return model, custom


def differentiate(
    model: Model, custom: CustomGradients, options: AutodiffOptions, context: Context, catalog: Catalog | None = None
) -> Pair:
    is_sized = target_named(options.target).fixes_sizes
    stitcher = stitcher_for(options.model_copy(update={"dims": {}}) if is_sized else options)
    with context.stage("sweep"):
        pair = vjp(model, options, custom, stitcher.stitch_function, catalog)
    with context.stage("stitch"):
        stitcher.stitch(pair.model, pair.backward)
    return pair
