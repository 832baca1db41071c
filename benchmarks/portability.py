"""python -m benchmarks.portability: what portable forms cost on ONNX Runtime, and a step's time on OpenVINO."""

import argparse
from functools import partial
from statistics import fmean
from tempfile import NamedTemporaryFile

import numpy as np
import onnx

from benchmarks.speed.timing import Timer, race, timer
from benchmarks.speed.workload import Workload, differentiate
from benchmarks.zoo import TIMED, Export
from tests.models.running import Pair
from tests.models.samples import Arrays
from tests.runtimes.host import openvino_model
from tests.support.gradients import run
from tests.training.runs import compile_step, first_state

COLUMNS = ("ONNX Runtime: `onnx` over `onnxruntime`", "OpenVINO: step over forward", "over forward with constants")


def pair_on_onnx_runtime(workload: Workload, target: str) -> Timer:
    pair = Pair(differentiate(workload.model, **workload.options, target=target))
    step = partial(pair, workload.feeds, workload.sample.seeds)
    workload.check(step())
    return timer(step)


def on_openvino(model: onnx.ModelProto, feeds: Arrays) -> partial[Arrays]:
    with NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        compiled = openvino_model(file.name)
    inputs = {port: feeds[name] for port in compiled.inputs for name in port.names & feeds.keys()}
    return partial(compiled.create_infer_request().infer, inputs, share_inputs=True, share_outputs=True)


def forward_on_openvino(workload: Workload) -> Timer:
    """With the weights as inputs, as a step has them."""
    return timer(on_openvino(onnx.load_from_string(workload.model), workload.feeds))


def inference_on_openvino(workload: Workload) -> Timer:
    """The model as it was exported, so its weights are constants, packed once."""
    return timer(on_openvino(workload.export.model(), workload.sample.inputs))


def step_on_openvino(workload: Workload) -> Timer:
    """SGD on every weight, with a target that gives the loss the sample's seed for a gradient."""
    model, sample, rate = workload.export.model(), workload.sample, 1024
    optimizer = {"type": "sgd", "learningRate": rate}
    reply = compile_step(model, sample.weights, {"type": "mse"}, optimizer, mergedWeights="asIs", splitWeights="asIs")
    [seed], [output] = sample.seeds.values(), run(model, sample.inputs).values()
    feeds = first_state(reply) | sample.inputs | {reply["targetInput"]: output - seed * np.float32(seed.size / 2)}
    step = on_openvino(reply["stepGraph"], feeds)
    results = step()
    workload.check({e["input"]: (feeds[e["input"]] - results[e["output"]]) / rate for e in reply["state"]})
    return timer(step)


def measure(export: Export, repeats: int) -> list[float]:
    workload = Workload.of(export)
    contenders = {target: partial(pair_on_onnx_runtime, workload, target) for target in ("onnx", "onnxruntime")}
    contenders |= {
        f.__name__: partial(f, workload) for f in (forward_on_openvino, inference_on_openvino, step_on_openvino)
    }
    result = race(contenders, repeats)
    if result.failures:
        raise SystemExit(f"{export}: {result.failures}")
    portable, native, forward, inference, step = result.seconds.values()
    return [portable / native, step / forward, step / inference]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.portability", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TIMED, default=TIMED)
    parser.add_argument("--static", action="store_true", help="time the exports with fixed shapes")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print(f"| model | {' | '.join(COLUMNS)} |\n| --- |{' ---: |' * len(COLUMNS)}")
    rows = []
    for name in args.models:
        rows.append(measure(Export(name, dynamic=not args.static), args.repeats))
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in rows[-1])} |", flush=True)
    print(f"| mean | {' | '.join(f'{fmean(column):.2f}' for column in zip(*rows))} |")


if __name__ == "__main__":
    main()
