"""python -m benchmarks.speed: exports what is missing, then prints the comparisons as Markdown."""

import argparse
import os
import platform
import sys
from contextlib import nullcontext
from importlib.metadata import distributions
from pathlib import Path

import httpx

from benchmarks.speed import latency, operators, product, scaling, stages
from benchmarks.speed.comparisons import COMPARISONS, Setup
from benchmarks.speed.ort_training import OrtTraining, own_environment
from benchmarks.speed.tables import Row, report
from benchmarks.speed.timing import race
from benchmarks.speed.workload import Workload
from benchmarks.zoo import EXPORTERS, TIMED, Export

SECTIONS = (*COMPARISONS, "http", "latency", "scaling", "stages", "profile")
PACKAGES = ("onnx", "onnxruntime", "torch", "onnx-ad")
SHAPES = ("static", "dynamic")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=[*COMPARISONS])
    add("--models", nargs="+", choices=TIMED, default=TIMED)
    add("--shapes", nargs="+", choices=SHAPES, default=["dynamic"])
    add("--threads", nargs="+", type=int, choices=(1, 2), default=[1, 2])
    add("--exporter", choices=EXPORTERS, default=EXPORTERS[0])
    add("--repeats", type=int, default=3, help="timed steps of each contender; compilations get twice as many")
    add("--no-peers", dest="peers", action="store_false", help="leave out onnxruntime-training and onnx-ad")
    add("--ort-python", type=Path, help="an interpreter with onnxruntime-training; default: one is set up")
    return parser.parse_args()


def compare(args: argparse.Namespace, exports: list[Export], client: httpx.Client | None) -> None:
    python = args.peers and (args.ort_python or own_environment())
    chosen = {"compile" if name == "http" else name for name in args.sections}
    rows: dict[str, list[Row]] = {name: [] for name in COMPARISONS if name in chosen}
    for export in exports:
        print(f"timing {export}", file=sys.stderr)
        workload = Workload.of(export)
        with OrtTraining.start(python, workload) if python else nullcontext() as peer:
            for name, comparison in COMPARISONS.items():
                if name in rows:
                    field = comparison.field(Setup(workload, args.threads, peer, client))
                    rows[name].append(Row(export, race(field, comparison.repeats * args.repeats)))
    for name, timed in rows.items():
        print(report(COMPARISONS[name].title, COMPARISONS[name].columns, timed))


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
        if sections & {"http", *COMPARISONS}:
            compare(args, exports, client if "http" in sections else None)
        if "latency" in sections:
            print(latency.report(client, exports[0], args.repeats))
    if "scaling" in sections:
        print(scaling.report())
    if "stages" in sections:
        print(stages.report(map(Workload.of, exports)))
    if "profile" in sections:
        for export in exports:
            print(operators.report(Workload.of(export), args.repeats))


if __name__ == "__main__":
    main()
