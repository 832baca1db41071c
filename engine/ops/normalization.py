"""Normalization by batch, instance, group and norm, and Dropout."""

from collections.abc import Sequence

import numpy as np
from onnx import helper

from engine.build.builder import current
from engine.build.tensors import (
    expand_like,
    only_where,
    reduce,
    reduce_mean,
    reduce_sum,
    reshape,
    reshape_like,
    widened,
)
from engine.build.value import Value, named, op, output_of, scalar
from engine.ir.attributes import shared_attributes
from engine.ir.definitions import CHANNELS_FIRST, EVERY, LAYER, LOCAL, NEARLY_COPYING
from engine.ir.dims import product
from engine.ir.graph import Node
from engine.ir.types import BOOL, FLOAT, Type
from engine.ir.upgrade import Rewrite, no_later_form
from engine.ops.batching import Batched, along_axes, by_row, elementwise_in_first
from engine.ops.define import Decomposed, Gradients, composite, rule
from engine.ops.layer_norm import standardized, standardized_gradient
from engine.ops.shapes import like_input


def _per_channel(vector: Value, x: Value) -> Value:
    """A vector over the channels of `x`, in its type and lined up with its second axis."""
    return reshape(vector.cast(x.dtype), (vector.shape[0], *[1] * (x.rank - 2)))


def _all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


def _channel_sums(g: Value, like: Value) -> Value:
    return reshape_like(reduce_sum(g, _all_but_channels(g)), like)


def _upgrade_batch_normalization(node: Rewrite) -> None:
    if node.attributes.pop("spatial", 1) != 1:
        raise ValueError("no later opset has spatial=0")
    if any(node.outputs[1:]):
        node.attributes["training_mode"] = 1
        node.outputs = [name or node.new_name("running") for name in [*node.outputs, ""][:3]]
    else:
        del node.outputs[1:]


