"""GroupQueryAttention. It takes no mask, only each row's count of tokens, so all padding is on the right."""

from collections.abc import Sequence
from math import inf
from typing import Any

from onnx import TensorProto

from engine.build.tensors import arange, concat, expand, full, indicator, narrow, only_where, reshape, split, widened
from engine.build.value import Value, op, scalar
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.definitions import ATTENDING, CAUSAL, LAYER, Ties
from engine.ir.dims import Dim, divide, maximum
from engine.ir.graph import Node
from engine.ir.types import FLOAT, INT64, Shape, Type, tensor
from engine.ops.attention import by_head, grouped_product, heads_joined, scaled_scores, soft_capped
from engine.ops.contrib.cache import Cache, Storage
from engine.ops.contrib.kernel import check_integers, check_rank, kernel
from engine.ops.contrib.multi_head import head_size
from engine.ops.indexing.adjoints import shaped
from engine.ops.rotary import rotated
from engine.ops.shapes import Sizes


def _head_size(attributes: Attributes, width: Dim, *, packed: bool) -> Dim:
    heads, groups = attributes["num_heads"], attributes["kv_num_heads"]
    if heads < 1 or groups < 1 or heads % groups:
        raise ValueError(f"{heads} query heads cannot share {groups} key heads")
    return head_size(width, heads + 2 * groups * packed)


def _group_query_type(attributes: Attributes, query: Type, *others: Any) -> list[Type]:
    key, value, past_key, past_value, lengths, total, cos, sin, positions, bias = others[:10]
    for name, static_type, rank in (
        *(("query", query, 3), ("key", key, 3), ("value", value, 3)),
        *(("past_key", past_key, 4), ("past_value", past_value, 4), ("attention_bias", bias, 4)),
        *(("cos_cache", cos, 2), ("sin_cache", sin, 2), ("position_ids", positions, 2)),
    ):
        check_rank(static_type, name, rank)
    check_integers(seqlens_k=lengths, total_sequence_length=total, position_ids=positions, query_seqlens=others[-1])
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise ValueError("it needs keys and values together")
    if attributes.get("do_rotary") and not (cos and sin):
        raise ValueError("with do_rotary it needs cos_cache and sin_cache")
    windowed = attributes.get("sliding_window_cache")
    if windowed and (past_key is None or attributes.get("local_window_size", -1) < 1):
        raise ValueError("with sliding_window_cache it needs a past and a local_window_size")
    if query.shape is None:
        return [query.plain, *[Type((past_key or query).dtype, None)] * 2, query.plain]
    batch, length, width = query.shape
    features = _head_size(attributes, width, packed=key is None)
    tokens = total.value[0] if total.value else None
    slots = 0 if past_key is None else past_key.shape and past_key.shape[2]
    if not windowed:
        slots = None if slots is None or tokens is None else maximum(slots, tokens)
    stored = features // 2 if attributes.get("kv_cache_bit_width") == 4 else features
    present = tensor((past_key or query).dtype, (batch, attributes["kv_num_heads"], slots, stored))
    scores = tensor(query.dtype, (batch, attributes["num_heads"], length, tokens))
    return [Type(query.dtype, (batch, length, attributes["num_heads"] * features)), present, present, scores]


def _group_query_flops(
    _: Attributes, out: int, query: Sizes, key: Sizes, value: Sizes, past: Sizes, *rest: Sizes
) -> int:
    return 4 * out * (query[1] + (past[2] if past else 0))


def _group_query_ties(attributes: Attributes, inputs: Sequence[Any], outputs: Sequence[Type]) -> Ties:
    query, past, (total, *_) = inputs[0].shape, inputs[3] and inputs[3].shape, inputs[6].value or [None]
    if not (query and past and outputs[1:] and outputs[1].shape):
        return []
    batch, length = query[:2]
    # After a past, the kernel takes one row or one token. This is 1 if so, and else 0.
    continues = maximum(divide(1, maximum(batch, 1)), divide(1, maximum(length, 1)))
    ties = [(past[3], outputs[1].shape[3]), (batch, 1)]
    window = attributes["local_window_size"] if attributes.get("sliding_window_cache") else 0
    ties.append((past[2], window or past[2] * continues))
    if total is None:
        return ties
    if window:  # Enough tokens fill the buffer, which then has no unspecified slots.
        return [*ties, (total, length + maximum(total - length, 2 * window) * continues)]
    return [*ties, (total, past[2] + length), (past[2], maximum(total - length, 0))]


def _group_query_bounds(_: Attributes, *inputs: Any) -> dict[int, range]:
    length, past, cos = inputs[0].shape[1], inputs[3], inputs[7]
    total = length + (past.shape[2] if past else 0)
    places = range(cos.shape[0] - length + 1 if cos else total)
    return {5: range(total - 1, total), 6: range(total, total + 1), 9: places, 16: range(length, length + 1)}


