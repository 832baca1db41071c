"""The gradient of a tensor or a sequence that is read piece by piece, as by an unrolled recurrence.

Each read gives a gradient of the whole size. Their sum is built from the pieces instead, in time linear in those.
"""

from collections.abc import Hashable
from itertools import groupby

from engine.autodiff.scattered import Scatter, is_sparse, scatter_of
from engine.autodiff.uneven import Uneven, uneven_axis
from engine.build.builder import current
from engine.build.tensors import arange, concat, full, pad, reshape_like, scatter_add
from engine.build.value import Value, named, retyped
from engine.ir.dims import Dim, if_large, is_natural
from engine.ir.types import gradient_type
from engine.ops.define import Placed
from engine.ops.indexing.adjoints import among_zeros, is_few, shaped, with_size
from engine.ops.sequences import single_elements, unstacked

MOST_LAYERS = 16
"""Up to here, adding tensors of the whole size is quicker than a scatter, which moves one element at a time."""


def sparse_scatter(gradient: Value) -> Scatter | None:
    builder = current()
    scatter = scatter_of(gradient.name, builder.producers, builder.types)
    return scatter if scatter and (gradient.type.container or is_sparse(scatter, builder.types)) else None


def scattered_at_once(terms: list[Value], x: Value) -> list[Value]:
    """The terms of the gradient of `x`, with one in place of all that scatter a few slices alike."""
    groups: dict[Hashable, list[tuple[Value, Scatter]]] = {}
    others = []
    for term in terms:
        if scatter := sparse_scatter(term):
            zeros, indices, updates = map(named, scatter[:3])
            # Not by name: in a large graph, equal zeros are built again. A sequence's always have its length.
            whole = zeros.dtype if x.type.container else zeros.type
            alike = whole, scatter.axis, indices.dtype, with_size(updates.shape, scatter.axis)
            groups.setdefault(alike, []).append((term, scatter))
        else:
            others.append(term)
    merged = [_merged([scatter for _, scatter in group], x) if group[1:] else group[0][0] for group in groups.values()]
    return merged + (_uneven_at_once(others, x) if x.type.container else others)


def _merged(scatters: list[Scatter], x: Value) -> Value:
    zeros, axis = scatters[0].zeros, scatters[0].axis
    indices = concat([named(scatter.indices) for scatter in scatters], axis)
    updates = concat([named(scatter.updates) for scatter in scatters], axis)
    whole = scatter_add(named(zeros), indices, updates, axis)
    return unstacked(whole, x) if x.type.container else reshape_like(whole.cast(gradient_type(x.type).dtype), x)


def _uneven_at_once(terms: list[Value], sequence: Value) -> list[Value]:
    found = [single_elements(term.name, current().producers) for term in terms]
    reads = [(named(part), named(position)) for elements in found for part, position in elements]
    if len(reads) <= MOST_LAYERS or (axis := uneven_axis(sequence.type)) is None:
        return terms
    return [Uneven(sequence, axis).gradient(reads), *(term for term, elements in zip(terms, found) if not elements)]


def joined(parts: list[Placed], x: Value) -> list[Value]:
    """Tensors of the size of `x` that add up to `parts`: one Concat for each layer of parts that lie side by side."""
    terms = []
    for axis, group in groupby(sorted(parts, key=lambda part: part.axis), key=lambda part: part.axis):
        along, size = sorted(group, key=lambda placed: if_large(placed.start)), x.shape[axis]
        layers = _layers(along)
        if len(layers) > MOST_LAYERS and is_few(sum(if_large(_length(part)) for part in along), len(layers) * size):
            slices = concat([placed.part for placed in along], axis)
            rows = concat([arange(_length(placed)) + placed.start for placed in along], 0)
            terms.append(among_zeros(slices, shaped(rows, [slices.shape[axis]]), axis, size))
        else:
            terms += [_side_by_side(layer, x.shape, axis) for layer in layers]
    return [retyped(term, gradient_type(x.type)) for term in terms]


def _layers(parts: list[Placed]) -> list[list[Placed]]:
    layers: list[list[Placed]] = []
    for part in parts:
        layer = next((layer for layer in layers[-MOST_LAYERS:] if is_natural(part.start - _end(layer[-1]))), None)
        if layer is None:
            layers.append(layer := [])
        layer.append(part)
    return layers


def _length(placed: Placed) -> Dim:
    return placed.part.shape[placed.axis]


def _end(placed: Placed) -> Dim:
    return placed.start + _length(placed)


def _side_by_side(layer: list[Placed], shape: tuple[Dim, ...], axis: int) -> Value:
    pieces, position = [], layer[0].start
    for placed in layer:
        if (gap := placed.start - position) != 0:
            pieces.append(full(with_size(shape, axis, gap), 0, placed.part.dtype))
        pieces.append(placed.part)
        position = _end(placed)
    return pad(concat(pieces, axis), {axis: (layer[0].start, shape[axis] - position)})
