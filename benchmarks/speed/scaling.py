"""What ten times the nodes costs in time and memory, under each of PopART's strategies."""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.speed.synthetic import NODES_A_BLOCK, residual_network
from benchmarks.speed.tables import figure, markdown
from benchmarks.speed.timing import timer
from benchmarks.speed.workload import compile_to_bytes
from tests.models.running import STRATEGIES

SIZES = (20_000, 200_000)
REPEATS = 2


def report() -> str:
    models = [residual_network(nodes) for nodes in SIZES]
    lines = []
    # A new process for each compilation: peak memory never falls, and a warm heap would flatter the next.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for strategy in STRATEGIES:
            runs = [[pool.submit(_cost, model, strategy).result() for _ in range(REPEATS)] for model in models]
            small, large = ([min(values) for values in zip(*costs)] for costs in runs)
            cells = [figure(value) for pair in zip(small, large) for value in (*pair, pair[1] / pair[0])]
            lines.append([f"`{strategy}`", *cells])
    header = [title for unit in ("s", "MB") for title in (*(f"{n:,} nodes, {unit}" for n in SIZES), "ratio")]
    return "### Scaling\n\n" + markdown(["strategy", *header], lines)


def _cost(model: bytes, strategy: str) -> tuple[float, float]:
    compile_to_bytes(residual_network(NODES_A_BLOCK), stitchStrategy=strategy)
    before = _megabytes("VmRSS")
    seconds = timer(lambda: compile_to_bytes(model, stitchStrategy=strategy))()
    return seconds, _megabytes("VmHWM") - before


def _megabytes(field: str) -> float:
    """From Linux's own account: `getrusage` would start from the parent's peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
