"""What ten times the nodes costs in time and memory, under each of PopART's strategies."""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import onnx

from benchmarks.speed.synthetic import NODES_A_BLOCK, residual_network
from benchmarks.speed.tables import figure, markdown
from benchmarks.speed.timing import timer
from benchmarks.speed.workload import compile_to_bytes
from tests.models.running import STRATEGIES

SIZES = (20_000, 200_000)
REPEATS = 3


def report() -> str:
    models = [residual_network(nodes) for nodes in SIZES]
    jobs = {f"`{strategy}`": partial(compile_to_bytes, stitchStrategy=strategy) for strategy in STRATEGIES}
    jobs["for comparison: ONNX's checker and shape inference, in C++"] = _check
    lines = []
    # A new process for each compilation: peak memory never falls, and a warm heap would flatter the next.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for title, job in jobs.items():
            rounds = [[pool.submit(_cost, job, model).result() for model in models] for _ in range(REPEATS)]
            small, large = ([min(values) for values in zip(*costs)] for costs in zip(*rounds))
            cells = [figure(value) for pair in zip(small, large) for value in (*pair, pair[1] / pair[0])]
            lines.append([title, *cells])
    header = [title for unit in ("s", "MB") for title in (*(f"{n:,} nodes, {unit}" for n in SIZES), "ratio")]
    return "### Scaling\n\n" + markdown(["strategy", *header], lines)


def _check(model: bytes) -> None:
    onnx.checker.check_model(model, full_check=True)


def _cost(job: Callable[[bytes], object], model: bytes) -> tuple[float, float]:
    job(residual_network(NODES_A_BLOCK))
    before = _megabytes("VmRSS")
    seconds = timer(partial(job, model))()
    return seconds, _megabytes("VmHWM") - before


def _megabytes(field: str) -> float:
    """From Linux's own account: `getrusage` would start from the parent's peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
