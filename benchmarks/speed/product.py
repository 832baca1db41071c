"""The product as a user meets it: a server and a command line. Times here are wall-clock."""

import base64
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import orjson

from benchmarks.speed.timing import Timer, timer
from tests.servers import gradstitch, serving


@contextmanager
def connection() -> Iterator[httpx.Client]:
    with serving() as server, httpx.Client(base_url=server.url, timeout=300) as client:
        yield client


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
    return timer(lambda: gradstitch(*arguments).check_returncode(), time.perf_counter)
