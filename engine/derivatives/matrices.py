"""The matrix of a linear map: its results for every unit vector, as one batch or in chunks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from engine.autodiff.batch import batch
from engine.build.builder import current
from engine.build.control import inline, scan
from engine.build.tensors import arange, full, indicator, narrow, reshape
from engine.build.value import Value, named, op
from engine.derivatives.memory import Memory
from engine.derivatives.slopes import with_single_slopes
from engine.ir.backward import Backward
from engine.ir.dims import Dim, product
from engine.ir.graph import Graph, inputs_of
from engine.ir.types import INT32
from engine.ops.batching import Batch, as_batch

Summary = Callable[[list[Value], list[Value]], list[Value]]
"""From a batch of each vector and a batch of each result to what is kept of those."""


def blocks(linear: Backward, forward: Graph, memory: Memory) -> list[list[Value]]:
    """For each vector that a map takes, each result with a first axis over that vector's elements."""
    results, starts = rows(linear, forward, memory, lambda _, results: results), _starts(linear)
    return [[narrow(y, 0, start, end - start) for y in results] for start, end in pairwise(starts)]


def rows(linear: Backward, forward: Graph, memory: Memory, keep: Summary) -> list[Value]:
    """What is kept of a map's results, with a first axis over the elements of all its vectors."""
    vectors, saved = list(map(named, linear.provided)), list(map(named, linear.saved))
    *starts, count = _starts(linear)
    if count == len(vectors) == 1:
        ones = full(vectors[0].shape, 1, vectors[0].dtype)
        results = inline(linear.graph, [ones, *saved])
        return keep([reshape(ones, (1, *ones.shape))], [reshape(y, (1, *y.shape)) for y in results])

    slopes, products = _split(with_single_slopes(current().model, linear.graph, len(vectors)), len(vectors))
    shared = inline(slopes, saved)
    positions = [(arange(product(x.shape)) + start).cast(INT32) for x, start in zip(vectors, starts)]

    def compute(indices: Value) -> list[Value]:
        size = indices.shape[0]
        chosen = (op.Equal(reshape(indices, (size, 1)).cast(INT32), own) for own in positions)
        units: list[Value] = [Batch(reshape(indicator(at, x), (size, *x.shape))) for at, x in zip(chosen, vectors)]
        return keep(units, [as_batch(y, size) for y in batch(products, [*units, *shared], size)])

    return in_chunks(count, memory.directions(count, forward, slopes, products), compute)


def _starts(linear: Backward) -> list[Dim]:
    """Where each vector's elements start among all, and then where they end."""
    return list(accumulate((product(named(name).shape) for name in linear.provided), initial=0))


def in_chunks(count: Dim, chunk: int | None, compute: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """`compute(indices)` for all indices below `count`, of which it is given `chunk` at a time."""
    if chunk is None:
        return list(compute(arange(count)))
    trips = (count + chunk - 1) // chunk
    padded = arange(trips * chunk) if trips * chunk == count else arange(trips * chunk) % count
    # tract takes an int64 that comes from a size for a size, and cannot scan those.
    stacked = scan(lambda _, x: compute(x[0]), [], [reshape(padded, (trips, chunk)).cast(INT32)])
    return [narrow(reshape(y, (trips * chunk, *y.shape[2:])), 0, 0, count) for y in stacked]


def _split(graph: Graph, vectors: int) -> tuple[Graph, Graph]:
    """What depends on none of the first `vectors` inputs, and so serves every chunk; then the rest."""
    varied, fixed, others = set(graph.inputs[:vectors]), [], []
    for node in graph.nodes:
        if varied.isdisjoint(node.inputs):
            fixed.append(node)
        else:
            others.append(node)
            varied.update(filter(None, node.outputs))
    crossing = [name for name in dict.fromkeys([*inputs_of(others), *graph.outputs]) if name and name not in varied]
    # The other inputs cross too: a size may be read from any of them.
    crossing = list(dict.fromkeys([*graph.inputs[vectors:], *crossing]))
    return (
        replace(graph, inputs=graph.inputs[vectors:], outputs=crossing, nodes=fixed),
        replace(graph, inputs=[*graph.inputs[:vectors], *crossing], nodes=others),
    )
