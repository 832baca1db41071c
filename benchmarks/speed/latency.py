"""Fixed costs: a tiny graph's round trip, and the command line."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from benchmarks.speed.product import command, round_trip
from benchmarks.speed.synthetic import NODES_A_BLOCK, residual_network
from benchmarks.speed.tables import figure, markdown
from benchmarks.speed.timing import race, timer
from benchmarks.speed.workload import compile_to_bytes
from benchmarks.zoo import Export


def report(client: httpx.Client, large: Export, repeats: int) -> str:
    tiny, label = residual_network(NODES_A_BLOCK), f"{NODES_A_BLOCK} nodes"
    calls = {
        f"{label}, in process": lambda: timer(lambda: compile_to_bytes(tiny)),
        f"{label}, over HTTP, `onnx` reply": partial(round_trip, client, tiny, graphFormat="onnx"),
        f"{label}, over HTTP, `json` reply": partial(round_trip, client, tiny),
    }
    with TemporaryDirectory() as folder:
        tiny_path = Path(folder, "tiny.onnx")
        tiny_path.write_bytes(tiny)
        autodiff = partial(command, "autodiff", "--out", Path(folder, "out"))
        megabytes = large.path.stat().st_size / 1e6
        commands = {
            "`gradstitch --help`": partial(command, "--help"),
            f"`gradstitch autodiff`, {label}": partial(autodiff, tiny_path),
            f"`gradstitch autodiff`, {large.name} with {megabytes:.0f} MB of weights": partial(autodiff, large.path),
        }
        races = [(calls, race(calls, 100 * repeats)), (commands, race(commands, repeats))]
    lines = [
        [job, result.failures.get(job) or figure(result.seconds[job] * 1e3)] for jobs, result in races for job in jobs
    ]
    return "### Latency\n\n" + markdown(["job", "ms"], lines)
