"""Both comparisons as one SVG chart."""

from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.speed.comparisons import JOINT, ONNX_AD, ORT_TRAINING, OURS, PAIR, PYTORCH, forward_passes
from benchmarks.speed.tables import Row, mean
from benchmarks.zoo import HELD_OUT

# Colour and shape both tell the contenders apart.
STYLES = {
    OURS: ("#0072b2", "o"),
    PAIR: ("#0072b2", "o"),
    JOINT: ("#56b4e9", "P"),
    ORT_TRAINING: ("#009e73", "s"),
    PYTORCH: ("#e69f00", "^"),
    ONNX_AD: ("#cc79a7", "D"),
}


def draw(compile_rows: list[Row], step_rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    _panel(left, compile_rows, Row.microseconds_a_node, "Compile time", "microseconds a forward node")
    _panel(right, step_rows, forward_passes, "Step time", "ONNX Runtime forward passes")
    left.invert_yaxis()
    figure.legend(*right.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradstitch"}):
        figure.savefig(path, metadata={"Date": None})


def _panel(axes: Axes, rows: list[Row], measure: Callable[[Row, str], float | None], title: str, unit: str) -> None:
    """A model's point is the mean of its static and dynamic exports. Where a peer fails there is none."""
    names = list(dict.fromkeys(row.export.name for row in rows))
    for contender, (colour, marker) in STYLES.items():
        points = [
            (value, position)
            for position, name in enumerate(names)
            if (value := mean(measure(row, contender) for row in rows if row.export.name == name))
        ]
        if points:
            axes.scatter(*zip(*points), color=colour, marker=marker, label=contender, alpha=0.85, zorder=3)
    axes.set_yticks(range(len(names)), [f"{name} (held out)" if name in HELD_OUT else name for name in names])
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    marks = (1, 2, 3, 4, 5, 7, 10, 15, 20) if high < 30 else (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000)
    ticks = [tick for tick in marks if low <= tick <= high]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(title=title, xlabel=f"{unit} (log scale, less is better)")
    axes.grid(color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
