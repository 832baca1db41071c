"""Attention, and the steps that all of its forms share."""

from functools import reduce as fold
from math import inf, prod, sqrt

from ml_dtypes import finfo
from onnx import helper

from engine.build.builder import current
from engine.build.tensors import (
    arange,
    concat,
    expand,
    full,
    matrix_transpose,
    only_where,
    reduce,
    reshape,
    transpose,
    widened,
)
from engine.build.value import Value, in_forward, named, op, scalar
from engine.ir.attributes import Attributes
from engine.ir.definitions import ATTENDING
from engine.ir.dims import Dim
from engine.ir.graph import Node
from engine.ir.types import BOOL, Shape, Type
from engine.ops.batching import Batch, Batched, aligned, as_batch, batch_size, by_row, member_shape
from engine.ops.define import composite
from engine.ops.shapes import Sizes


def by_head(x: Value, heads: Dim) -> Value:
    """`x` as (batch, head, position, feature). With three axes, its heads lie side by side in the last."""
    return x if x.rank == 4 else transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def heads_joined(x: Value) -> Value:
    batch, heads, length, features = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, heads * features))


def grouped_product(a: Value, b: Value) -> Value:
    """`a @ b`, where each head of `b` serves several of `a`. Their rows are stacked, so `b` is not copied."""
    batch, heads, rows, inner = a.shape
    groups, columns = b.shape[1], b.shape[3]
    stacked = reshape(a, (batch, groups, heads // groups * rows, inner))
    return reshape(stacked @ reshape(b, (batch, groups, inner, columns)), (batch, heads, rows, columns))


def scaled_scores(q: Value, k: Value, scale: float) -> Value:
    """Each query times each key. A `scale` of 0 stands for the usual one."""
    return widened(grouped_product(q * (scale or usual_scale(q.shape[3], q.dtype)), matrix_transpose(k)))


def usual_scale(features: Dim, dtype: int) -> Value | float:
    return 1 / sqrt(features or 1) if isinstance(features, int) else 1 / op.Sqrt(scalar(features, dtype))


def soft_capped(scores: Value, softcap: float) -> Value:
    return op.Tanh(scores / softcap) * softcap if softcap > 0 else scores


def _shape_by_head(shape: Shape, heads: int) -> Shape:
    if len(shape) == 4:
        return shape
    if len(shape) != 3 or heads < 1:
        raise ValueError("its inputs need four axes, or three and the numbers of heads")
    return shape[0], heads, shape[1], shape[2] // heads


def _attention_type(attributes: Attributes, q: Type, k: Type, v: Type, *others: Type | None) -> list[Type] | None:
    past = others[1] if len(others) > 1 else None
    if q.shape is None or k.shape is None or v.shape is None or (past and len(past.shape or ()) != 4):
        return None
    batch, heads, queries, features = _shape_by_head(q.shape, attributes.get("q_num_heads", 0))
    groups, keys = _shape_by_head(k.shape, attributes.get("kv_num_heads", 0))[1:3]
    width = _shape_by_head(v.shape, attributes.get("kv_num_heads", 0))[3]
    if groups == 0 or (isinstance(heads, int) and isinstance(groups, int) and heads % groups):
        raise ValueError(f"{heads} query heads cannot share {groups} key heads")
    total = keys + (past.shape[2] if past and past.shape else 0)
    return [
        Type(q.dtype, (batch, heads, queries, width) if len(q.shape) == 4 else (batch, queries, heads * width)),
        Type(k.dtype, (batch, groups, total, features)),
        Type(v.dtype, (batch, groups, total, width)),
        Type(q.dtype, (batch, heads, queries, total)),
    ]


def _attention_flops(_: Attributes, out: int, query: Sizes, key: Sizes, *rest: Sizes) -> int:
    past = rest[2][-2] if len(rest) > 2 and rest[2] else 0
    return 2 * (prod(query) + out) * (key[-2] + past)


def _batched(
    query: Value, key: Value, value: Value, mask: Value | None = None, *rest: Value | None, node: Node
) -> Batched:
    """A mask that all rows share stays as it is."""
    if mask and (isinstance(mask, Batch) or (mask.rank == 4 and mask.shape[0] != 1)):
        shape = (1,) * 4 + member_shape(mask)
        mask = aligned(as_batch(mask, size := batch_size([query, key, value, mask, *rest])), 4)
        mask = Batch(expand(mask, (size, member_shape(query)[0], *shape[-3:])))
    return by_row(0, 1, 2, *[3] * isinstance(mask, Batch), 4, 5, 6)(query, key, value, mask, *rest, node=node)


@composite("Attention", ATTENDING, wrt=range(6), result=_attention_type, flops=_attention_flops, batching=_batched)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    node: Node,
    is_causal: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    q_num_heads: int = 1,
    kv_num_heads: int = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
) -> list[Value]:
    """The weights are computed again in the backward graph, so nothing quadratic in the length is saved."""
    q, k, v = by_head(query, q_num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    if past_key and past_value:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    raw = scaled_scores(q, k, scale)
    capped = soft_capped(raw, softcap)

    window = (left_window_size, 0 if is_causal else right_window_size)
    visible = _visible(q.shape[2], k.shape[2], past_key.shape[2] if past_key else 0, lengths, *window)
    bias = _bias(mask, visible, raw)
    if bias and (mask or lengths or left_window_size >= 0):
        # A query that sees no key gives zeros. Its row must not reach Softmax as all -inf.
        # OpenVINO's ReduceMax gives the lowest finite number for -inf. Halving keeps the two apart.
        is_float = mask is not None and mask.dtype != BOOL
        highest = reduce("ReduceMax", bias * 0.5 if is_float else bias, [-1], keepdims=True)
        lowest = float(finfo(helper.tensor_dtype_to_np_dtype(q.dtype)).min)  # type: ignore[no-untyped-call]
        sees = highest > lowest / 2
        if is_float:
            # Runtimes differ on whether the lowest finite number masks as -inf does. The output tells.
            sees |= (highest > lowest) & _nonzero_rows(named(node.outputs[0]), q_num_heads)
        weights = op.Softmax(capped + only_where(sees, bias)) * sees.cast(raw.dtype)
    else:
        weights = op.Softmax(capped + (bias or 0))
    y = grouped_product(weights.cast(v.dtype), v).cast(q.dtype)
    biased = op.Where(bias > -inf, capped + bias, -inf) if bias else capped
    shown = (raw, capped, biased, weights)[qk_matmul_output_mode % 4]
    return [y if query.rank == 4 else heads_joined(y), k, v, shown.cast(q.dtype)]


def _nonzero_rows(y: Value, heads: int) -> Value:
    """One flag for each head and query. It is worked out in the forward graph, so that `y` is not saved."""

    def applied(op_type: str, x: Value, *integers: int) -> Value:
        return in_forward(op_type, 1, x, *in_forward("Constant", 1, value_ints=integers))[0]

    if y.rank == 4:
        return applied("ReduceL1", y, 3) > 0
    width = y.shape[2] // heads if isinstance(y.shape[2], int) else -1
    return transpose(applied("ReduceL1", applied("Reshape", y, 0, 0, heads, width), 3) > 0, (0, 2, 1, 3))


def _visible(queries: Dim, keys: Dim, past: Dim, lengths: Value | None, before: int, after: int) -> Value | None:
    """Which keys each query sees, going by position. A negative reach is unbounded."""
    if lengths is None and before < 0 and after < 0:
        return None
    ends = lengths and reshape(lengths, (lengths.shape[0], 1, 1, 1))
    position = reshape(arange(queries), (queries, 1)) + (ends - queries if ends else past)
    key = arange(keys)
    conditions = [
        *([key < ends] if ends else []),
        *([key >= position - before] if before >= 0 else []),
        *([key <= position + after] if after >= 0 else []),
    ]
    return fold(Value.__and__, conditions)


def _bias(mask: Value | None, visible: Value | None, scores: Value) -> Value | None:
    zero = scalar(0, scores.dtype)
    bias = mask and (op.Where(mask, zero, -inf) if mask.dtype == BOOL else mask.cast(scores.dtype))
    if bias and current().model.opset >= 24 and (missing := scores.shape[3] - bias.shape[-1]) != 0:
        bias = concat([bias, full((*bias.shape[:-1], missing), -inf, bias.dtype)], -1)
    return op.Where(visible, bias or zero, -inf) if visible else bias
