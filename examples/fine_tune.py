"""python fine_tune.py STEP_FOLDER STATE.npz: trains with nothing but onnxruntime and numpy.

The model knows horizontal strokes from vertical ones. Here it learns falling ones from rising ones.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def strokes(rng, count):
    images, labels = np.zeros((count, 1, 12, 12), np.float32), rng.integers(2, size=count)
    for image, label, (row, column) in zip(images, labels, rng.integers(7, size=(count, 2))):
        image[0, row : row + 6, column : column + 6] = np.eye(6)[::-1] if label else np.eye(6)
    return images + rng.normal(0, 0.1, images.shape).astype(np.float32), labels


folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
info = json.loads((folder / "info.json").read_text())
onnxruntime.set_default_logger_severity(3)  # Or it remarks on each input that has a default.
step = onnxruntime.InferenceSession(folder / "step.onnx")
wanted = [info["lossOutput"], *(entry["output"] for entry in info["state"])]

state = {}  # At first the defaults: the model's weights, and a fresh optimizer.
for number in range(101):
    images, labels = strokes(rng, 32)
    loss, *values = step.run(wanted, {"image": images, info["targetInput"]: labels, **state})
    state = {entry["input"]: value for entry, value in zip(info["state"], values)}
    if number % 25 == 0:
        print(f"step {number:3}  loss {loss:.4f}")

np.savez(sys.argv[2], **state)
