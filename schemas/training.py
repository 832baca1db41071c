"""POST /train-step."""

from typing import Annotated, Literal

from pydantic import Field

from schemas.autodiff import CompileOptions, GradientOptions
from schemas.base import Message
from schemas.graphs import WireGraph

# The step holds these as float32.
Amount = Annotated[float, Field(ge=0, le=1e30)]
Positive = Annotated[float, Field(ge=1e-30, le=1e30)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Loss(Message):
    """Either `type` and `output`, or `tensor`. The loss is a scalar mean."""

    type: Literal["crossEntropy", "mse", "l1", "bceWithLogits"] = "crossEntropy"
    output: str | None = None
    """The tensor to compare with the target. null: the model's only float output."""
    axis: int = -1
    """For `crossEntropy`: the axis of the classes."""
    ignore_index: int = Field(default=-100, ge=-(2**63), lt=2**63)
    """For `crossEntropy`: targets of this value count for nothing."""
    tensor: str | None = None
    """A loss that the model computes itself."""


class Optimizer(Message):
    """The updates and defaults are those of `torch.optim.SGD` and `torch.optim.AdamW`."""

    type: Literal["sgd", "adamw"]
    learning_rate: Amount = 1e-3
    """The default of the input `learningRateInput`, which can be fed at any step."""
    weight_decay: Amount | None = None
    """null: 0 for `sgd`, 0.01 for `adamw`."""
    max_grad_norm: Positive | None = None
    """Scale the gradients down so that their joint norm is at most this."""
    momentum: Amount = 0.0
    """For `sgd`."""
    nesterov: bool = False
    """For `sgd`."""
    beta1: Decay = 0.9
    """For `adamw`."""
    beta2: Decay = 0.999
    """For `adamw`."""
    epsilon: Positive = 1e-8
    """For `adamw`."""


class TrainStepOptions(CompileOptions, GradientOptions):
    grads_required: list[str]
    """The weights to train, by name or `*` pattern. The rest stay as they are."""
    loss: Loss
    optimizer: Optimizer
    loss_scaling: Positive = 1.0
    """Gradients are computed this many times larger, then divided: for float16 models."""
    merged_weights: Literal["refuse", "asIs", "copy"] = "refuse"
    """For a weight that the exporter made of several parameters: train them as one, or a copy for each."""
    split_weights: Literal["refuse", "asIs"] = "refuse"
    """For a parameter that the exporter stored twice: `asIs` lets the two drift apart."""


class TrainStepRequest(TrainStepOptions):
    fwd_graph: WireGraph


class State(Message):
    """Feed `output` back as `input` at the next step."""

    input: str
    output: str
    kind: Literal["weight", "statistic", "optimizer"]
    """A weight or a statistic has the name that it has in the model."""


class TrainStepReply(Message):
    step_graph: WireGraph
    """The model's inputs and outputs come first."""
    target_input: str | None
    """null if the model computes its own loss."""
    learning_rate_input: str
    loss_output: str
    state: list[State]
    warnings: list[str]