@kernel(
    "com.microsoft::GroupQueryAttention",
    ATTENDING,
    LAYER,
    CAUSAL,
    wrt=(0, 1, 2, 3, 4, 7, 8, 10, 11, 12, 13),
    statistics=(7, 8, 12, 13),
    states=(3, 4),
    ties=_group_query_ties,
    bounds=_group_query_bounds,
    result=_group_query_type,
    flops=_group_query_flops,
    ignored=("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    node: Node,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Value]:
    if q_norm_weight or k_norm_weight:
        raise CannotDifferentiate("ONNX Runtime's CPU kernel does not normalize queries and keys; export them unfused")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    batch, _, length, features = q.shape

    after = reshape(seqlens_k.cast(INT64), (batch, 1, 1, 1)) + 1
    if query_seqlens:
        first = before = after - reshape(query_seqlens.cast(INT64), (batch, 1, 1, 1))
    else:
        first, before = (op.Max(after - count, 0) for count in (length, k.shape[2]))
    slots = past_key.shape[2] if past_key else 0
    cache = Cache(before, after, slots, k.shape[2], local_window_size * bool(sliding_window_cache))
    total = reshape(total_sequence_length.cast(INT64), ())

    if do_rotary and cos_cache and sin_cache:
        places = reshape(first, (batch, 1)) + arange(length)
        if position_ids:
            places = narrow(position_ids, 1, 0, length)
            if not query_seqlens:  # Of a first prompt's positions, the kernel reads only one.
                counted = narrow(narrow(places, 0, 0, 1), 1, 0, 1) + arange(length)
                places = op.Where(op.Equal(total, length), counted, places)
        cos, sin = (op.Gather(table, shaped(places, (batch, length))) for table in (cos_cache, sin_cache))
        q = rotated(q, cos, sin, rotary_interleaved)
        k = rotated(k, narrow(cos, 1, 0, k.shape[2]), narrow(sin, 1, 0, k.shape[2]), rotary_interleaved)
    stores = [
        _storage(past or query, scales, kind, kv_cache_bit_width, (kv_num_heads, 1, features))
        for past, scales, kind in ((past_key, k_scale, k_quant_type), (past_value, v_scale, v_quant_type))
    ]
    k, v = (
        cache.joined(past and store.read(past, (batch, kv_num_heads, slots, features)), store.rounded(new))
        for store, past, new in zip(stores, (past_key, past_value), (k, v))
    )

    positions, own = cache.positions(), first + reshape(arange(length), (length, 1))
    last = op.Min(own, after - 1) if causal else after - 1  # A padding query sees what the last real one does.
    visible, sees = positions <= last, None
    if local_window_size >= 0:
        start = last - local_window_size
        if query.dtype == FLOAT and not (softcap or smooth_softmax or head_sink or qk_output):
            # Here the kernel takes a faster way, on which a padding query's window slides on and may hold nothing.
            start, sees = op.Min(own - local_window_size, last - 1), own - local_window_size < last
        visible &= positions > start
    scores = soft_capped(scaled_scores(q, k, scale), softcap)
    if attention_bias:
        scores = shaped(scores + _by_key(widened(attention_bias), op.Min(positions, after - 1)), scores.shape)
    sink = widened(head_sink) if head_sink else full((num_heads,), 0, q.dtype) if smooth_softmax == 1 else None
    weights = _softmax(scores + op.Where(visible, scalar(0, q.dtype), -inf), sink)

    y = grouped_product(weights, v)
    results = [heads_joined(y * indicator(sees, y) if sees else y).cast(query.dtype)]
    if any(node.outputs[1:]):
        tokens = total.type.value[0] if total.type.value else None
        tokens = arange(total).shape[0] if tokens is None else tokens
        kept, end = slots if cache.window else maximum(slots, tokens), after if query_seqlens else before + cache.new
        results += [
            store.written(cache.in_order(x, 2, kept, cache.dropped(after), end)) for store, x in zip(stores, (k, v))
        ]
        shown = weights if qk_output == 2 else only_where(visible, scores)
        results += [cache.in_order(shown, 3, tokens, 0, after).cast(query.dtype)] if qk_output else []
    return results


def _storage(like: Value, scales: Value | None, kind: str, bits: int, by_channel: Shape) -> Storage:
    if kind == "NONE":
        return Storage(like.dtype, None, 0)
    if scales is None or like.dtype not in (TensorProto.INT8, TensorProto.UINT8) or bits not in (4, 8):
        raise CannotDifferentiate("a quantized cache needs scales, and integers of 4 or 8 bits")
    return Storage(like.dtype, reshape(widened(scales), by_channel if kind == "PER_CHANNEL" else ()), bits)


def _heads(query: Value, key: Value | None, value: Value | None, heads: int, groups: int) -> list[Value]:
    """Queries, keys and values by head. Without keys and values, the query holds all three."""
    if key is None or value is None:
        return split(by_head(widened(query), heads + 2 * groups), (heads, groups, groups), 1)
    q = by_head(widened(query), heads)
    shape = (q.shape[0], key.shape[1], groups * q.shape[3])
    return [q, *(by_head(reshape(widened(x), shape), groups) for x in (key, value))]


def _by_key(bias: Value, positions: Value) -> Value:
    """A bias that goes by position, in the order of the keys."""
    outer = (positions.shape[0], *bias.shape[1:3])
    rows = expand(bias, (*outer, bias.shape[3]))
    return op.GatherElements(rows, expand(positions, (*outer, positions.shape[3])), axis=3)


def _softmax(scores: Value, sink: Value | None) -> Value:
    """A sink is one more score for each head, which takes its share and stands for no value."""
    if sink is None:
        return op.Softmax(scores)
    column = expand(reshape(sink, (scores.shape[1], 1, 1)), (*scores.shape[:3], 1))
    return narrow(op.Softmax(concat([scores, column], 3)), 3, 0, scores.shape[3])
