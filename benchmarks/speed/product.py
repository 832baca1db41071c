"""The installed product as a user meets it: a server and a command line. Times here are wall-clock."""

import base64
import subprocess
import time
from pathlib import Path
from typing import Any

import httpx
import orjson

from benchmarks.speed.timing import Timer, timer


def round_trip(client: httpx.Client, model: bytes, **options: Any) -> Timer:
    """From the model's bytes to a parsed reply, with `onnx` graphs decoded."""

    def post() -> list[Any]:
        body = orjson.dumps({"fwdGraph": {"format": "onnx", "data": base64.b64encode(model).decode()}, **options})
        response = client.post("/autodiff", content=body, headers={"Content-Type": "application/json"})
        reply = orjson.loads(response.raise_for_status().content)
        graphs = reply["fwdGraph"], reply["bwdGraph"]
        return [base64.b64decode(graph["data"]) if graph["format"] == "onnx" else graph for graph in graphs]

    return timer(post, time.perf_counter)


def command(*arguments: str | Path) -> Timer:
    return timer(lambda: subprocess.run(arguments, check=True, capture_output=True), time.perf_counter)
