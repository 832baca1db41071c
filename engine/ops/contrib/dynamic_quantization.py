"""The layers that `quantize_dynamic` writes, and that the optimizer fuses its products into.

Each quantizes its activations by their range at run time, and gives floats.
"""

from engine.build.tensors import matrix_transpose, reshape, sum_to
from engine.build.value import Value, several
from engine.ir.attributes import Attributes
from engine.ir.definitions import ATTENDING, DEFINITIONS, LAYER, PRODUCT, PROJECTING, ROUNDING
from engine.ir.graph import Node
from engine.ir.types import BYTES, FLOAT, FLOATS, INT32, Type, tensor
from engine.ops.contrib.kernel import check_count, check_dtype, check_rank, kernel
from engine.ops.contrib.multi_head import FILTER, attention
from engine.ops.contrib.norms import SKIP_EPSILON, embed_layer_normalization
from engine.ops.define import Gradients
from engine.ops.matmul import matmul, matmul_flops, matmul_type
from engine.ops.quantization import real_values
from engine.ops.recurrent import recurrent_layer


def _rounded(x: Value) -> Value:
    codes, scale, zero = several("DynamicQuantizeLinear", 3, x)
    return real_values(codes, zero, scale)


def _product_type(given: Attributes, a: Type, b: Type, scale: Type, zero: Type | None, bias: Type | None) -> Type:
    check_dtype(BYTES, B=b)
    check_dtype([b.dtype], b_zero_point=zero)
    check_dtype(FLOATS, b_scale=scale, bias=bias)
    if b.shape:
        check_count(bias, "bias", b.shape[-1])
        check_count(scale if len(scale.shape or ()) < 2 else None, "b_scale", 1, b.shape[-1])
    return matmul_type(given, a._replace(dtype=scale.dtype), b)


def _integer_product_type(given: Attributes, a: Type, b: Type, *others: Type) -> Type:
    a_scale, b_scale, a_zero, b_zero, bias = others
    check_dtype(BYTES, A=a)
    check_dtype([a.dtype], a_zero_point=a_zero)
    check_dtype(FLOATS, a_scale=a_scale)
    return _product_type(given, a, b, b_scale, b_zero, bias)


