"""Requests for /execute, and their replies as arrays."""

import base64

import numpy as np

from tests.support.gradients import parse

EMBEDDING = """main (int64[n] ids, float[n, 2] x) => (float[n, 2] y)
    <float[3, 2] table = {0.1, 0.2, 0.3, 0.4, 0.5, 0.6}> {
    rows = Gather(table, ids)  h = Mul(rows, x)  y = Tanh(h) }"""
FEEDS = {"inputs": {"ids": [2, 0, -1], "x": [[1, 2], [3, 4], [-1, 0.5]]}, "grads": {"y": [[1, 1], [2, 2], [1, -1]]}}


def wire(model):
    model = parse(model) if isinstance(model, str) else model
    return {"format": "onnx", "data": base64.b64encode(model.SerializeToString()).decode()}


def packed(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def execute(client, model=EMBEDDING, **fields):
    return client.post("/execute", json={"fwdGraph": wire(model), **(FEEDS if model is EMBEDDING else {}), **fields})


def arrays(response, part):
    assert response.status_code == 200, response.text
    return {name: _array(**tensor) for name, tensor in response.json()[part].items()}


def _array(dtype, shape, **content):
    if "data" in content:
        return np.array([float(x) if isinstance(x, str) else x for x in content["data"]], dtype).reshape(shape)
    return np.frombuffer(base64.b64decode(content["base64"]), dtype).reshape(shape)


def problem(response):
    return response.status_code, response.json()["code"]
