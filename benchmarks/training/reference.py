"""The loss and the optimizer that a /train-step request describes, in PyTorch."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_LOSSES = {
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "bceWithLogits": functional.binary_cross_entropy_with_logits,
}
_ARGUMENTS = {"weightDecay": "weight_decay", "momentum": "momentum", "nesterov": "nesterov", "epsilon": "eps"}


def loss_of(output: Tensor, target: Tensor, loss: dict[str, Any]) -> Tensor:
    if loss["type"] != "crossEntropy":
        return _LOSSES[loss["type"]](output, target)
    logits = output.movedim(loss.get("axis", -1), 1)
    return functional.cross_entropy(logits, target, ignore_index=loss.get("ignoreIndex", -100))


def steps(
    module: nn.Module, loss: dict[str, Any], settings: dict[str, Any], batches: Iterable[tuple[tuple, Tensor, float]]
) -> Iterator[float]:
    """Trains on each batch of inputs, target and learning rate, and yields its loss."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    arguments = {theirs: settings[ours] for ours, theirs in _ARGUMENTS.items() if ours in settings}
    if "beta1" in settings:
        arguments["betas"] = settings["beta1"], settings["beta2"]
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[settings["type"]](trained, **arguments)
    for inputs, target, rate in batches:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        value = loss_of(module(*inputs), target, loss)
        value.backward()
        if "maxGradNorm" in settings:
            nn.utils.clip_grad_norm_(trained, settings["maxGradNorm"])
        optimizer.step()
        yield value.item()
