"""python -m benchmarks.training.optimizers: twenty steps against torch.optim, as a Markdown table.

It also writes the models and PyTorch's results that tests/training reads.
"""

import io
import warnings
from collections import OrderedDict
from fnmatch import fnmatchcase

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from benchmarks.speed.tables import markdown
from benchmarks.training.reference import steps
from tests.training.runs import FIXTURES, RUNS, STEPS, Run, differences


class Adapted(nn.Module):
    """Fresh from its constructor, so that the adapters' zeros and the norms' ones are equal in every layer."""

    def __init__(self) -> None:
        super().__init__()
        self.base, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.lora_A, self.lora_B = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.base(x) + self.lora_B(self.lora_A(x)))


class Language(nn.Module):
    """Has a buffer, a layer that runs twice on purpose, and a head that is tied to the embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.layers = nn.Embedding(20, 8), nn.ModuleList([Adapted(), Adapted()])
        self.shared, self.head = nn.Linear(8, 8), nn.Linear(8, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", torch.randn(8))

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x) + self.offset
        for layer in self.layers:
            x = layer(x)
        return self.head(self.shared(self.shared(x).tanh()))


def build(name: str) -> tuple[nn.Module, Tensor]:
    """The model, and an input for each step."""
    torch.manual_seed(0)
    if name == "dense":
        layers = OrderedDict(hidden=nn.Linear(6, 12), tanh=nn.Tanh(), head=nn.Linear(12, 4))
        return nn.Sequential(layers).eval(), torch.randn(STEPS, 8, 6)
    if name == "pixels":
        layers = OrderedDict(conv=nn.Conv2d(2, 4, 3, bias=False), norm=nn.BatchNorm2d(4), head=nn.Conv2d(4, 3, 1))
        return nn.Sequential(layers).train(), torch.randn(STEPS, 3, 2, 4, 4)
    return Language().eval(), torch.randint(20, (STEPS, 4, 5))


def export(name: str) -> None:
    module, x = build(name)
    names = {"input_names": ["x"], "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        if name.endswith("dynamo"):
            model = torch.onnx.export(module, (x[0],), verbose=False, **names).model_proto
        else:
            mode = {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": not module.training}
            before = {key: value.clone() for key, value in module.state_dict().items()}
            torch.onnx.export(module, (x[0],), file := io.BytesIO(), dynamo=False, **names, **mode)
            model = onnx.load_from_string(file.getvalue())
            # Tracing in training mode advances the running statistics.
            for tensor in model.graph.initializer:
                if tensor.name in before:
                    tensor.raw_data = before[tensor.name].numpy().tobytes()
    for node in model.graph.node:
        kept = {entry.key: entry.value for entry in node.metadata_props if not entry.key.endswith("stack_trace")}
        onnx.helper.set_metadata_props(node, kept)
    onnx.save(model, FIXTURES / f"{name}.onnx")


def targets(run: Run, output: Tensor) -> Tensor:
    if run.loss["type"] != "crossEntropy":
        return torch.rand(STEPS, *output.shape)
    axis = run.loss.get("axis", -1)
    classes = torch.randint(output.shape[axis], (STEPS, *output.sum(axis).shape))
    return classes.masked_fill(torch.rand(classes.shape) < 0.2, run.loss.get("ignoreIndex", -100))


def under_pytorch(run: Run) -> dict[str, np.ndarray]:
    module, x = build(run.model)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(fnmatchcase(name, run.trained))
    target = targets(run, build(run.model)[0](x[0]))
    losses = list(steps(module, run.loss, run.optimizer, zip(zip(x), target, run.learning_rates())))
    final = {name: value.numpy().copy() for name, value in module.state_dict().items()}
    if run.model == "pixels":
        # ONNX averages the biased variance of each batch's 12 values, and PyTorch the unbiased one.
        start = 0.9**STEPS
        final["norm.running_var"] = start + (final["norm.running_var"] - start) * 11 / 12
    if run.model.startswith("lora"):
        # On a sequence, the exporters store a Linear's weight transposed.
        final = {name: value.T if "lora" in name else value for name, value in final.items()}
    stored = {"x": x, "target": target, "losses": torch.tensor(losses), "y": module(x[0]).detach()}
    return final | {name: value.numpy() for name, value in stored.items()}


def main() -> None:
    torch.set_num_threads(1)
    for model in dict.fromkeys(run.model for run in RUNS.values()):
        export(model)
    rows = []
    for name, run in RUNS.items():
        np.savez_compressed(FIXTURES / f"{name}.npz", **(stored := under_pytorch(run)))
        errors = [f"{error:.1e}".replace("nan", "renamed") for error in differences(run, stored)]
        rows.append([name, run.optimizer["type"], run.loss["type"], *errors])
    print(markdown(["run", "optimizer", "loss", "largest difference in a loss", "in a final weight"], rows))


if __name__ == "__main__":
    main()
