"""POST /execute: compile, run forward, run backward."""

from onnx import ModelProto

from engine.backends.choice import open_backend
from engine.backends.tensors import read_tensors, write_tensor
from engine.context import Context
from engine.errors import Refused, quoted
from engine.execution.single import load_graph
from engine.execution.step import Arrays, Step, fed_inputs, feedable
from engine.ir.graph import Graph
from engine.ir.model import Model
from engine.ir.types import gradient_type
from engine.jobs.autodiff import check_gradient
from engine.jobs.derivative import check_derivative, compile_derivative
from engine.jobs.reply import Reply
from engine.jobs.stages import compile_gradient, read_request
from engine.phases.report import phases_report
from engine.targets import target_named
from schemas.derivative import Derivative, DerivativeOptions
from schemas.execute import ExecuteOptions

GRAPH_OPTIONS = ("backend", "inputs", "tensor_format", "target", "dims")
"""Those that apply to any graph that is run."""


def execute(source: ModelProto, options: ExecuteOptions, context: Context) -> Reply:
    if options.derivative:
        return _execute_derivative(source, options, options.derivative, context)
    if options.tangents:
        raise Refused("invalid_argument", "tangents apply only together with derivative.")
    if options.grads_provided == [] and options.grads_required is None and options.loss is None:
        return _execute_forward(source, options, context)
    with open_backend(options.backend, context) as backend:
        pair = compile_gradient(source, options, context)
        graph, provided = pair.backward.forward, pair.backward.provided
        if unknown := [name for name in options.anchors if not name or name not in graph.types]:
            detail = (
                f"The graph {quoted([graph.id])} has no tensor {quoted(unknown)} to anchor. "
                "For a tensor's gradient, name the tensor in gradsRequired."
            )
            raise Refused("unknown_tensor", detail, tensors=[name[:200] for name in unknown])
        inputs = _read_inputs(graph, options)
        seed_types = {name: gradient_type(graph.types[name]) for name in provided}
        read_tensors("grads", options.grads, seed_types, provided)

        def seeds_for(values: Arrays) -> Arrays:
            """Only the forward run settles every size."""
            types = {name: static_type._replace(shape=values[name].shape) for name, static_type in seed_types.items()}
            return read_tensors("grads", options.grads, types, provided)

        with context.stage("run"):
            anchors, limit = [*options.anchors, *provided], options.phases.max_bytes if options.phases else None
            step = Step(pair, backend, inputs, anchors, seeds_for, options.target, limit)

    outputs, anchored = ({name: step.values[name] for name in names} for names in (pair.own_outputs, options.anchors))
    reply = _reply(options, step.warnings, outputs, step.gradients, anchored)
    if options.backend == "simulator":
        reply["peakBytes"] = step.peak_bytes
    if step.plan:
        reply["phases"] = phases_report(step.plan)
    if options.verify is not None:
        reply["verification"] = check_gradient(pair, options, options.verify, context, {})
    return reply


def _execute_derivative(source: ModelProto, options: ExecuteOptions, wanted: Derivative, context: Context) -> Reply:
    shared = DerivativeOptions.model_fields.keys() - Derivative.model_fields.keys()
    _refuse_options(
        options, {*GRAPH_OPTIONS, *shared, "derivative", "tangents"}, "derivative takes the gradient's place"
    )
    request = DerivativeOptions.model_construct(**{name: getattr(options, name) for name in shared}, **dict(wanted))
    compiled = compile_derivative(source, request, context)
    types = {x: compiled.model.main.types[name] for x, name in compiled.tangents.items()}
    tangents = {compiled.tangents[x]: t for x, t in read_tensors("tangents", options.tangents, types, types).items()}
    reply = _run_alone(compiled.model, _read_inputs(compiled.forward, options) | tangents, options, context)
    reply["results"] = [result.info() for result in compiled.results]
    if options.verify is not None:
        reply["verification"] = check_derivative(compiled, request, options.verify, context)
    return reply


def _execute_forward(source: ModelProto, options: ExecuteOptions, context: Context) -> Reply:
    """No gradient is provided or required, as for a graph that /derivative returned."""
    _refuse_options(options, {*GRAPH_OPTIONS, "grads_provided"}, "there is no gradient to compute")
    model, _ = read_request(target_named(options.target).sized(source, options.dims), options, context)
    return _run_alone(model, _read_inputs(model.main, options), options, context)


def _refuse_options(options: ExecuteOptions, accepted: set[str], why: str) -> None:
    fields = ExecuteOptions.model_fields
    if stray := [name for name, value in options if name not in accepted and value != fields[name].default]:
        raise Refused(
            "invalid_argument", f"{quoted(fields[name].alias or name for name in stray)} cannot apply: {why}."
        )


def _read_inputs(graph: Graph, options: ExecuteOptions) -> Arrays:
    return read_tensors("inputs", options.inputs, feedable(graph), fed_inputs(graph))


def _run_alone(model: Model, inputs: Arrays, options: ExecuteOptions, context: Context) -> Reply:
    with open_backend(options.backend, context) as backend, context.stage("run"):
        arrays = load_graph(model, backend, inputs, options.target)(inputs)
    return _reply(options, model.warnings, arrays, {}, {})


def _reply(options: ExecuteOptions, warnings: list[str], outputs: Arrays, gradients: Arrays, anchors: Arrays) -> Reply:
    reply: Reply = {
        part: {name: write_tensor(name, array, options.tensor_format) for name, array in arrays.items()}
        for part, arrays in {"outputs": outputs, "gradients": gradients, "anchors": anchors}.items()
    }
    return reply | {"backend": options.backend, "warnings": warnings}
