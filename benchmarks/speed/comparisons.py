"""The two comparisons with the peers: who runs in each, and how its results are laid out."""

from collections.abc import Callable
from functools import partial

import httpx

from benchmarks.speed import contenders, product
from benchmarks.speed.ort_training import OrtTraining
from benchmarks.speed.tables import Row, failures, figure, groups, markdown, mean, ratios
from benchmarks.speed.timing import Timer
from benchmarks.speed.workload import Workload

OURS, HTTP_ONNX, HTTP_JSON = "gradstitch", "HTTP, onnx", "HTTP, json"
PAIR, JOINT, FORWARD = "gradstitch pair", "gradstitch joint", "forward"
ONNX_AD, ORT_TRAINING, PYTORCH = "onnx-ad", "onnxruntime-training", "PyTorch"

COMPILERS = (OURS, HTTP_ONNX, HTTP_JSON, ORT_TRAINING, ONNX_AD)
STEPPERS = (PAIR, JOINT, ORT_TRAINING, PYTORCH, ONNX_AD)

Contenders = dict[str, Callable[[], Timer]]


def compilers(workload: Workload, peer: OrtTraining | None, client: httpx.Client | None) -> Contenders:
    field = {OURS: partial(contenders.gradstitch_compile, workload)}
    if client:
        post = partial(product.round_trip, client, workload.model, **workload.options)
        field |= {HTTP_ONNX: partial(post, graphFormat="onnx"), HTTP_JSON: post}
    if peer:
        field |= {ORT_TRAINING: peer.compile, ONNX_AD: partial(contenders.onnx_ad_compile, workload)}
    return field


def steppers(workload: Workload, peer: OrtTraining | None) -> Contenders:
    field = {
        FORWARD: partial(contenders.forward_pass, workload),
        PAIR: partial(contenders.pair_step, workload),
        JOINT: partial(contenders.joint_step, workload),
    }
    if peer:
        field[ORT_TRAINING] = peer.step
        field[PYTORCH] = partial(contenders.pytorch_step, workload)
        field[ONNX_AD] = partial(contenders.onnx_ad_step, workload)
    return field


def forward_passes(row: Row, contender: str) -> float | None:
    return row.ratio(contender, FORWARD)


def compile_report(rows: list[Row]) -> str:
    table = _table(rows, COMPILERS, Row.microseconds_a_node, "nodes", lambda row: f"{row.nodes:,}")
    pairs = [(OURS, ORT_TRAINING), (OURS, ONNX_AD), (HTTP_ONNX, ONNX_AD), (HTTP_JSON, ONNX_AD)]
    return _report("Compile time, in microseconds a forward node", table, rows, pairs)


def step_report(rows: list[Row]) -> str:
    def forward(row: Row) -> str:
        return figure(row.race.seconds[FORWARD] * 1e3)

    table = _table(rows, STEPPERS, forward_passes, "forward, ms", forward)
    pairs = [(ours, peer) for ours in (PAIR, JOINT) for peer in (ONNX_AD, ORT_TRAINING, PYTORCH)]
    return _report("Step time, in ONNX Runtime forward passes", table + _dynamic_cost(rows), rows, pairs)


def _report(title: str, table: str, rows: list[Row], pairs: list[tuple[str, str]]) -> str:
    pairs = [pair for pair in pairs if all(_entered(rows, contender) for contender in pair)]
    return "\n".join(filter(None, [f"### {title}\n", table, pairs and ratios(rows, pairs), failures(rows)]))


def _entered(rows: list[Row], contender: str) -> bool:
    return contender in rows[0].race.seconds or contender in rows[0].race.failures


def _table(
    rows: list[Row],
    field: tuple[str, ...],
    measure: Callable[[Row, str], float | None],
    size_title: str,
    size: Callable[[Row], str],
) -> str:
    names, lines = [name for name in field if _entered(rows, name)], []
    for title, group in groups(rows).items():
        lines += [[row.label, size(row), *(figure(measure(row, name)) for name in names)] for row in group]
        means = [figure(mean(measure(row, name) for row in group)) for name in names]
        lines.append([f"**geometric mean, {title}**", "", *(f"**{value}**" for value in means)])
    return markdown(["model", size_title, *names], lines)


def _dynamic_cost(rows: list[Row]) -> str:
    """Twins are timed at different moments, so each is first measured against its own forward pass."""
    sentences = []
    for contender in (PAIR, JOINT):
        passes = {(row.export.name, row.export.dynamic): forward_passes(row, contender) for row in rows}
        costs = {
            name: value / static
            for (name, dynamic), value in passes.items()
            if dynamic and value and (static := passes.get((name, False)))
        }
        if costs:
            worst = max(costs, key=costs.get)
            sentences.append(
                f"\nDynamic over static, {contender}: {figure(mean(costs.values()))} on average, "
                f"{figure(costs[worst])} at worst ({worst})."
            )
    return "".join(sentences) + "\n" * bool(sentences)
