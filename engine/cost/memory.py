"""The peak of the bytes that a list of nodes holds, run in order.

A tensor lives from its node to its last reader, or to that of a view of it. A runtime that plans its memory
keeps a dead tensor's buffer if a later tensor of the same type will take it over, so such a buffer counts too.
Barriers, and shapes that are computed at run time, hide the shapes that it plans with. All reuse is then its arena's.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.cost.arena import FIRST_REGION, INDEX_SHARE, arena_bytes
from engine.cost.operators import footprint
from engine.ir.definitions import FREE, PRODUCT, READS_SHAPE, REARRANGING, USES_HEAP, VIEW
from engine.ir.graph import Graph, Node, inputs_of
from engine.ir.types import Type

LARGE_ACTIVATION = 2**24
"""In bytes. Probes are sparse, and a few such tensors made too early between two of them can double the peak."""
NEGLIGIBLE = 32
"""A gap is at most a few buffers wide. So those that are this many times smaller than the peak leave none to count."""
MOST_PLAYED = 2048
"""The arena is played for no more buffers than this, the largest. Sizes that come more often leave few gaps."""


class Buffer(NamedTuple):
    size: int
    kind: int = 0
    """Equal for buffers that can stand in for each other."""

    @staticmethod
    def of(static_type: Type) -> "Buffer":
        return Buffer(
            footprint(static_type), hash((static_type.dtype, static_type.shape or (), bool(static_type.container)))
        )


class Memory(NamedTuple):
    """In bytes."""

    peak: int
    """Without inputs, weights, their gradients and a step's state."""
    total: int
    """The peak with those."""
    repeated: int
    """`peak` from ONNX Runtime's second run on. Its memory pattern then takes a block for all but the outputs,
    beside the memory of the first run."""


def kept_by_arena(forward_peak: int, saved_bytes: int) -> int:
    """What the forward graph's session keeps beside the saved tensors. An arena grows by whole mebibytes."""
    return max(0, forward_peak - saved_bytes) // 2**20 * 2**20


def fused_transposes(graph: Graph) -> set[str]:
    """The transposed matrices that only products read. A runtime has the product read the original instead."""
    swaps = {node.outputs[0] for node in graph.nodes if node.op == "Transpose" and _swaps_last_axes(node, graph)}
    return swaps.difference(graph.outputs, inputs_of(n for n in graph.nodes if n.op not in PRODUCT) if swaps else ())


def _swaps_last_axes(transpose: Node, graph: Graph) -> bool:
    rank = len(graph.types[transpose.outputs[0]].shape or ())
    return list(transpose.attributes.get("perm") or range(rank)[::-1]) == [*range(rank - 2), rank - 1, rank - 2]


def is_work(recomputed: Iterable[Node]) -> bool:
    """Whether these nodes do more than rearrange. A graph that recomputes them needs barriers."""
    return any(node.op not in FREE and node.op not in REARRANGING for node in recomputed)


NEVER = 2**60
"""The last step of what is never freed."""

Lives = NDArray[np.int64]
"""A row for each buffer: its first step, last step, size and kind. One outside the arena has negative steps."""


def lives(
    nodes: Sequence[Node],
    buffers: Mapping[str, Buffer],
    outputs: Container[str],
    scratch: Mapping[Node, int],
    steps: Sequence[int] | None = None,
    ends: dict[str, int] | None = None,
) -> Lives:
    """`steps` are when the nodes run. `ends` has each tensor's last use by others, and gains those by `nodes`."""
    ends, found = {} if ends is None else ends, list[int]()
    for node, step in zip(reversed(nodes), reversed(range(len(nodes)) if steps is None else steps)):
        if node.op in VIEW and node.outputs[0] not in outputs:
            ends[node.inputs[0]] = max(ends.get(node.inputs[0], step), ends.get(node.outputs[0], step))
        elif node.op != "Constant":
            for name in node.outputs:
                size, kind = buffers[name]
                if size:
                    # An output goes to the caller: it takes over no buffer, and leaves none.
                    found += (step, NEVER, size, ~kind) if name in outputs else (step, ends.get(name, step), size, kind)
            if size := scratch.get(node, 0):
                when = ~step if node.op in USES_HEAP else step
                found += (when, when, size, step)
        for name in () if node.op in READS_SHAPE else node.inputs:  # A shape is read as soon as it is there.
            if ends.get(name, -1) < step:
                ends[name] = step
    return np.array(found, np.int64).reshape(-1, 4)


def held_peak(table: Lives, planned: bool) -> int:
    """Of the buffers alone. Only where the runtime has `planned` them is a dead one kept for a later tensor."""
    return peak_of(table if planned else np.column_stack([table[:, :3], np.arange(len(table))]))


def resident_peak(table: Lives, planned: bool, *, gaps: bool = True) -> int:
    """What a session takes: its buffers, and in whole mebibytes the arena's index and `gaps`."""
    heap, table = int(table[table[:, 0] < 0, 2].max(initial=0)), table[table[:, 0] >= 0]
    held = held_peak(table, planned)
    added = held // INDEX_SHARE
    if gaps and held >= FIRST_REGION and table[:, 2].max() * NEGLIGIBLE >= held:
        sizes = np.sort(table[:, 2])[::-1]
        large = table[table[:, 2] > max([sizes[0] // NEGLIGIBLE, *sizes[MOST_PLAYED:][:1]])]
        buffers = _handed_on(large) if planned else large[:, :3].tolist()
        added = max(added, arena_bytes(buffers) - held_peak(large, planned))
    return heap + held + added // FIRST_REGION * FIRST_REGION


def _handed_on(table: Lives) -> list[tuple[int, int, int]]:
    """The buffers that a runtime plans: a tensor takes over the one of its kind that was freed last."""
    by_kind: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for first, last, size, kind in sorted(table.tolist()):
        ending = by_kind[kind]
        if at := bisect_left(ending, (first,)):
            first = ending.pop(at - 1)[1]
        insort(ending, (last, first, size))
    return [(first, last, size) for ending in by_kind.values() for last, first, size in ending]


def peak_of(table: Lives) -> int:
    if not len(table):
        return 0
    first, last, sizes, kinds = table.T
    times, sizes, kinds = np.concatenate([2 * first, 2 * last + 1]), np.tile(sizes, 2), np.tile(kinds, 2)
    order = np.lexsort((times, kinds))
    live = np.cumsum(np.repeat([1, -1], len(table))[order])
    # Of each kind, as many are held as have been live at once before and will be again.
    apart = np.cumsum(np.diff(kinds[order], prepend=0) != 0) * len(table)
    before = np.maximum.accumulate(live + apart) - apart
    after = np.maximum.accumulate((live - apart)[::-1])[::-1] + apart
    changes = np.diff(np.minimum(before, after), prepend=0) * sizes[order]
    by_time = np.argsort(times[order], kind="stable")
    return int(np.cumsum(changes[by_time]).max())