def _batch_normalized(
    *inputs: Value, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[Value]:
    x, scale, bias, *running = inputs
    wide, axes = widened(x), _all_but_channels(x)
    mean = reduce_mean(wide, axes) if training_mode else running[0]
    centered = wide - _per_channel(mean, wide)
    var = reduce_mean(centered * centered, axes) if training_mode else running[1].cast(wide.dtype)
    y = centered * _per_channel(scale.cast(wide.dtype) / op.Sqrt(var + epsilon), wide) + _per_channel(bias, wide)
    moved = [old * momentum + (new * (1 - momentum)).cast(old.dtype) for old, new in zip(running, (mean, var))]
    return [y.cast(x.dtype), *moved]


def _batched_norm(*inputs: Value, node: Node, training_mode: int = 0) -> Batched:
    return None if training_mode else by_row(0)(*inputs, node=node)


@rule(
    "BatchNormalization",
    CHANNELS_FIRST,
    LAYER,
    wrt=EVERY,
    statistics=(3, 4),
    parameters=(1, 2, 3, 4),
    all_outputs=True,
    result=lambda _, x, scale, bias, mean, var: [x.plain, mean.plain, var.plain],
    flops=7,
    decomposition=_batch_normalized,
    upgrades={14: _upgrade_batch_normalization},
    batching=_batched_norm,
)
def batch_normalization(
    g: list[Value | None],
    y: list[Value | None],
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    training_mode: int = 0,
) -> Gradients | Decomposed:
    if g[0] is None or any(g[1:]):
        return Decomposed()
    if training_mode:
        return (*_by_own_statistics(g[0], x, scale, bias, _all_but_channels(x), epsilon), None, None)
    return _by_given_statistics(g[0], x, scale, bias, mean, var, epsilon)


def _by_given_statistics(
    g: Value, x: Value, scale: Value, bias: Value, mean: Value, var: Value, epsilon: float
) -> Gradients:
    wide = widened(g)
    factor = op.Reciprocal(op.Sqrt(var.cast(wide.dtype) + epsilon))
    gain = factor * scale.cast(wide.dtype)

    def deviation_sums() -> Value:
        return _channel_sums(wide * (widened(x) - _per_channel(mean, wide)), scale)

    return (
        lambda: g * _per_channel(gain, g),
        lambda: (deviation_sums() * factor).cast(scale.dtype),
        lambda: _channel_sums(wide, bias).cast(bias.dtype),
        lambda: (-_channel_sums(wide, mean) * gain).cast(mean.dtype),
        lambda: (deviation_sums() * gain * factor * factor * -0.5).cast(var.dtype),
    )


def _by_own_statistics(g: Value, x: Value, scale: Value, bias: Value, axes: Sequence[int], epsilon: float) -> Gradients:
    unit, factor = standardized(widened(x), axes, epsilon)
    g = widened(g)
    return (
        # The scale is constant along `axes`, so it can join the small factor.
        lambda: standardized_gradient(g, unit, factor * _per_channel(scale, g), axes).cast(x.dtype),
        lambda: _channel_sums(g * unit, scale).cast(scale.dtype),
        lambda: _channel_sums(g, bias).cast(bias.dtype),
    )


@rule("InstanceNormalization", CHANNELS_FIRST, LAYER, wrt=EVERY, result=like_input, flops=7, batching=by_row(0))
def instance_normalization(
    g: Value, y: Value, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Gradients:
    return _by_own_statistics(g, x, scale, bias, range(2, x.rank), epsilon)


@rule(
    "GroupNormalization", LAYER, wrt=EVERY, result=like_input, flops=7, upgrades={21: no_later_form}, batching=by_row(0)
)
def group_normalization(
    g: Value, y: Value, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Gradients:
    members = x.shape[1] // num_groups
    grouped = (x.shape[0], num_groups, members, product(x.shape[2:]))
    unit, factor = standardized(reshape(widened(x), grouped), (2, 3), epsilon)
    g = reshape(widened(g), grouped)
    by_channel = current().model.opset >= 21  # Before, a whole group shared one scale and one bias.
    gain = reshape(scale.cast(g.dtype), (num_groups, members if by_channel else 1, 1))
    shared = (0, 3) if by_channel else (0, 2, 3)
    return (
        lambda: reshape_like(standardized_gradient(g * gain, unit, factor, (2, 3)), x).cast(x.dtype),
        lambda: reshape_like(reduce_sum(g * unit, shared), scale).cast(scale.dtype),
        lambda: reshape_like(reduce_sum(g, shared), bias).cast(bias.dtype),
    )


@composite("MeanVarianceNormalization", result=like_input)
def mean_variance_normalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    centered = widened(x) - reduce_mean(widened(x), axes or None, keepdims=True)
    variance = reduce_mean(centered * centered, axes or None, keepdims=True)
    deviation = only_where(variance > 0, op.Sqrt(op.Where(variance > 0, variance, 1.0)))
    return (centered / (deviation + epsilon)).cast(x.dtype)


def _unit_length(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    length = reduce(f"ReduceL{p}", x, [axis], keepdims=True)
    return only_where(length > 0, x / length)


@rule("LpNormalization", result=like_input, flops=5, decomposition=_unit_length, batching=along_axes())
def lp_normalization(g: Value, y: Value, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    g, y = widened(g), widened(y)
    norm = reduce(f"ReduceL{p}", widened(x), [axis], keepdims=True)
    across = g - (y if p == 2 else op.Sign(y)) * reduce_sum(g * y, [axis], keepdims=True)
    return (across * only_where(norm > 0, 1 / op.Where(norm > 0, norm, 1.0))).cast(x.dtype)


def _upgrade_mask(node: Rewrite) -> None:
    """The mask used to have the input's type."""
    if len(node.outputs) > 1 and node.outputs[1]:
        mask = node.new_name("mask")
        node.after.append(helper.make_node("Cast", [mask], node.outputs[1:], to=node.x.dtype or FLOAT))
        node.outputs[1] = mask


def _dropped(
    x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int | None = None
) -> list[Value]:
    if training is None or training.constant == (False,):
        return [x, expand_like(scalar(True, BOOL), x)]
    share = (reshape(ratio, ()).cast(FLOAT) if ratio else scalar(0.5, FLOAT)) * reshape(training, ()).cast(FLOAT)
    # Appended, since `op` would merge two draws on one tensor.
    draw = Node(
        "RandomUniformLike", (x.name,), (), shared_attributes(dtype=FLOAT, seed=None if seed is None else float(seed))
    )
    kept = ~(named(current().append(draw, [Type(FLOAT, x.type.shape)]).outputs[0]) < share)
    return [only_where(kept, x * (1 / (1 - share)).cast(x.dtype)), kept]


@rule(
    "Dropout",
    NEARLY_COPYING,
    LOCAL,
    flops=1,
    decomposition=_dropped,
    settings=(1,),
    result=lambda _, x, *settings: [x.plain, Type(BOOL, x.shape)],
    upgrades={10: _upgrade_mask, 12: lambda node: node.to_inputs("ratio", dtype=np.float32)},
    batching=elementwise_in_first,
)
def dropout(
    g: Value, y: Value, x: Value, ratio: Value | None = None, training: Value | None = None, *, node: Node
) -> Value:
    if training is None or training.constant == (False,):
        return g
    dropped = scalar(0.5, g.dtype) if ratio is None else ratio
    if dropped.constant is not None:
        if dropped.constant[0] == 0:
            return g
        gain = scalar(1 / (1 - dropped.constant[0]) if dropped.constant[0] < 1 else 0, g.dtype)
    else:
        gain = reshape(1 / (1 - widened(dropped)), ()).cast(g.dtype)
    if training.constant is None:  # Outside training the mask is all true.
        gain = op.Where(reshape(training, ()), gain, 1.0)
    return only_where(output_of(node, 1, Type(BOOL, x.type.shape)), g * gain)
