"""Runs in onnxruntime-training's own environment: a command a line in, a JSON answer a line out.

The folder in the first argument holds `model.onnx` (with a scalar `loss`), `weights.json` and `feeds.npz`.
"""

import json
import sys
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi._pybind_state import GradientGraphBuilder, get_optimized_model


class Job:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = (folder / "model.onnx").read_bytes()
        self.weights = json.loads((folder / "weights.json").read_text())
        self.options = onnxruntime.SessionOptions()
        self.options.intra_op_num_threads = 1

    def compile(self) -> bytes:
        optimized = get_optimized_model(self.model, set(self.weights), self.options)
        builder = GradientGraphBuilder(optimized, {"loss"}, set(self.weights), "loss", self.options)
        builder.build()
        return builder.get_model()

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        return onnxruntime.InferenceSession(self.compile(), self.options)

    @cached_property
    def feeds(self) -> dict[str, np.ndarray]:
        with np.load(self.folder / "feeds.npz") as arrays:
            return {value.name: arrays[value.name] for value in self.session.get_inputs()}

    def step(self) -> list[np.ndarray]:
        return self.session.run([*(f"{name}_grad" for name in self.weights), "loss"], self.feeds)

    def save_gradients(self) -> None:
        np.savez(self.folder / "gradients.npz", **dict(zip(self.weights, self.step())))


def main() -> None:
    onnxruntime.set_default_logger_severity(4)
    job = Job(Path(sys.argv[1]))
    for command in sys.stdin:
        start = time.process_time()
        try:
            getattr(job, command.strip())()
            answer = {"seconds": time.process_time() - start}
        except Exception as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
