"""python -m benchmarks.portability: what portable forms cost on ONNX Runtime, and a step's time on OpenVINO."""

import argparse
from collections import Counter
from functools import partial
from statistics import fmean
from tempfile import NamedTemporaryFile

import numpy as np
import onnx

from benchmarks.speed.operators import SHOWN
from benchmarks.speed.tables import markdown
from benchmarks.speed.timing import Timer, race, timer
from benchmarks.speed.workload import Workload, differentiate
from benchmarks.zoo import TIMED, Export
from engine.targets import target_named
from tests.models.running import Pair
from tests.models.samples import Arrays
from tests.runtimes.host import openvino_model
from tests.support.gradients import run
from tests.training.runs import compile_step, first_state

COLUMNS = (
    "ONNX Runtime: `onnx` over `onnxruntime`",
    "OpenVINO: step over forward",
    "over forward with constants",
    "`static` step over forward with fixed sizes",
)


def pair_on_onnx_runtime(workload: Workload, target: str) -> Timer:
    pair = Pair(differentiate(workload.model, **workload.options, target=target))
    step = partial(pair, workload.feeds, workload.sample.seeds)
    workload.check(step())
    return timer(step)


def on_openvino(model: onnx.ModelProto, feeds: Arrays, **settings: bool) -> partial[Arrays]:
    with NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        compiled = openvino_model(file.name, **settings)
    inputs = {port: feeds[name] for port in compiled.inputs for name in port.names & feeds.keys()}
    return partial(compiled.create_infer_request().infer, inputs, share_inputs=True, share_outputs=True)


def dims_for(workload: Workload, target: str) -> dict[str, int]:
    """The sample's sizes, for a target that fixes them."""
    declared = {entry.name: entry.type.tensor_type.shape.dim for entry in workload.export.model().graph.input}
    pairs = (pair for name, x in workload.sample.inputs.items() for pair in zip(declared[name], x.shape))
    return {dim.dim_param: size for dim, size in pairs if dim.dim_param and target == "static"}


def forward_on_openvino(workload: Workload, target: str = "onnx", **settings: bool) -> partial[Arrays]:
    """With the weights as inputs and the sizes as open, as that target's step has them."""
    model = target_named(target).sized(onnx.load_from_string(workload.model), dims_for(workload, target))
    return on_openvino(model, workload.feeds, **settings)


def inference_on_openvino(workload: Workload) -> partial[Arrays]:
    """The model as it was exported, so its weights are constants, packed once."""
    return on_openvino(workload.export.model(), workload.sample.inputs)


def step_on_openvino(workload: Workload, target: str = "onnx", **settings: bool) -> partial[Arrays]:
    """SGD on every weight, with a target that gives the loss the sample's seed for a gradient."""
    model, sample, rate = workload.export.model(), workload.sample, 1024
    optimizer = {"type": "sgd", "learningRate": rate}
    options = {"mergedWeights": "asIs", "splitWeights": "asIs", "target": target, "dims": dims_for(workload, target)}
    reply = compile_step(model, sample.weights, {"type": "mse"}, optimizer, **options)
    [seed], [output] = sample.seeds.values(), run(model, sample.inputs).values()
    feeds = first_state(reply) | sample.inputs | {reply["targetInput"]: output - seed * np.float32(seed.size / 2)}
    step = on_openvino(reply["stepGraph"], feeds, **settings)
    results = step()
    workload.check({e["input"]: (feeds[e["input"]] - results[e["output"]]) / rate for e in reply["state"]})
    return step


def measure(export: Export, repeats: int) -> list[float]:
    workload = Workload.of(export)
    contenders = {target: partial(pair_on_onnx_runtime, workload, target) for target in ("onnx", "onnxruntime")}
    for prepare in (forward_on_openvino, inference_on_openvino, step_on_openvino):
        contenders[prepare.__name__] = partial(timer, prepare(workload))
    for prepare in (forward_on_openvino, step_on_openvino):
        contenders[f"static {prepare.__name__}"] = partial(timer, prepare(workload, "static"))
    result = race(contenders, repeats)
    if result.failures:
        raise SystemExit(f"{export}: {result.failures}")
    portable, native, forward, inference, step, fixed_forward, fixed_step = result.seconds.values()
    return [portable / native, step / forward, step / inference, fixed_step / fixed_forward]


def _by_operator(job: partial[Arrays], earlier: int, repeats: int) -> Counter[str]:
    """Milliseconds from OpenVINO's profiler, with each node at its median. It gives only a mean of all runs so far."""
    request, means = job.func.__self__, []
    for _ in range(repeats + 1):
        job()
        means.append([node.real_time.total_seconds() * 1e3 for node in request.profiling_info])
    runs = np.diff(np.array(means) * (earlier + np.arange(1, repeats + 2))[:, None], axis=0)
    totals = Counter()
    for node, milliseconds in zip(request.profiling_info, np.median(runs, axis=0)):
        totals[node.node_type] += milliseconds
    return totals


def profile(export: Export, target: str, repeats: int) -> str:
    workload = Workload.of(export)
    forward = _by_operator(forward_on_openvino(workload, target, PERF_COUNT=True), 0, repeats)
    step = _by_operator(step_on_openvino(workload, target, PERF_COUNT=True), 1, repeats)  # It ran once to be checked.
    rows = [(name, forward[name], total) for name, total in step.most_common(SHOWN)]
    rows.append(("**all**", forward.total(), step.total()))
    return markdown([f"{export.name}, ms", "forward", "step"], [(name, f"{a:.1f}", f"{b:.1f}") for name, a, b in rows])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.portability", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TIMED, default=TIMED)
    parser.add_argument("--static", action="store_true", help="time the exports with fixed shapes")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--profile", choices=["onnx", "static"], help="break that step on OpenVINO down by operator")
    args = parser.parse_args()
    if args.profile:
        for name in args.models:
            print(profile(Export(name, dynamic=not args.static), args.profile, args.repeats))
        return
    print(f"| model | {' | '.join(COLUMNS)} |\n| --- |{' ---: |' * len(COLUMNS)}")
    rows = []
    for name in args.models:
        rows.append(measure(Export(name, dynamic=not args.static), args.repeats))
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in rows[-1])} |", flush=True)
    print(f"| mean | {' | '.join(f'{fmean(column):.2f}' for column in zip(*rows))} |")


if __name__ == "__main__":
    main()
