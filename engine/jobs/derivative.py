"""POST /derivative."""

from dataclasses import replace

from onnx import ModelProto

from engine.autodiff.custom import CustomGradients
from engine.autodiff.paths import PathFinder
from engine.autodiff.selection import select
from engine.context import Context
from engine.derivatives.data_inputs import Axes, batch_axes, batch_size, one_sample
from engine.derivatives.kinds import Derivative, Kinds
from engine.derivatives.memory import Memory
from engine.derivatives.point import Point
from engine.derivatives.samples import Samples
from engine.errors import Refused, quoted
from engine.ir.model import Model
from engine.ir.weights import with_weights_as_inputs
from engine.ir.write import write_model
from engine.jobs.reply import Reply, with_verification
from engine.jobs.stages import collector_paused, read_request
from engine.passes.dropout import keep_dropouts
from engine.passes.narrow_weights import taking_bytes
from engine.passes.shared_sizes import with_size_check
from engine.targets import target_named
from engine.weights.catalog import Catalog
from engine.weights.constants import record_kinds
from engine.weights.fingerprints import Fingerprints
from engine.weights.warnings import export_warnings
from schemas.autodiff import AutodiffOptions, GradientOptions
from schemas.derivative import DerivativeOptions
from schemas.verify import Verify


def derivative(source: ModelProto, options: DerivativeOptions, context: Context) -> Reply:
    with collector_paused():
        compiled = compile_derivative(source, options, context)
        with context.stage("write"):
            reply = _write(compiled, options)
    if options.verify is None:
        return reply
    return with_verification(reply, check_derivative(compiled, options, options.verify, context))


def check_derivative(compiled: Derivative, options: DerivativeOptions, request: Verify, context: Context) -> Reply:
    from engine.verify.derivatives import verify

    with context.stage("verify"):
        return verify(compiled, options, request, context)


def compile_derivative(source: ModelProto, options: DerivativeOptions, context: Context) -> Derivative:
    sized = target_named(options.target).sized(source, options.dims)
    if not options.per_sample:
        if options.data_inputs is not None:
            raise Refused("invalid_argument", "dataInputs applies only together with perSample.")
        model, custom = read_request(sized, _as_autodiff(options), context)
        return _differentiate(model, custom, options, Memory(model, options), context)
    warnings: list[str] = []
    axes = batch_axes(source, options.data_inputs, warnings)
    model, custom = _read_for_one_sample(sized, axes, options, context)
    model.warnings += warnings
    samples = Samples(model, axes, batch_size(sized, axes), options)
    of_one = _differentiate(model, custom, options, Memory(model, options, beside=samples.memory), context)
    with context.stage("batch"):
        return samples.batched(of_one)


def _read_for_one_sample(
    source: ModelProto, axes: Axes, options: DerivativeOptions, context: Context
) -> tuple[Model, CustomGradients]:
    try:
        return read_request(one_sample(source, axes), _as_autodiff(options), context)
    except Refused as error:
        if error.code != "invalid_graph":
            raise
        read_request(source, _as_autodiff(options), context)  # The model may be at fault at any size.
        detail = f"The model does not take a batch of one. Export it with an open batch size. {error.detail}"
        raise Refused("invalid_argument", detail, **error.facts) from None


def _differentiate(
    model: Model, custom: CustomGradients, options: DerivativeOptions, memory: Memory, context: Context
) -> Derivative:
    reverse, catalog = _as_autodiff(options), Catalog(model.main)
    paths = PathFinder(custom.of(model).covered_inputs if custom else None)
    of, wrt, _ = select(model.main, catalog, reverse, paths, model.warnings)
    of, wrt = list(dict.fromkeys(of)), list(dict.fromkeys(wrt))
    if not of or (len(of) > 1 and options.kind not in ("jvp", "jacobian")):
        detail = f"A {options.kind} is that of one tensor. Name it in `of`, which is now {quoted(of) or 'empty'}."
        raise Refused("invalid_argument", detail, tensors=of[:1000])
    model.warnings += export_warnings(catalog, wrt, Fingerprints(context.weight_bytes, options.fingerprints))
    with context.stage("sweep"):
        result = Kinds(Point(model, custom, reverse), of, wrt, options, memory).build()
    result.model.warnings = model.warnings  # The inner sweeps' warnings name tensors that the user never sees.
    return result


def _write(compiled: Derivative, options: DerivativeOptions) -> Reply:
    graph = with_size_check(compiled.model, keep_dropouts(compiled.model, compiled.model.main))
    if options.weights == "inputs":
        fed = with_weights_as_inputs(graph)
        # The weights are inputs of the model, and so come before the tangents.
        fed.inputs.sort(key=set(compiled.tangents.values()).__contains__)
        graph = taking_bytes(compiled.model, fed, graph.inputs)
    model = compiled.model.with_main(graph)
    target, catalog = target_named(options.target), Catalog(compiled.forward)
    # Barriers cost a small graph a tenth of its time. They are for a budget, and for weights that must stay packed.
    if not options.budget and not catalog.origins.quantized:
        target = replace(target, barriers=False)
    written = write_model(*target.apply(model, graph, options.dims))
    record_kinds(written.proto.graph, set(compiled.forward.weights), catalog.constants)
    return {
        "graph": written,
        "tangents": [{"input": name, "wrt": wrt} for wrt, name in compiled.tangents.items()],
        "results": [result.info() for result in compiled.results],
        "warnings": model.warnings,
    }


def _as_autodiff(options: DerivativeOptions) -> AutodiffOptions:
    shared = {name: getattr(options, name) for name in GradientOptions.model_fields}
    return AutodiffOptions().model_copy(update=shared | {"grads_provided": options.of, "grads_required": options.wrt})
