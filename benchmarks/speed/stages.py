"""Where a compilation's time goes, stage by stage."""

from collections.abc import Iterable

import onnx

from benchmarks.speed.tables import figure, markdown
from benchmarks.speed.workload import Workload
from engine.context import Context
from engine.jobs.autodiff import autodiff
from schemas.autodiff import AutodiffOptions

STAGES = ("read", "sweep", "stitch", "write")
REPEATS = 15


def report(workloads: Iterable[Workload]) -> str:
    header = ["model", "nodes read", "nodes made", *(f"{stage}, ms" for stage in STAGES), "µs for each node"]
    return f"### A compilation by stage\n\n{markdown(header, map(_row, workloads))}"


def _row(workload: Workload) -> list[object]:
    contexts, options = [Context() for _ in range(REPEATS)], AutodiffOptions.model_validate(workload.options)
    for context in contexts:
        reply = autodiff(onnx.load_from_string(workload.model), options, context)
    made = reply["fwdGraph"].node_count() + reply["bwdGraph"].node_count() - workload.nodes
    best = [min(context.timings[stage] for context in contexts) * 1e3 for stage in STAGES]
    each = sum(best) * 1e3 / (workload.nodes + made)
    return [workload.export.name, workload.nodes, made, *map(figure, best), figure(each)]
