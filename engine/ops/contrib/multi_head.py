"""MultiHeadAttention, and Attention, which also makes the projections. Their masks add a large negative number."""

from collections.abc import Sequence
from math import prod
from typing import Any

from engine.build.tensors import arange, concat, expand, narrow, only_where, pad, reshape, split
from engine.build.value import Value, op, scalar
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.definitions import ATTENDING, LAYER, PROJECTING, Ties
from engine.ir.dims import Dim
from engine.ir.graph import Node
from engine.ir.types import INT64, Type, tensor
from engine.ops.attention import by_head, grouped_product, heads_joined, scaled_scores
from engine.ops.contrib.kernel import check_integers, check_rank, kernel
from engine.ops.indexing.adjoints import shaped
from engine.ops.shapes import Sizes, same_size

FILTER = -10000.0
LOWEST = -3.4028234663852886e38
"""What a causal mask adds: the lowest float32."""


def _attend(
    q: Value,
    k: Value,
    v: Value,
    seen: Value | None,
    bias: Value | None,
    causal_after: Dim | None,
    scale: float,
    filter_value: float,
) -> tuple[Value, Value]:
    """The result, and the scores that went into the softmax. `causal_after` is how many keys lie before the queries."""
    raw = scaled_scores(q, k, scale)
    queries, keys = raw.shape[2:]
    zero = scalar(0, raw.dtype)
    added = seen and op.Where(seen, zero, filter_value)
    if causal_after is not None:
        query = reshape(arange(queries), (queries, 1))
        earlier = arange(keys) <= query + causal_after
        if causal_after + queries != keys:  # The kernel hides nothing from the last query.
            earlier |= op.Equal(query, queries - 1)
        added = op.Where(earlier, added or zero, LOWEST)
    if bias:
        added = bias.cast(raw.dtype) + (added or 0)
    scores = shaped(raw + (added or 0), raw.shape)
    return heads_joined(grouped_product(op.Softmax(scores).cast(v.dtype), v)), scores.cast(v.dtype)


