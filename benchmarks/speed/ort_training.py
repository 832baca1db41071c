"""onnxruntime-training, which needs older numpy and onnx, and so an environment and a process of its own."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper

from benchmarks.speed.timing import Timer
from benchmarks.speed.workload import Workload
from benchmarks.zoo import CACHE

WORKER = Path(__file__).with_name("ort_training_worker.py")
REQUIREMENTS = Path(__file__).parents[1] / "requirements-ort-training.txt"
# Its messages open with a source path and a C++ signature.
SOURCE_LOCATION = re.compile(r"/\S+:\d+ [^(]*(\([^)]*\)( const)?)?")


def own_environment() -> Path:
    """The interpreter of an environment that is made on first use."""
    folder = CACHE / "ort-training"
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-r", REQUIREMENTS], check=True, stdout=sys.stderr)
        (folder / "installed").touch()
    return python


@dataclass(frozen=True)
class OrtTraining:
    workload: Workload
    folder: Path
    worker: subprocess.Popen[str]

    @classmethod
    @contextmanager
    def start(cls, python: Path, workload: Workload) -> Iterator["OrtTraining"]:
        with TemporaryDirectory() as name:
            folder = Path(name)
            onnx.save(_adapted(workload), folder / "model.onnx")
            (folder / "weights.json").write_text(json.dumps(workload.sample.weights))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            with subprocess.Popen([python, WORKER, folder], text=True, **pipes) as worker:
                yield cls(workload, folder, worker)

    def compile(self) -> Timer:
        return partial(self._ask, "compile")

    def step(self) -> Timer:
        [seed] = self.workload.sample.seeds.values()
        np.savez(self.folder / "feeds.npz", seed=seed, **self.workload.feeds)
        self._ask("save_gradients")
        with np.load(self.folder / "gradients.npz") as gradients:
            self.workload.check(gradients)
        return partial(self._ask, "step")

    def _ask(self, command: str) -> float:
        print(command, file=self.worker.stdin, flush=True)
        line = self.worker.stdout.readline()
        if not line:
            raise RuntimeError(f"its process ended with status {self.worker.wait()}")
        answer = json.loads(line)
        if "error" in answer:
            raise RuntimeError(SOURCE_LOCATION.sub("", answer["error"]))
        return answer["seconds"]


def _adapted(workload: Workload) -> onnx.ModelProto:
    """The builder starts from a loss. `sum(output * seed)` has the gradients that the others compute."""
    model = onnx.load_from_string(workload.model)
    model.ir_version = min(model.ir_version, 9)
    graph = model.graph
    for node in graph.node:
        # Its rule for this operator reads both optional outputs, and fails without them.
        if node.op_type == "LayerNormalization" and len(node.output) == 1:
            node.output.extend([f"{node.output[0]}_mean", f"{node.output[0]}_inverse_deviation"])
    output = graph.output.pop()
    graph.input.append(helper.make_value_info("seed", output.type))
    graph.node.append(helper.make_node("Mul", [output.name, "seed"], ["seeded"], "seeded"))
    graph.node.append(helper.make_node("ReduceSum", ["seeded"], ["loss"], "loss", keepdims=0))
    graph.output.append(helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))
    return model
