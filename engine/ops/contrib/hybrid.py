"""The layers that hybrid language models have in place of some of their attention: they carry a state of fixed size."""

from engine.build.control import scan
from engine.build.tensors import concat, expand, full, matrix_transpose, move_axis, narrow, reshape, widened
from engine.build.value import Value, op
from engine.errors import CannotDifferentiate
from engine.ir.attributes import Attributes
from engine.ir.definitions import ATTENDING, CHANNELS_FIRST, EVERY, LAYER
from engine.ir.dims import Dim, product
from engine.ir.types import Type, tensor
from engine.ops.attention import usual_scale
from engine.ops.contrib.activations import silu
from engine.ops.contrib.kernel import check_choice, check_rank, kernel
from engine.ops.indexing.adjoints import shaped, with_size
from engine.ops.layer_norm import standardized
from engine.ops.shapes import like_input


def _only_one_state(state_window: int) -> None:
    if state_window:
        raise CannotDifferentiate("ONNX Runtime's CPU kernel keeps no window of states; export it without state_window")


def _causal_conv_type(
    attributes: Attributes, x: Type, weight: Type, bias: Type | None, past: Type | None
) -> list[Type]:
    check_choice(attributes, "activation", "none", "silu", "swish")
    check_choice(attributes, "ndim", 1)
    check_rank(weight, "weight", 3)
    if attributes.get("dilation", 1) < 1:
        raise ValueError("its dilation must be positive")
    if past or not x.shape or not weight.shape:
        return [x.plain, (past or Type(x.dtype, None)).plain]
    state = list(x.shape)
    state[1 if attributes.get("channels_last") else 2] = (weight.shape[2] - 1) * attributes.get("dilation", 1)
    return [x.plain, Type(x.dtype, tuple(state))]


