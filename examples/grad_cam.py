"""python grad_cam.py JOINT.onnx: shows where in an image a classifier finds each class.

Grad-CAM weights each feature map by its mean gradient, so the gradient wanted is an activation's.
"""

import sys

import numpy as np
import onnx
import onnxruntime

model = onnx.load(sys.argv[1])
model.graph.output.add(name="features")
session = onnxruntime.InferenceSession(model.SerializeToString())

image = np.zeros((1, 1, 12, 12), np.float32)
image[0, 0, 2, 1:7] = image[0, 0, 5:11, 9] = 1

for label, seed in zip(("horizontal", "vertical"), np.eye(2, dtype=np.float32)):
    feeds = {"image": image, "Gradient___logits": seed[None]}
    [features], [gradient] = session.run(["features", "Gradient___features"], feeds)
    heat = np.maximum(0, np.tensordot(gradient.mean(axis=(1, 2)), features, axes=1))
    print(label)
    for row in heat / heat.max():
        print(" ".join(".:+#"[round(3 * value)] for value in row))
