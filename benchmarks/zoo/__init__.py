"""Real architectures, exported from PyTorch, with PyTorch's gradients beside them.

`Export` reads what is cached without PyTorch, and imports it only to make what is missing.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from tests.models.samples import Sample

CACHE = Path(__file__).parents[1] / ".cache"
FAMILIES = ("bert", "gpt2", "llama", "t5", "vit", "resnet", "mobilenetv3", "convnext")
# Measured but never profiled, to show that tuning carries over to other models.
HELD_OUT = ("gpt_neox", "bart", "swin", "resnext")
TIMED = (*FAMILIES, "regnet", *HELD_OUT)
EXPORTERS = ("dynamo", "torchscript")

Size = Literal["tiny", "bench"]


@dataclass(frozen=True)
class Export:
    name: str
    size: Size = "bench"
    exporter: str = "dynamo"
    dynamic: bool = True

    def __str__(self) -> str:
        return f"{self.name}-{self.size}-{self.exporter}-{'dynamic' if self.dynamic else 'static'}"

    @property
    def path(self) -> Path:
        """The ONNX file, with its weights inside. It is exported on first use."""
        path = CACHE / f"{self}.onnx"
        if not path.exists():
            from benchmarks.zoo.exporting import export

            CACHE.mkdir(exist_ok=True)
            onnx.save(export(self), path)
        return path

    def model(self) -> onnx.ModelProto:
        return onnx.load(self.path)

    def sample(self) -> Sample:
        """Inputs of the shapes that were exported (batch 4), a seed, and PyTorch's gradients."""
        path = CACHE / f"{self}.npz"
        if not path.exists():
            from benchmarks.zoo.twin import Twin

            np.savez(path, **Twin.of(self).sample().arrays())
        return Sample.load(path)
