"""Reading elements by index. An index may repeat, and may count from the end."""

import numpy as np

from engine.build.tensors import (
    arange,
    expand,
    move_axis,
    narrow,
    reshape,
    reshape_like,
    scatter_add,
    transpose,
    zeros_like,
)
from engine.build.value import Value, named, op
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.definitions import LAYOUT, LINEAR, LOOKUP, SELECTING
from engine.ir.dims import product
from engine.ir.graph import Node
from engine.ir.types import INT64, Type, normal_axis
from engine.ops.batching import Batch, Batched, again, along_axes, as_rows_of_one, member_shape, merged
from engine.ops.define import Gradient, Placed, rule
from engine.ops.elements import Elements, as_array, as_elements
from engine.ops.indexing.adjoints import along, from_the_front, uncopy, ungather, with_size
from engine.ops.shapes import indices_along_axis, leading_indices


def gather_type(attributes: Attributes, x: Type, indices: Type) -> Type:
    if x.shape is None or indices.shape is None:
        return Type(x.dtype, None)
    axis = normal_axis(attributes.get("axis", 0), len(x.shape))
    return Type(x.dtype, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _gathered_elements(attributes: Attributes, result: Type, x: Type, indices: Type) -> Elements:
    if not x.value or (chosen := indices.constant) is None:
        return None
    if len(x.shape or ()) == 1:
        return tuple([x.value[index] for index in chosen])
    return as_elements(np.take(as_array(x), np.array(chosen, int), attributes.get("axis", 0)))


def _batched_gather(x: Value, indices: Value, *, node: Node, axis: int = 0) -> Batched:
    axis %= len(member_shape(x))
    if not isinstance(indices, Batch):
        return as_rows_of_one(node, [x, indices]) if axis else again(node, [x, indices], axis=1)
    if not isinstance(x, Batch):
        if axis == 0 and indices.each:
            return as_rows_of_one(node, [x, indices])
        return move_axis(again(node, [x, indices])[0], axis, 0)
    # The members' slices go into one table, and each member's indices are moved to its own part of it.
    length, count = x.each[axis], len(indices.each)
    rows = indices.cast(INT64) % length + along(arange(x.size) * length, 0, indices.rank)
    picked = op.Gather(merged(Batch(move_axis(x, axis + 1, 1))), rows)
    others = range(1 + count, picked.rank)
    return transpose(picked, [0, *others[:axis], *range(1, 1 + count), *others[axis:]])


@rule(
    "Gather",
    LAYOUT,
    LOOKUP,
    LINEAR,
    SELECTING,
    bounds=indices_along_axis,
    result=gather_type,
    elements=_gathered_elements,
    batching=_batched_gather,
)
def gather(g: Value, y: Value, x: Value, indices: Value, *, axis: int = 0, padding_idx: int | None = None) -> Gradient:
    """`padding_idx` is no attribute of ONNX's: it comes from the exporter's notes."""
    if padding_idx is not None:
        g = op.Where(op.Unsqueeze(op.Equal(indices, padding_idx), [-1]), 0.0, g)
    if x.type.shape is None:
        return uncopy(g, x, lambda positions: op.Gather(positions, indices, axis=axis))
    if indices.type.shape is None:
        indices = op.Reshape(indices, [-1])
    axis %= x.rank
    size, count = x.shape[axis], product(indices.shape)
    slices = reshape(g, with_size(x.shape, axis, count))
    if (first := _start_of_run(indices.constant)) is not None:
        return Placed(slices, axis, first + size if first < 0 else first)
    return ungather(slices, reshape(indices, [count]), axis, size)


def _start_of_run(indices: tuple[int, ...] | None) -> int | None:
    """The first index, if the others are its neighbours in order."""
    if indices and indices == tuple(range(indices[0], indices[0] + len(indices))) and not indices[0] < 0 <= indices[-1]:
        return indices[0]
    return None


def _gather_elements_type(attributes: Attributes, x: Type, indices: Type) -> Type:
    if x.shape is not None:
        normal_axis(attributes.get("axis", 0), len(x.shape))
    return Type(x.dtype, indices.shape)


def by_position(x: Value, indices: Value, *, axis: int = 0) -> Value:
    shape, axis = x.shape, axis % x.rank
    flat = from_the_front(indices, shape[axis]) * product(shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis and size != 1:
            flat += along(arange(size) * product(shape[other + 1 :]), other, x.rank)
    return op.Gather(reshape(x, [product(shape)]), flat)


def _batched_elements(x: Value, indices: Value, *, node: Node, axis: int = 0) -> Batched:
    """Indices into a vector that all members share need not be repeated."""
    if len(member_shape(x)) == 1 and not isinstance(indices, Batch):
        return op.Gather(x, indices, axis=1)
    return along_axes((0, 1), default=0)(x, indices, node=node)


@rule(
    "GatherElements",
    LINEAR,
    SELECTING,
    bounds=indices_along_axis,
    result=_gather_elements_type,
    decomposition=by_position,
    batching=_batched_elements,
)
def gather_elements(g: Value, y: Value, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return scatter_add(zeros_like(x), indices, g, axis)


def _gather_nd_type(attributes: Attributes, x: Type, indices: Type) -> Type:
    if x.shape is None or not indices.shape or not isinstance(depth := indices.shape[-1], int):
        return Type(x.dtype, None)
    if (indexed := attributes.get("batch_dims", 0) + depth) > len(x.shape):
        raise ValueError(f"its indices address {indexed} axes of a {x}")
    return Type(x.dtype, indices.shape[:-1] + x.shape[indexed:])


def addressed_rows(x: Value, indices: Value, batch_axes: int = 0) -> tuple[Value, Value]:
    """For GatherND and ScatterND: `x` as a matrix, and the row that each index stands for."""
    *outer, depth = indices.shape
    if not isinstance(depth, int):
        raise CannotDifferentiate("only the run can tell how many axes its indices address")
    leading, batches = batch_axes + depth, product(outer[:batch_axes])
    grouped = reshape(indices, (batches, product(outer[batch_axes:]), depth))
    rows = along(arange(batches), 0, 3)
    for at, size in enumerate(x.shape[batch_axes:leading]):
        rows = rows * size + from_the_front(narrow(grouped, 2, at, 1), size)
    matrix = reshape(x, (product(x.shape[:leading]), product(x.shape[leading:])))
    return matrix, reshape(expand(rows, (*grouped.shape[:2], 1)), [product(outer)])


def _by_row(x: Value, indices: Value, *, node: Node, batch_dims: int = 0) -> Value:
    return reshape_like(op.Gather(*addressed_rows(x, indices, batch_dims)), named(node.outputs[0]))


@rule("GatherND", LINEAR, LOOKUP, SELECTING, bounds=leading_indices, result=_gather_nd_type, decomposition=_by_row)
def gather_nd(g: Value, y: Value, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if x.type.shape is None or not indices.type.shape or not isinstance(indices.shape[-1], int):
        return uncopy(g, x, lambda positions: op.GatherND(positions, indices, batch_dims=batch_dims))
    matrix, rows = addressed_rows(x, indices, batch_dims)
    return reshape(ungather(reshape(g, (*rows.shape, matrix.shape[1])), rows, 0, matrix.shape[0]), x.shape)
