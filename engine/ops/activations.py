"""Activation functions. Where it can, a rule reads the output, which the next layer saves anyway."""

from math import log, pi, sqrt
from typing import Any

from onnx import helper

from engine.build.tensors import indicator, only_where, portable, reduce_sum, widened
from engine.build.value import Value, op
from engine.ir.definitions import (
    ATTENDING,
    DROPPING,
    ELEMENTWISE,
    EVERY,
    LAYER,
    MASKING,
    NEVER_NEGATIVE,
    PROBABILITY,
    ROW_WISE,
    SCALING,
)
from engine.ir.types import FLOAT
from engine.ir.upgrade import Rewrite
from engine.ops.batching import along_axes, elementwise_in_first
from engine.ops.define import Gradients, rule
from engine.ops.guards import NO_GUARD, Guard
from engine.ops.shapes import like_input, like_input_with_axis


@rule("Relu", ELEMENTWISE, NEVER_NEGATIVE, MASKING, DROPPING)
def relu(g: Value, y: Value, x: Value, *, guard: Guard) -> Value:
    return guard.masked(g, y > 0)


@rule("LeakyRelu", ELEMENTWISE, SCALING)
def leaky_relu(g: Value, y: Value, x: Value, *, alpha: float = 0.01) -> Value:
    return g * (indicator((y if alpha >= 0 else x) > 0, g) * (1 - alpha) + alpha)


@rule("PRelu", ELEMENTWISE, LAYER, SCALING, wrt=EVERY, result=like_input, batching=elementwise_in_first)
def prelu(g: Value, y: Value, x: Value, slope: Value) -> Gradients:
    rising = indicator(x > 0, g)
    return lambda: g * (rising + (1 - rising) * slope), lambda: g * -op.Relu(-x)


@rule("ThresholdedRelu", ELEMENTWISE, MASKING, flops=1, decomposition=lambda x, *, alpha=1.0: only_where(x > alpha, x))
def thresholded_relu(g: Value, y: Value, x: Value, *, guard: Guard, alpha: float = 1.0) -> Value:
    return guard.masked(g, x > alpha)


@rule("Shrink", ELEMENTWISE, MASKING)
def shrink(g: Value, y: Value, x: Value, *, guard: Guard, lambd: float = 0.5) -> Value:
    return guard.masked(g, op.Abs(x) > lambd)


SELU_ALPHA, SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def _exponential_unit(x: Value, *, alpha: float = 1.0) -> Value:
    return op.Where(x > 0, x, (op.Exp(x) - 1) * alpha)