def _seen(mask: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys count, from flags for each key or each pair, or from each row's end and perhaps its start."""
    if mask.rank == 2:
        return reshape(mask > 0, (mask.shape[0], 1, 1, mask.shape[1]))
    if mask.rank == 3:
        return reshape(mask > 0, (mask.shape[0], 1, *mask.shape[1:]))
    if mask.rank == 4:
        raise CannotDifferentiate("ONNX Runtime's CPU kernel takes no mask of rank 4")
    limits = narrow(pad(mask.cast(INT64), {0: (0, batch)}), 0, 0, 2 * batch)
    ends, starts = (reshape(part, (batch, 1, 1, 1)) for part in split(limits, (batch, batch), 0))
    has_starts = op.Equal(scalar(mask.shape[0], INT64), 2 * batch)
    return (arange(keys) < ends) & (arange(keys) >= only_where(has_starts, starts))


def _after(past: Value | None, new: Value) -> Value:
    if past is None:
        return new
    return concat([reshape(past, (*new.shape[:2], past.shape[-2], new.shape[3])), new], 2)


def head_size(width: Dim, heads: int) -> Dim:
    if heads < 1 or (isinstance(width, int) and width % heads):
        raise ValueError(f"{width} features do not fall into {heads} heads")
    return width // heads


def _in_buffer(buffer: Value, new: Value, filled: Dim, beams: Value | None, queries: Dim) -> tuple[Value, Value]:
    """For a past of fixed size: the keys or values to attend to, and the buffer with the new ones written into it."""
    batch, heads, length, features = new.shape
    slots = buffer.shape[2]
    buffer = reshape(buffer, (batch, heads, slots, features))
    past = narrow(buffer, 2, 0, filled)
    present = shaped(concat([past, new, narrow(buffer, 2, filled + length, slots - filled - length)], 2), buffer.shape)
    if beams:  # For a lone query, each past token is taken from the beam that it came from.
        width, own = beams.shape[1], reshape(arange(batch), (batch, 1, 1, 1))
        chosen = own / width * width + reshape(narrow(beams, 2, 0, filled).cast(INT64), (batch, 1, filled, 1))
        past = op.GatherElements(past, expand(op.Where(op.Equal(scalar(queries, INT64), 1), chosen, own), past.shape))
    return concat([past, new], 2), present


def _multi_head_type(attributes: Attributes, q: Type, k: Type | None, v: Type | None, *others: Any) -> list[Type]:
    bias, mask, added, past_key, past_value, shared, _ = others
    check_rank(q, "query", 3, 5)
    check_rank(k, "key", 3, 4, 5)
    check_rank(v, "value", 3, 4)
    check_rank(bias, "bias", 1)
    check_rank(mask, "key_padding_mask", 1, 2, 3)
    for name, static_type in (("attention_bias", added), ("past_key", past_key), ("past_value", past_value)):
        check_rank(static_type, name, 4)
    check_integers(key_padding_mask=mask)
    if (past_key is None) != (past_value is None):
        raise ValueError("it needs past_key and past_value together")
    if v is None and all(len(x.shape) != 5 for x in (q, k) if x and x.shape):
        raise ValueError("it needs a key and a value, or a packed input of rank 5")
    if not (q.shape and k and k.shape and v and v.shape and (not past_key or past_key.shape)):
        return [Type(q.dtype, None)] * 4
    (batch, length, width), heads = q.shape, attributes["num_heads"]
    keys = past_key.shape[2] if shared and past_key else k.shape[-2] + (past_key.shape[2] if past_key else 0)
    for_values = v.shape[3] if len(v.shape) == 4 else head_size(v.shape[2], heads)
    return [
        Type(q.dtype, (batch, length, heads * for_values)),
        Type(q.dtype, (batch, heads, keys, head_size(width, heads))),
        Type(q.dtype, (batch, heads, keys, for_values)),
        tensor(q.dtype, (batch, heads, length, None if shared else keys)),
    ]


def _spanning(keys: Dim, *masks: Type | None) -> Ties:
    return [(mask.shape[-1], keys) for mask in masks if mask and mask.shape and len(mask.shape) > 1]


def _multi_head_ties(_: Attributes, inputs: Sequence[Type | None], outputs: Sequence[Type]) -> Ties:
    key, mask, added, past_key, past_value, shared = (inputs[at] for at in (1, 4, 5, 6, 7, 8))
    if shared or not (key and key.shape):
        return []
    if not (past_key and past_key.shape and past_value and past_value.shape):
        return _spanning(key.shape[-2], mask, added)
    features = [
        (past.shape[3], now.shape[3])
        for past, now in zip((past_key, past_value), outputs[1:])
        if past.shape and now.shape
    ]
    return [*features, *_spanning(past_key.shape[2] + key.shape[-2], mask, added)]


def _multi_head_flops(_: Attributes, out: int, query: Sizes, key: Sizes = (), *rest: Sizes) -> int:
    past = rest[4][2] if len(rest) > 4 and rest[4] else 0
    return 2 * (prod(query) + out) * (key[-2] + past)


@kernel(
    "com.microsoft::MultiHeadAttention",
    ATTENDING,
    LAYER,
    wrt=(0, 1, 2, 3, 5, 6, 7),
    states=(6, 7),
    result=_multi_head_type,
    flops=_multi_head_flops,
    ties=_multi_head_ties,
)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    node: Node,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = FILTER,
) -> list[Value]:
    if key is None or value is None:
        raise CannotDifferentiate("ONNX Runtime's CPU kernel takes no packed inputs; optimize the model for the CPU")
    if past_key and not any(node.outputs[1:3]):
        raise CannotDifferentiate("ONNX Runtime misreads a past if the node gives no present; add those outputs")
    if cache_indirection and key_padding_mask and key_padding_mask.rank != 2:
        raise CannotDifferentiate("with cache_indirection, ONNX Runtime misreads a mask whose rank is not 2")
    batch, _, width = query.shape
    parts = [query, key, value]
    if bias:  # Keys and values that come by head were projected before, bias and all.
        biases = split(bias, (width, width, bias.shape[0] - 2 * width), 0)
        parts = [x if x.rank == 4 else shaped(x + b, x.shape) for x, b in zip(parts, biases)]
    q, k, v = (by_head(x, num_heads) for x in parts)
    new = reshape(k, (batch, num_heads, k.shape[2], q.shape[3])), reshape(v, (batch, num_heads, *v.shape[2:]))
    if past_key and past_value and past_sequence_length:
        cached = arange(reshape(past_sequence_length.cast(INT64), ())).shape[0]
        (k, present_key), (v, present_value) = (
            _in_buffer(buffer, x, cached, cache_indirection, q.shape[2])
            for buffer, x in zip((past_key, past_value), new)
        )
    else:
        cached = past_key.shape[2] if past_key else 0
        k, v = present_key, present_value = _after(past_key, new[0]), _after(past_value, new[1])
    seen = key_padding_mask and _seen(key_padding_mask, batch, k.shape[2])
    y, scores = _attend(q, k, v, seen, attention_bias, cached if unidirectional else None, scale, mask_filter_value)
    return [y, present_key, present_value, scores]


