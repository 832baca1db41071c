"""What ONNX Runtime's arena takes for some buffers, gaps included, found by playing its allocator.

It gives each request the smallest free chunk that fits, and otherwise adds a region of twice the last one's size.
Regions are never joined, so a buffer that is larger than those before it cannot use the room that they left.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable

FIRST_REGION, LAST_DOUBLED, MOST_WASTE = 2**20, 2**30, 2**27
"""In bytes, as in the runtime's defaults. A chunk is split only if half of it, or `MOST_WASTE`, would be left."""
INDEX_SHARE = 32
"""The arena keeps 8 bytes for each 256 of a region, used or not."""

Chunk = tuple[int, int]
"""Its size and its address."""


def arena_bytes(buffers: Iterable[tuple[int, int, int]]) -> int:
    """The memory that is ever written, for buffers given by first step, last step and size."""
    arena, chunks, events = _Arena(), dict[int, Chunk](), list[tuple[int, int, int]]()
    # A kernel takes its results before its scratch space, which ends sooner.
    for number, (first, last, size) in enumerate(sorted(buffers, key=lambda life: (-life[1], life))):
        events += (2 * first, number, size), (2 * last + 1, number, 0)
    for _, number, size in sorted(events):
        if size:
            chunks[number] = arena.take(size)
        else:
            arena.give_back(*chunks[number])
    return arena.touched() + arena.top // INDEX_SHARE


class _Arena:
    def __init__(self) -> None:
        self._free: list[Chunk] = []
        """Smallest first."""
        self._by_start: dict[int, Chunk] = {}
        self._by_end: dict[int, Chunk] = {}
        self._written: set[tuple[int, int]] = set()
        self._region, self.top = FIRST_REGION, 0

    def take(self, size: int) -> Chunk:
        if not self._free or self._free[-1][0] < size:
            self._grow(size)
        room, address = self._remove(self._free[bisect_left(self._free, (size, 0))])
        self._written.add((address, address + size))
        if room < 2 * size and room - size < MOST_WASTE:
            return room, address
        self._add(room - size, address + size)
        return size, address

    def give_back(self, size: int, address: int) -> None:
        for neighbour in filter(None, (self._by_start.get(address + size), self._by_end.get(address))):
            size, address = size + self._remove(neighbour)[0], min(address, neighbour[1])
        self._add(size, address)

    def touched(self) -> int:
        total = reached = 0
        for start, end in sorted(self._written):
            total += max(0, end - max(start, reached))
            reached = max(reached, end)
        return total

    def _grow(self, size: int) -> None:
        region = max(self._region, 1 << (size - 1).bit_length())
        self._region = 2 * region if region == self._region and region < LAST_DOUBLED else region
        self._add(region, self.top)
        self.top += region + 1  # The byte between keeps two regions' chunks apart.

    def _add(self, size: int, address: int) -> None:
        insort(self._free, chunk := (size, address))
        self._by_start[address] = self._by_end[address + size] = chunk

    def _remove(self, chunk: Chunk) -> Chunk:
        size, address = chunk
        del self._free[bisect_left(self._free, chunk)], self._by_start[address], self._by_end[address + size]
        return chunk
