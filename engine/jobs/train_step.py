"""The entry point for /train-step."""

from dataclasses import replace
from functools import partial

from onnx import ModelProto

from engine.autodiff.joint import join
from engine.autodiff.paths import PathFinder
from engine.autodiff.recompute import cheap_to_repeat, recompute
from engine.build.editor import pruned
from engine.context import Context
from engine.cost.single import SingleGraph
from engine.formats.written import Written
from engine.ir.graph import Graph, inputs_of, outputs_of
from engine.ir.model import Model
from engine.ir.pair import Pair
from engine.ir.weights import with_weights_as_inputs, without_unread_initializers
from engine.ir.write import write_model
from engine.jobs.reply import Reply
from engine.jobs.stages import collector_paused, differentiate, read_request
from engine.jobs.step_budget import step_report, within_budget
from engine.jobs.step_model import Trainable, as_autodiff, element_count, read_trainable
from engine.passes.dropout import keep_dropouts
from engine.passes.in_place import order_updates
from engine.passes.narrow_weights import taking_bytes
from engine.passes.order import eager_order
from engine.passes.shared_sizes import with_size_check
from engine.precision.int8 import repeat_widening_products, without_int8_products
from engine.precision.prepared import split_off_preparation, with_preparation
from engine.precision.reduce import reduced
from engine.targets import target_named
from engine.training.chunked import Flow
from engine.training.extension import extending
from engine.training.inference_mode import to_inference_mode
from engine.training.losses import add_losses, check_form
from engine.training.objective import Objective, add_objective
from engine.training.optimizers import check_optimizer
from engine.training.state import split_off_init
from engine.training.update import Gradients, Step, add_update
from schemas.training import State, TrainStepOptions

SMALLEST_IN_PLACE = 2**15
"""In elements. A second copy of a smaller weight costs less than the barrier that would spare it."""


@collector_paused()
def train_step(source: ModelProto, options: TrainStepOptions, context: Context) -> Reply:
    check_optimizer(options.optimizer)
    for loss in options.losses:
        check_form(loss)
    trainable = read_trainable(source, options, context)
    evaluation = {"evalGraph": _eval_graph(trainable, options, context)} if "evalGraph" in options.include else {}
    flow = Flow(trainable.choice.trained, options.stop_gradients, trainable.custom.ops, options.straight_through)
    model, preparation = _in_precision(trainable, options)
    objective = add_objective(model, trainable.losses, trainable.shown_outputs, flow, options)
    step = within_budget(partial(_step, source, trainable, objective, preparation, context), options)
    return step | evaluation | _description(trainable, objective)


def _in_precision(trainable: Trainable, options: TrainStepOptions) -> tuple[Model, Graph | None]:
    """Also what `initGraph` is to make of frozen weights. It cannot if the caller holds them."""
    in_init, spared = options.weights == "keep", options.called_graphs_grad_info
    model, prepared = reduced(trainable.model, options.precision, trainable.state, spared, in_pieces=in_init)
    return split_off_preparation(model, prepared) if prepared and in_init else (model, None)


def _step(
    posted: ModelProto,
    trainable: Trainable,
    objective: Objective,
    preparation: Graph | None,
    context: Context,
    options: TrainStepOptions,
) -> Reply:
    target = target_named(options.target)
    pair, model, gradients = _backward_passes(trainable, objective, options, context)
    with context.stage("write"):
        step = add_update(model, objective, gradients, trainable.choice, options)
        step = step if target.barriers else _soonest_first(step)
        graph, init = _step_and_init(model, step, trainable, objective, preparation, options)
        state = {entry.input: entry.output for entry in step.state}
        lowered, graph = target.lower(model, graph, options.dims)
        graph, in_place = order_updates(lowered, graph, state, _worth_a_barrier(graph, step.state, options))
        finished = SingleGraph(
            *target.finish(lowered, with_size_check(lowered, graph), options.dims), [*state.values()]
        )
        reply = step_report(pair, finished, options) | {
            "stepGraph": write_model(finished.model, finished.graph),
            "initGraph": write_model(*target.apply(model, init)),
            "learningRateInput": step.learning_rate,
            "frozenInputs": preparation.outputs if preparation else [],
            "skippedOutput": step.skipped,
            "state": [entry.model_dump() | {"inPlace": entry.input in in_place} for entry in step.state],
            "warnings": list(dict.fromkeys(model.warnings)),
        }
    if options.phases:
        from engine.jobs.phases import add_phases, plan_phases

        with context.stage("phases"):
            forward = graph if target.fixes_sizes else trainable.model.main
            add_phases(reply, lowered, plan_phases(lowered, graph, forward, posted, options, state), target)
    return reply


def _soonest_first(step: Step) -> Step:
    """OpenVINO finishes one output after another. In this order it uses each gradient while that is in the cache."""
    graph = replace(step.graph, outputs=[entry.output for entry in step.state])
    order = {name: at for at, name in enumerate(outputs_of(eager_order(graph)))}
    return step._replace(state=sorted(step.state, key=lambda entry: order.get(entry.output, 0)))


