"""python -m benchmarks.interfaces [--jobs TEXT ...] [--sizes ...] [--ways ...]

Prints the tables of docs/benchmarks.md, and each single time to the standard error. It needs Linux.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime

from benchmarks.interfaces.jobs import REQUESTS, Request
from benchmarks.interfaces.models import decoder
from benchmarks.interfaces.ways import ACCEPTS, FORMATS, by_command, command, in_process, over_http
from benchmarks.speed.tables import figure, markdown
from tests.servers import Server, serving

SIZES = {"small": (1, 32), "usual": (12, 256), "deep": (120, 64), "wide": (12, 832)}
"""Layers and width. The last two have ten times the usual nodes, and ten times the usual bytes."""
IN_PROCESS, COMMAND = "in process", "command"
WAYS = [IN_PROCESS, *ACCEPTS, *FORMATS, COMMAND]
WRITE_BACKS = {"write-back": REQUESTS["step, every weight"], "write-back, adapters": REQUESTS["step, adapters"]}

Times = dict[tuple[str, str, str], float]
"""Seconds by job, size and way."""


def best(run: Callable[[], float]) -> float:
    """A long job is timed well enough by one run."""
    first = run()
    return first if first > 0.3 else min(first, run())


def write_back(step: Request, path: Path) -> float:
    """Of a step's whole first state, with the optimizer's."""
    command(step.job.command, path, *step.options.split(), "--out", folder := path.with_name("step"))
    init = onnxruntime.InferenceSession(folder / "init.onnx")
    np.savez(state := folder / "state.npz", **dict(zip([y.name for y in init.get_outputs()], init.run(None, {}))))
    return command("write-back", path, state, "--out", path.with_name("tuned.onnx"))


def runs(job: str, models: dict[bool, Path], server: Server) -> dict[str, Callable[[], float]]:
    if job in WRITE_BACKS:
        return {COMMAND: partial(write_back, WRITE_BACKS[job], models[False])}
    given = REQUESTS[job], models[REQUESTS[job].shipped]
    posted = {form: partial(over_http, *given, server, form) for form in (*ACCEPTS, *FORMATS)}
    return {IN_PROCESS: partial(in_process, *given), **posted, COMMAND: partial(by_command, *given)}


def measure(jobs: list[str], sizes: list[str], ways: list[str]) -> Times:
    times: Times = {}
    with serving() as server, TemporaryDirectory() as folder:
        for size in sizes:
            models = {shipped: Path(folder, f"{size}-{shipped}.onnx") for shipped in (False, True)}
            for shipped, path in models.items():
                onnx.save(decoder(*SIZES[size], shipped=shipped), path)
            for job in jobs:
                chosen = {way: run for way, run in runs(job, models, server).items() if way in ways}
                if size == "wide" and job != jobs[0]:  # Its weights take most of a minute as text, whatever the job.
                    chosen.pop("text", None)
                for way, run in chosen.items():
                    times[job, size, way] = best(run)
                print(job, size, *(f"| {way} {times[job, size, way]:.3f}" for way in chosen), file=sys.stderr)
    return times


def tables(times: Times, jobs: list[str], sizes: list[str], ways: list[str]) -> str:
    def own(job: str, size: str) -> str:
        seconds = times.get((job, size, COMMAND if job in WRITE_BACKS else IN_PROCESS))
        return figure(seconds * 1e3) if seconds else ""

    def added(way: str, size: str) -> str:
        timed = [job for job in jobs if (job, size, way) in times and (job, size, IN_PROCESS) in times]
        gaps = [times[job, size, way] - times[job, size, IN_PROCESS] for job in timed]
        return f"{figure(median(gaps) * 1e3)}, {figure(max(gaps) * 1e3)}" if gaps else ""

    by_job = [[job, *(own(job, size) for size in sizes)] for job in jobs]
    by_way = [[way, *(added(way, size) for size in sizes)] for way in ways if way != IN_PROCESS]
    return "\n".join([markdown(["job, ms", *sizes], by_job), markdown(["added ms: median, most", *sizes], by_way)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=[""], help="those whose label holds one of these")
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    arguments = parser.parse_args()
    jobs = [job for job in (*REQUESTS, *WRITE_BACKS) if any(text in job for text in arguments.jobs)]
    print(tables(measure(jobs, arguments.sizes, arguments.ways), jobs, arguments.sizes, arguments.ways))


main()