def _widths(given: tuple[int, ...] | None, total: Dim) -> tuple[Dim, ...]:
    """Of the queries, keys and values."""
    if given and (len(given) != 3 or given[0] != given[1]):
        raise ValueError("its qkv_hidden_sizes must be three, of which the first two are equal")
    widths = given or (total // 3,) * 3
    same_size(sum(widths), total)
    return widths


def _attention_type(attributes: Attributes, x: Type, weights: Type, *others: Any) -> list[Type]:
    bias, mask, past, added, _ = others
    check_rank(x, "input", 3)
    check_rank(weights, "weights", 2)
    check_rank(bias, "bias", 1)
    check_rank(mask, "mask_index", 1, 2, 3, 4)
    check_rank(past, "past", 5)
    check_rank(added, "attention_bias", 4)
    check_integers(mask_index=mask)
    if not (x.shape and weights.shape and (not past or past.shape)):
        return [Type(x.dtype, None)] * 2
    (batch, length, width), heads = x.shape, attributes["num_heads"]
    same_size(width, weights.shape[0])
    widths = _widths(attributes.get("qkv_hidden_sizes"), weights.shape[1])
    features, _, for_values = (head_size(each, heads) for each in widths)
    keys = past.shape[3] + (0 if attributes.get("past_present_share_buffer") else length) if past else length
    return [Type(x.dtype, (batch, length, heads * for_values)), Type(x.dtype, (2, batch, heads, keys, features))]


def _attention_ties(_: Attributes, inputs: Sequence[Type | None], outputs: Sequence[Type]) -> Ties:
    x, mask, past, added = (inputs[at] for at in (0, 3, 4, 5))
    cached = past.shape[3] if past and past.shape else 0
    return _spanning(cached + x.shape[1], mask, added) if x and x.shape else []


def _attention_flops(_: Attributes, out: int, x: Sizes, weights: Sizes, *rest: Sizes) -> int:
    past = rest[2][3] if len(rest) > 2 and rest[2] else 0
    return 2 * prod(x) * weights[1] + 4 * out * (x[1] + past)


@kernel(
    "com.microsoft::Attention",
    ATTENDING,
    PROJECTING,
    LAYER,
    wrt=(0, 1, 2, 4, 5),
    states=(4,),
    result=_attention_type,
    flops=_attention_flops,
    ties=_attention_ties,
    ignored=("rotary_embedding_dim",),
)
def attention(
    input: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = FILTER,
    qkv_hidden_sizes: tuple[int, ...] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value | None]:
    if do_rotary or past_present_share_buffer:
        raise CannotDifferentiate("ONNX Runtime's CPU kernel takes neither do_rotary nor past_present_share_buffer")
    projected = shaped(input @ weights + (bias or 0), (*input.shape[:2], weights.shape[1]))
    q, k, v = (by_head(x, num_heads) for x in split(projected, _widths(qkv_hidden_sizes, weights.shape[1]), 2))
    if past:
        k, v = (_after(half, new) for half, new in zip(split(past, (1, 1), 0), (k, v)))
    seen = mask_index and _seen(mask_index, q.shape[0], k.shape[2])
    if seen and mask_index and mask_index.rank == 2 and mask_index.shape[1] != k.shape[2]:
        seen |= op.Equal(scalar(mask_index.shape[1], INT64), 1)  # A mask of one column is ignored.
    cached = k.shape[2] - q.shape[2]
    y, _ = _attend(q, k, v, seen, attention_bias, cached if unidirectional else None, scale, mask_filter_value)
    return [y, concat([reshape(x, (1, *x.shape)) for x in (k, v)], 0) if k.shape == v.shape else None]