@kernel(
    "com.microsoft::MatMulIntegerToFloat",
    LAYER,
    PRODUCT,
    ROUNDING,
    wrt=(0, 1, 2, 3, 6),
    statistics=(2, 3),
    result=_integer_product_type,
    flops=matmul_flops,
)
def matmul_integer_to_float(
    A: Value,
    B: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Either scale is only a factor of the product, since the optimizer may have swapped them."""
    product = real_values(A, a_zero_point) @ real_values(B, b_zero_point)
    return product.cast(a_scale.dtype) * (a_scale * b_scale) + (bias or 0)


def _dynamic_product_type(given: Attributes, a: Type, *others: Type) -> Type:
    check_dtype([FLOAT], A=a)
    return _product_type(given, a, *others)


def _dynamic_product_gradient(
    g: Value, y: Value, a: Value, b: Value, scale: Value, zero: Value | None = None, bias: Value | None = None
) -> Gradients:
    """Only the weight's gradients need the activations."""
    steps = real_values(b, zero)
    return (
        matmul(g * scale, y, a, steps)[0],
        matmul(g * scale, y, _rounded(a), steps)[1],
        lambda: sum_to(g * (_rounded(a) @ steps), scale),
        None,
        lambda: bias and sum_to(g, bias),
    )


@kernel(
    "com.microsoft::DynamicQuantizeMatMul",
    LAYER,
    PRODUCT,
    ROUNDING,
    wrt=(0, 1, 2, 4),
    statistics=(2,),
    result=_dynamic_product_type,
    flops=matmul_flops,
    gradient=_dynamic_product_gradient,
)
def dynamic_quantize_matmul(
    A: Value, B: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    return _rounded(A) @ real_values(B, b_zero_point) * b_scale + (bias or 0)


def _lstm_type(given: Attributes, x: Type, w: Type, r: Type, *others: Type | None) -> list[Type]:
    check_dtype([FLOAT], X=x)
    check_dtype(BYTES, W=w, R=r)
    for name, static_type in zip("XWR", (x, w, r)):
        check_rank(static_type, name, 3)
    steps, batch, _ = x.shape or [None] * 3
    ways, size = 2 if given.get("direction") == "bidirectional" else 1, given["hidden_size"]
    check_count(r, "R", ways * 4 * size * size)
    return [tensor(FLOAT, (steps, ways, batch, size)), *[tensor(FLOAT, (ways, batch, size))] * 2]


@kernel(
    "com.microsoft::DynamicQuantizeLSTM",
    LAYER,
    ROUNDING,
    wrt=(0, 3, 5, 6, 7, 8, 10),
    statistics=(8, 10),
    states=(5, 6),
    bounds=DEFINITIONS["LSTM"].bounds,
    result=_lstm_type,
    flops=DEFINITIONS["LSTM"].flops,
    in_node={
        "activations": tuple,
        "activation_alpha": tuple,
        "activation_beta": tuple,
        "clip": float,
        "input_forget": int,
    },
)
def dynamic_quantize_lstm(
    X: Value,
    W: Value,
    R: Value,
    B: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    P: Value | None,
    W_scale: Value,
    W_zero_point: Value,
    R_scale: Value,
    R_zero_point: Value,
    *,
    node: Node,
    hidden_size: int,
    direction: str = "forward",
) -> list[Value]:
    def weight(codes: Value, scale: Value, zero: Value) -> Value:
        """It is stored transposed, with a scale for each direction, or for each direction and column."""
        scale, zero = (reshape(x, (x.shape[0], 1, *(x.shape[1:] or (1,)))) for x in (scale, zero))
        return matrix_transpose(real_values(codes, zero, scale))

    weights = weight(W, W_scale, W_zero_point), weight(R, R_scale, R_zero_point)
    others = B, sequence_lens, initial_h, initial_c, P
    return recurrent_layer(X, *weights, *others, node=node.changed(op="LSTM"), direction=direction, rounded=_rounded)


def _attention_type(given: Attributes, x: Type, weight: Type, bias: Type, *others: Type | None) -> list[Type]:
    check_dtype(BYTES, input=x, weight=weight)
    mask, past, infer = others[2], others[5], DEFINITIONS["com.microsoft::Attention"].result
    assert infer
    floats = (Type(bias.dtype, static_type.shape) for static_type in (x, weight, bias))
    results = infer(given, *floats, mask, past, outputs=1)
    assert isinstance(results, list)
    return results


@kernel(
    "com.microsoft::QAttention",
    ATTENDING,
    LAYER,
    PROJECTING,
    ROUNDING,
    wrt=(0, 2, 3, 4, 8),
    statistics=(3, 4),
    result=_attention_type,
)
def quantized_attention(
    input: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = FILTER,
) -> list[Value | None]:
    return attention(
        real_values(input, input_zero_point, input_scale),
        real_values(weight, weight_zero_point, weight_scale),
        *(bias, mask_index, past),
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )


def _embed_type(_: Attributes, ids: Type, segments: Type | None, words: Type, *others: Type | None) -> list[Type]:
    check_dtype(BYTES, word_embedding_quant=words)
    check_rank(ids, "input_ids", 2)
    check_rank(words, "word_embedding_quant", 2)
    batch, length = ids.shape or (None, None)
    return [tensor(FLOAT, (batch, length, words.shape[1] if words.shape else None)), tensor(INT32, [batch])]


@kernel(
    "com.microsoft::QEmbedLayerNormalization",
    LAYER,
    wrt=range(8, 13),
    statistics=range(8, 13),
    bounds=lambda _, *given: {ids: range(given[table].shape[0]) for ids, table in ((0, 2), (1, 4)) if given[table]},
    result=_embed_type,
    ignored=("mask_index_type",),
)
def quantized_embedding(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding_quant: Value,
    position_embedding_quant: Value,
    segment_embedding: Value | None,
    gamma_quant: Value,
    beta_quant: Value,
    mask: Value | None,
    word_embedding_scale: Value,
    position_embedding_scale: Value,
    segment_embedding_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_embedding_zero_point: Value,
    position_embedding_zero_point: Value,
    segment_embedding_zero_point: Value | None,
    gamma_zero_point: Value,
    beta_zero_point: Value,
    *,
    epsilon: float = SKIP_EPSILON,
) -> list[Value]:
    """Only its weights are quantized."""
    return embed_layer_normalization(
        input_ids,
        segment_ids,
        real_values(word_embedding_quant, word_embedding_zero_point, word_embedding_scale),
        real_values(position_embedding_quant, position_embedding_zero_point, position_embedding_scale),
        segment_embedding and real_values(segment_embedding, segment_embedding_zero_point, segment_embedding_scale),
        real_values(gamma_quant, gamma_zero_point, gamma_scale),
        real_values(beta_quant, beta_zero_point, beta_scale),
        mask,
        epsilon=epsilon,
    )[:2]
