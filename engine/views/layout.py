"""Places a panel's boxes in rows, so that every arrow points down and few cross."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from statistics import fmean

from engine.views.picture import STYLES, Box, Panel

GAP = 14
_SWEEPS = 12
_PULLS = {kind: 0.001 for kind, style in STYLES.items() if style.is_tensor} | {"recomputed": 0.02}


@dataclass(eq=False)
class Spot:
    """A box, or a point at which an arrow passes a row."""

    row: int
    width: float
    pull: float = 1
    """How hard it draws its neighbours. What hangs off the main line of a collapsed graph gives way to it."""
    x: float = 0
    """Of its middle."""
    above: list["Spot"] = field(default_factory=list)
    below: list["Spot"] = field(default_factory=list)

    @property
    def side(self) -> int:
        """What feeds the main line keeps to its left, and what it gives off to its right."""
        return 0 if self.pull == 1 else -1 if self.below else 1


@dataclass
class Layout:
    spots: dict[Box, Spot]
    arrows: list[list[Spot]]
    rows: int
    width: float


def lay_out(panel: Panel, width_of: Callable[[Box], float]) -> Layout:
    boxes, pulls = panel.boxes, _PULLS if panel.collapsed else {}
    spots = {box: Spot(row, width_of(box), pulls.get(box.kind, 1)) for box, row in _rows(panel).items()}
    arrows = [
        [spots[source], *(Spot(row, 0) for row in range(spots[source].row + 1, spots[box].row)), spots[box]]
        for box in boxes
        for source in box.sources
    ]
    for arrow in arrows:
        for upper, lower in pairwise(arrow):
            upper.below.append(lower)
            lower.above.append(upper)
    every = list(dict.fromkeys([*(spot for arrow in arrows for spot in arrow), *spots.values()]))
    rows: list[list[Spot]] = [[] for _ in range(1 + max((spot.row for spot in every), default=0))]
    for spot in every:
        rows[spot.row].append(spot)
    _arrange(rows)
    left = min((spot.x - spot.width / 2 for spot in every), default=0)
    for spot in every:
        spot.x -= left
    return Layout(spots, arrows, len(rows), max((spot.x + spot.width / 2 for spot in every), default=0))


def _rows(panel: Panel) -> dict[Box, int]:
    """Each box goes as high as it can, and then down to just above its first user, which keeps arrows short."""
    boxes = panel.boxes
    rows: dict[Box, int] = {}
    users: dict[Box, list[Box]] = {box: [] for box in boxes}
    for box in boxes:
        rows[box] = max((rows[source] + 1 for source in box.sources), default=0)
        for source in box.sources:
            users[source].append(box)
    for box in reversed(boxes):
        if users[box] and (panel.collapsed or len(box.sources) <= len(users[box])):
            rows[box] = min(rows[user] for user in users[box]) - 1
    return rows


def _arrange(rows: list[list[Spot]]) -> None:
    """Sweep down and up to find the order with the fewest crossings, then straighten the arrows."""
    orders = []
    for sweep in range(_SWEEPS):
        for row in rows if sweep % 2 == 0 else reversed(rows):
            wanted = {spot: _centre(spot, (spot.below if sweep % 2 else spot.above)) for spot in row}
            row.sort(key=lambda spot: (spot.side, wanted[spot]))
            _place(row, [wanted[spot] for spot in row])
        orders.append((sum(map(_crossings, rows)), sweep, [list(row) for row in rows]))
    rows[:] = min(orders)[2]
    for sweep in range(2 * _SWEEPS):
        for row in rows if sweep % 2 == 0 else reversed(rows):
            _place(row, [_centre(spot, []) for spot in row])


def _centre(spot: Spot, preferred: list[Spot]) -> float:
    neighbours = preferred or spot.above + spot.below or [spot]
    return fmean([other.x for other in neighbours], [other.pull for other in neighbours])


def _crossings(row: Sequence[Spot]) -> int:
    return sum(a.x > b.x for left, right in combinations(row, 2) for a in left.below for b in right.below)


def _place(row: Sequence[Spot], wanted: Sequence[float]) -> None:
    """As near to `wanted` as order and widths allow: spots that would overlap move as one block."""
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + GAP)
    blocks: list[tuple[float, float, int]] = []
    for spot, x, offset in zip(row, wanted, offsets):
        start, pull, count = x - offset, spot.pull, 1
        while blocks and blocks[-1][0] > start:
            other_start, other_pull, others = blocks.pop()
            start, pull, count = fmean([start, other_start], [pull, other_pull]), pull + other_pull, count + others
        blocks.append((start, pull, count))
    starts = [start for start, _, count in blocks for _ in range(count)]
    for spot, start, offset in zip(row, starts, offsets):
        spot.x = start + offset
