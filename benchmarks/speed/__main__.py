"""python -m benchmarks.speed: exports what is missing, then prints the comparisons as Markdown."""

import argparse
import os
import platform
import sys
from contextlib import nullcontext
from importlib.metadata import distributions
from pathlib import Path

import httpx

from benchmarks.speed import comparisons, latency, operators, product, scaling
from benchmarks.speed.ort_training import OrtTraining, own_environment
from benchmarks.speed.tables import Row
from benchmarks.speed.timing import race
from benchmarks.speed.workload import Workload
from benchmarks.zoo import CACHE, EXPORTERS, FAMILIES, HELD_OUT, Export

SECTIONS = ("compile", "http", "step", "latency", "scaling")
MODELS = (*FAMILIES, *HELD_OUT)
PACKAGES = ("onnx", "onnxruntime", "torch", "onnx-ad")
SHAPES = ("static", "dynamic")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add(
        "--sections",
        nargs="+",
        choices=(*SECTIONS, "profile"),
        default=SECTIONS,
        help="default: all but profile",
    )
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    add("--exporter", choices=EXPORTERS, default=EXPORTERS[0])
    add("--repeats", type=int, default=4, help="timed steps of each contender; compilations get twice as many")
    add("--no-peers", dest="peers", action="store_false", help="time gradstitch alone")
    add("--ort-python", type=Path, help="an interpreter with onnxruntime-training; default: one is set up")
    add("--chart", type=Path, default=CACHE / "benchmarks.svg", help="where to write the chart")
    return parser.parse_args()


def compare(args: argparse.Namespace, exports: list[Export], client: httpx.Client | None) -> None:
    python = args.peers and (args.ort_python or own_environment())
    compile_rows, step_rows = [], []
    for export in exports:
        print(f"timing {export}", file=sys.stderr)
        workload = Workload.of(export)
        with OrtTraining.start(python, workload) if python else nullcontext() as peer:
            if {"compile", "http"} & set(args.sections):
                result = race(comparisons.compilers(workload, peer, client), 2 * args.repeats)
                compile_rows.append(Row(export, workload.nodes, result))
            if "step" in args.sections:
                result = race(comparisons.steppers(workload, peer), args.repeats)
                step_rows.append(Row(export, workload.nodes, result))
    if compile_rows:
        print(comparisons.compile_report(compile_rows))
    if step_rows:
        print(comparisons.step_report(step_rows))
    if compile_rows and step_rows and args.peers:
        from benchmarks.speed.chart import draw

        draw(compile_rows, step_rows, args.chart)
        print(f"wrote {args.chart}", file=sys.stderr)


def main() -> None:
    args = arguments()
    sections = set(args.sections)
    exports = [
        Export(name, "bench", args.exporter, shapes == "dynamic") for name in args.models for shapes in args.shapes
    ]
    installed = {package.name: package.version for package in distributions()}
    packages = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    machine = f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"{machine}, {packages}; the {args.exporter} exporter.\n")
    with product.connection() if sections & {"http", "latency"} else nullcontext() as client:
        if sections & {"compile", "http", "step"}:
            compare(args, exports, client if "http" in sections else None)
        if "latency" in sections:
            print(latency.report(client, exports[0], args.repeats))
    if "scaling" in sections:
        print(scaling.report())
    if "profile" in sections:
        for export in exports:
            print(operators.report(Workload.of(export), args.repeats))


if __name__ == "__main__":
    main()
