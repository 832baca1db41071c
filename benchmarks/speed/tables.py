"""Races as Markdown tables, with ratios and their geometric means."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from textwrap import shorten

from benchmarks.speed.timing import Race
from benchmarks.zoo import HELD_OUT, Export


@dataclass(frozen=True)
class Row:
    export: Export
    nodes: int
    race: Race

    @property
    def label(self) -> str:
        return f"{self.export.name}, {'dynamic' if self.export.dynamic else 'static'}"

    def microseconds_a_node(self, contender: str) -> float | None:
        seconds = self.race.seconds.get(contender)
        return seconds and seconds * 1e6 / self.nodes

    def ratio(self, contender: str, base: str) -> float | None:
        seconds = self.race.seconds
        return seconds[contender] / seconds[base] if contender in seconds and base in seconds else None


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"


def figure(value: float | None) -> str:
    if value is None:
        return "fails"
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return geometric_mean(present) if present else None


def groups(rows: list[Row]) -> dict[str, list[Row]]:
    tuned = [row for row in rows if row.export.name not in HELD_OUT]
    held_out = [row for row in rows if row.export.name in HELD_OUT]
    return {name: group for name, group in (("tuned on", tuned), ("held out", held_out)) if group}


def ratios(rows: list[Row], pairs: Iterable[tuple[str, str]]) -> str:
    """Each ratio is taken model by model, over the models on which both contenders work."""

    def summary(group: list[Row], contender: str, base: str) -> list[object]:
        values = {row.label: value for row in group if (value := row.ratio(contender, base))}
        if not values:
            return ["none", ""]
        worst = max(values, key=values.get)
        return [f"{figure(mean(values.values()))} ({len(values)})", f"{figure(values[worst])} ({worst})"]

    header = [title for name in groups(rows) for title in (f"{name}: mean (exports)", "worst")]
    lines = [
        [" / ".join(pair), *(cell for group in groups(rows).values() for cell in summary(group, *pair))]
        for pair in pairs
    ]
    return markdown(["time ratio", *header], lines)


def failures(rows: list[Row]) -> str:
    labels: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for contender, message in row.race.failures.items():
            labels.setdefault((contender, shorten(message.replace("`", "'"), 200)), []).append(row.label)
    return "".join(
        f"- {contender} fails on {'; '.join(models)}: `{message}`\n"
        for (contender, message), models in sorted(labels.items())
    )