def _scaled_unit(x: Value, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Value:
    return op.Elu(x, alpha=alpha) * gamma


@rule("Elu", ELEMENTWISE, SCALING, flops=1, decomposition=_exponential_unit)
def elu(g: Value, y: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return selu(g, y, x, alpha=alpha, gamma=1.0)


@rule("Selu", ELEMENTWISE, SCALING, flops=1, decomposition=_scaled_unit)
def selu(g: Value, y: Value, x: Value, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Value:
    return g * op.Where(x > 0, gamma, op.Exp(op.Min(x, 0)) * (alpha * gamma))


@rule("Celu", ELEMENTWISE, SCALING)
def celu(g: Value, y: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return g * op.Exp(op.Min(x, 0) / alpha)


@rule("Sigmoid", PROBABILITY, ELEMENTWISE, NEVER_NEGATIVE, SCALING, DROPPING)
def sigmoid(g: Value, y: Value, x: Value) -> Value:
    return g * (y * (1 - y))


def _ramp(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return op.Clip(x * alpha + beta, 0, 1)


STEP_SLOPE = 2.0**126
"""With this slope, a HardSigmoid rises from 0 to 1 among float32's subnormal numbers alone. It counts as a step."""


@rule("HardSigmoid", ELEMENTWISE, NEVER_NEGATIVE, MASKING, flops=1, decomposition=_ramp)
def hard_sigmoid(g: Value, y: Value, x: Value, *, guard: Guard, alpha: float = 0.2) -> Value | None:
    return None if alpha >= STEP_SLOPE and g.dtype == FLOAT else guard.masked(g * alpha, (y > 0) & (y < 1))


@rule("HardSwish", ELEMENTWISE, SCALING, flops=8)
def hard_swish(g: Value, y: Value, x: Value) -> Value:
    if portable():  # OpenVINO's HardSigmoid would take images out of their layout.
        return g * (op.Clip(x, -3, 3) * (indicator(op.Abs(x) < 3, x) + 1) * (1 / 6) + 0.5)
    gate = op.HardSigmoid(x, alpha=1 / 6, beta=0.5)
    return g * (gate + indicator(op.Abs(x) < 3, x) * (gate - 0.5))


@rule("Swish", ELEMENTWISE, SCALING, flops=8)
def swish(g: Value, y: Value, x: Value, *, alpha: float = 1.0) -> Value:
    gate = op.Sigmoid(x * alpha)
    return g * (gate * (1 + x * alpha * (1 - gate)))


@rule("Softplus", ELEMENTWISE, NEVER_NEGATIVE, SCALING, DROPPING)
def softplus(g: Value, y: Value, x: Value) -> Value:
    return g * _softplus_slope(x)


def _softplus_slope(x: Value) -> Value:
    """The sigmoid. A runtime's own Sigmoid loses its relative accuracy far below zero."""
    return op.Exp(-op.Softplus(-x))


@rule("Softsign", ELEMENTWISE, SCALING)
def softsign(g: Value, y: Value, x: Value) -> Value:
    return g / (1 + op.Abs(x)) / (1 + op.Abs(x))


@rule("Mish", ELEMENTWISE, SCALING, flops=8)
def mish(g: Value, y: Value, x: Value) -> Value:
    gate = op.Tanh(op.Softplus(x))
    return g * (gate + x * _softplus_slope(x) * (1 - gate * gate))


def _gated(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (1 + op.Tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x)))
    return x * 0.5 * (1 + op.Erf(x * sqrt(0.5)))


@rule("Gelu", ELEMENTWISE, SCALING, flops=8, decomposition=_gated)
def gelu(g: Value, y: Value, x: Value, *, approximate: str = "none") -> Value:
    x = widened(x)
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        square, linear, cubic = x * x, 2 * sqrt(2 / pi), 2 * sqrt(2 / pi) * 0.044715
        gate = op.Sigmoid(x * (square * cubic + linear))
        slope = gate * (1 + (1 - gate) * x * (square * (3 * cubic) + linear))
    else:
        # HardSigmoid is (1 + erf(u)) / 2 in one pass, and the logarithm divides by sqrt(pi) in none.
        u = x * sqrt(0.5)
        # OpenVINO's HardSigmoid is slower than the two passes.
        rise = op.Erf(u) * 0.5 + 0.5 if portable() else op.HardSigmoid(op.Erf(u), alpha=0.5)
        slope = rise + u * op.Exp(-log(sqrt(pi)) - u * u)
    return g * slope.cast(g.dtype)


def _upgrade_softmax(node: Rewrite) -> None:
    """It used to work on the input flattened into a matrix at `axis`."""
    axis = node.attributes.get("axis", 1)
    node.attributes["axis"] = -1
    if axis == -1 or (node.x.shape is not None and axis == len(node.x.shape) - 1):
        return
    shape, flat = node.prepend("Shape", node.inputs[0]), node.new_name("flat")
    node.inputs[0] = node.prepend("Flatten", node.inputs[0], axis=axis)
    node.after.append(helper.make_node("Reshape", [flat, shape], node.outputs, allowzero=1))
    node.outputs = [flat]


_ALONG_AN_AXIS: dict[str, Any] = {
    "result": like_input_with_axis,
    "batching": along_axes(),
    "upgrades": {13: _upgrade_softmax},
}


@rule("Hardmax", **_ALONG_AN_AXIS)
def hardmax(g: Value, y: Value, x: Value) -> None:
    return None


@rule("Softmax", ATTENDING, PROBABILITY, NEVER_NEGATIVE, ROW_WISE, DROPPING, flops=5, **_ALONG_AN_AXIS)
def softmax(g: Value, y: Value, x: Value, *, guard: Guard = NO_GUARD, axis: int = -1) -> Value:
    mean = reduce_sum(g * y, [axis], keepdims=True)
    return guard.by_row(y * (g - mean), g, mean, axis)


@rule("LogSoftmax", PROBABILITY, ROW_WISE, DROPPING, flops=5, **_ALONG_AN_AXIS)
def log_softmax(g: Value, y: Value, x: Value, *, guard: Guard = NO_GUARD, axis: int = -1) -> Value:
    return log_softmax_gradient(g, op.Exp(y), axis, guard)


def log_softmax_gradient(g: Value, probabilities: Value, axis: int, guard: Guard) -> Value:
    total = reduce_sum(g, [axis], keepdims=True)
    return guard.by_row(g - probabilities * total, g, reduce_sum(probabilities, [axis], keepdims=True), axis)