@kernel("com.microsoft::CausalConvWithState", CHANNELS_FIRST, LAYER, wrt=EVERY, states=(3,), result=_causal_conv_type)
def causal_conv_with_state(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    ndim: int = 1,
    dilation: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> list[Value]:
    """There are few taps, so each is a shifted product."""
    _only_one_state(state_window)
    taps, axis = weight.shape[2], 1 if channels_last else 2
    if not isinstance(taps, int):
        raise CannotDifferentiate("the length of its kernel must be fixed")
    length, carried = input.shape[axis], (taps - 1) * dilation
    state = with_size(input.shape, axis, carried)
    whole = concat([reshape(past_state, state) if past_state else full(state, 0, input.dtype), input], axis)
    by_channel = input.shape[2:] if channels_last else (input.shape[1], 1)
    terms = [
        widened(narrow(whole, axis, tap * dilation, length)) * reshape(widened(narrow(weight, 2, tap, 1)), by_channel)
        for tap in range(taps)
    ]
    y = sum(terms[1:], terms[0]) + (reshape(widened(bias), by_channel) if bias else 0)
    return [(y if activation == "none" else silu(y)).cast(input.dtype), narrow(whole, axis, length, carried)]


def _linear_attention_type(attributes: Attributes, q: Type, k: Type, v: Type, *others: Type | None) -> list[Type]:
    past, decay, beta = others
    for name, static_type in (("query", q), ("key", k), ("value", v), ("decay", decay), ("beta", beta)):
        check_rank(static_type, name, 3)
    check_choice(attributes, "update_rule", "linear", "gated", "delta", "gated_delta")
    update = attributes.get("update_rule", "gated_delta")
    if ("gated" in update and not decay) or ("delta" in update and not beta):
        raise ValueError(
            f"the update_rule {update} needs the input {'beta' if decay or update == 'delta' else 'decay'}"
        )
    heads, groups = attributes["q_num_heads"], attributes["kv_num_heads"]
    if min(heads, groups) < 1 or max(heads, groups) % min(heads, groups):
        raise ValueError(f"{heads} query heads do not go with {groups} value heads")
    if not q.shape or not v.shape:
        return [Type(q.dtype, None), Type((past or q).dtype, None)]
    (batch, length, width), features = q.shape, v.shape[2] // groups
    state = past.plain if past else tensor(q.dtype, (batch, groups, width // heads, features))
    return [Type(q.dtype, (batch, length, max(heads, groups) * features)), state]


@kernel(
    "com.microsoft::LinearAttention",
    ATTENDING,
    wrt=EVERY,
    states=(3,),
    result=_linear_attention_type,
    flops=lambda given, out, query, *_: 8 * out * query[2] // given["q_num_heads"],
    ignored=("chunk_size",),
)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    state_window: int = 0,
) -> list[Value]:
    """One token at a time. Each value head has a state, which maps keys to values."""
    _only_one_state(state_window)
    batch, length, width = query.shape
    inner, outer = width // q_num_heads, value.shape[2] // kv_num_heads

    def by_token(x: Value, heads: Dim, *each: Dim) -> Value:
        """(token, batch, value head, *each). Where `x` has fewer heads, each serves several."""
        x = reshape(widened(x), (batch, length, heads, 1, *each))
        x = expand(x, (batch, length, heads, kv_num_heads // heads, *each))
        return move_axis(reshape(x, (batch, length, kv_num_heads, *each)), 1, 0)

    readers = max(q_num_heads // kv_num_heads, 1)
    sequences = {
        "q": by_token(query, q_num_heads // readers, readers, inner),
        "k": by_token(key, key.shape[2] // inner, 1, inner),
        "v": by_token(value, kv_num_heads, 1, outer),
    }
    if decay and "gated" in update_rule:
        sequences["kept"] = op.Exp(by_token(decay, kv_num_heads, decay.shape[2] // kv_num_heads, 1))
    if beta and "delta" in update_rule:
        sequences["rate"] = by_token(beta, beta.shape[2], 1, 1)

    def step(states: list[Value], slices: list[Value]) -> list[Value]:
        now = dict(zip(sequences, slices))
        state = shaped(states[0] * now.get("kept", 1), states[0].shape)
        news = (now["v"] - now["k"] @ state) * now["rate"] if "rate" in now else now["v"]
        state += matrix_transpose(now["k"]) * news
        return [state, now["q"] @ state]

    shape, dtype = (batch, kv_num_heads, inner, outer), sequences["q"].dtype
    first = reshape(past_state.cast(dtype), shape) if past_state else full(shape, 0, dtype)
    last, y = scan(step, [first], list(sequences.values()))
    y = reshape(move_axis(y, 0, 1), (batch, length, product(y.shape[2:]))) * (scale or usual_scale(inner, dtype))
    return [y.cast(query.dtype), last.cast((past_state or query).dtype)]


@kernel(
    "com.microsoft::LinearAttentionGate",
    LAYER,
    wrt=EVERY,
    result=lambda _, a, bias, scale, b: [a.plain, *[a.plain] * bool(b)],
)
def linear_attention_gate(a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None) -> list[Value | None]:
    decay = shaped(op.Softplus(widened(a) + dt_bias) * decay_scale, a.shape)
    return [decay.cast(a.dtype), b and op.Sigmoid(reshape(b, a.shape))]


def _gated_norm_type(attributes: Attributes, x: Type, scale: Type, gate: Type) -> Type:
    check_choice(attributes, "activation", "silu", "swish", "sigmoid")
    check_rank(scale, "scale", 1)
    return x.plain


@kernel("com.microsoft::GatedRMSNorm", LAYER, wrt=EVERY, result=_gated_norm_type)
def gated_rms_norm(X: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    by_head = (*X.shape[:-1], X.shape[-1] // scale.shape[0], scale.shape[0])
    unit, _ = standardized(reshape(widened(X), by_head), [-1], epsilon, centered=False)
    gate = reshape(widened(gate), X.shape)
    scaled = reshape(unit * widened(scale), X.shape)
    return (scaled * (op.Sigmoid(gate) if activation == "sigmoid" else silu(gate))).cast(X.dtype)


@kernel("com.microsoft::GatedAdd", wrt=EVERY, result=like_input)
def gated_add(X: Value, Y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    if gate_weight:
        raise CannotDifferentiate("ONNX Runtime's CPU kernel takes no gate_weight; export it for the CPU")
    return shaped(X + Y * gate, X.shape)