def _step_and_init(
    model: Model,
    step: Step,
    trainable: Trainable,
    objective: Objective,
    preparation: Graph | None,
    options: TrainStepOptions,
) -> tuple[Graph, Graph]:
    """The step with its promised inputs and outputs, and the graph that gives its first state."""
    reported = [objective.losses.total, *objective.losses.outputs, *filter(None, [step.skipped])]
    outputs = [*trainable.shown_outputs, *reported, *(entry.output for entry in step.state)]
    graph = _with_signature(model, step.graph, outputs, trainable, options)
    if options.precision == "int8":
        graph = without_int8_products(model, graph)
    init = split_off_init(model, graph, [*(entry.input for entry in step.state), step.learning_rate], step.first_values)
    if preparation:
        init = with_preparation(model, init, preparation, barriers=target_named(options.target).barriers)
    return graph, init


def _worth_a_barrier(step: Graph, state: list[State], options: TrainStepOptions) -> set[str]:
    """The weights whose update should wait for their readers, so that it can be made in place."""
    if not target_named(options.target).barriers:
        return set()
    weights = [entry.input for entry in state if entry.kind == "weight"]
    return {name for name in weights if options.phases or element_count(step, [name]) >= SMALLEST_IN_PLACE}


def _backward_passes(
    trainable: Trainable, objective: Objective, options: TrainStepOptions, context: Context
) -> tuple[Pair, Model, list[Gradients]]:
    """One for each part of the objective, all in one graph. The pair is the first's."""
    model, pairs, gradients = objective.model, [], list[Gradients]()
    stops = [
        name for name in options.stop_gradients if name in model.main.types or name not in trainable.model.main.types
    ]
    for part, weights in zip(objective.parts, _weights_by_part(trainable, objective, stops)):
        if weights:
            settings = as_autodiff(options, weights, part.minimized).model_copy(update={"stop_gradients": stops})
            pairs.append(pair := differentiate(model, trainable.custom, settings, context))
            if "stitch_strategy" not in options.model_fields_set:
                recompute(pair.model, pair.backward, cheap_to_repeat(pair.backward))
                if options.precision == "int8":
                    repeat_widening_products(pair.model, pair.backward)
            model = pair.model.with_main(join(pair.backward, pair.own_outputs))
        gradients.append(dict(zip(weights, model.main.outputs[-len(weights) :])))
    return pairs[0], model, gradients


def _weights_by_part(trainable: Trainable, objective: Objective, stops: list[str]) -> list[list[str]]:
    """A weight that no part depends on goes with the first, whose sweep then refuses it or gives zeros."""
    graph, choice = objective.model.main, trainable.choice
    read = set(inputs_of(graph.nodes)) if choice.twins else set()
    # The cache's branch of a merged decoder is gone, but its copy of a weight follows the other.
    weights = [name for name in choice.trained if name in read or read.isdisjoint(choice.twins.get(name, ()))]
    if len(objective.parts) == 1:
        return [weights]
    paths = (PathFinder(None).between(graph.nodes, graph.types, weights, [p.minimized], stops) for p in objective.parts)
    first, *others = [path.reached for path in paths]
    first |= set(weights).difference(*others)
    return [[name for name in weights if name in reached] for reached in (first, *others)]


def _eval_graph(trainable: Trainable, options: TrainStepOptions, context: Context) -> Written:
    state, source = trainable.state, write_model(trainable.model, trainable.model.main).whole()
    to_inference_mode(source, state)
    model, _ = read_request(source, as_autodiff(options, state), context)
    with extending(model, model.main) as extension:
        losses = add_losses(model, extension, trainable.losses)
        graph = extension.finish()
    predictions = [name for joined in trainable.joined if joined for name in joined.outputs]
    outputs = [*graph.outputs, *predictions, losses.total, *losses.outputs]
    graph = _with_signature(model, graph, outputs, trainable, options)
    read = {*inputs_of(graph.nodes), *graph.outputs}
    graph.inputs = [name for name in graph.inputs if name in read or name not in state]
    split_off_init(model, graph, [name for name in state if name in read], {})
    return write_model(*target_named(options.target).apply(model, with_size_check(model, graph)))


def _with_signature(
    model: Model, graph: Graph, outputs: list[str], trainable: Trainable, options: TrainStepOptions
) -> Graph:
    """The graph with those outputs, and only what they need."""
    graph = keep_dropouts(model, pruned(graph, list(dict.fromkeys(outputs))))
    if options.weights == "inputs":
        graph = taking_bytes(model, with_weights_as_inputs(graph, but=trainable.added), graph.inputs)
    return without_unread_initializers(graph)


def _description(trainable: Trainable, objective: Objective) -> Reply:
    terms = zip(objective.losses.terms, trainable.joined)
    targets = [next(iter(joined.inputs), None) if joined else term.target for term, joined in terms]
    return {
        "targetInput": next(filter(None, targets), None),
        "targetInputs": targets,
        "lossOutput": objective.losses.total,
        "lossOutputs": objective.losses.outputs,
        "trainedParameters": element_count(trainable.model.main, trainable.choice.trained),
        "totalParameters": trainable.total_parameters,
    }
