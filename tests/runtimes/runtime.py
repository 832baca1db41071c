"""A runtime as a function from a model and its inputs to its outputs."""

import json
import re
import select
import shutil
import subprocess
import sys
from contextlib import suppress
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.runtimes.host import pack, unpack

HERE = Path(__file__).parent
PACKAGES = {"onnxruntime": "onnxruntime", "web": None, "openvino": "openvino", "tract": "tract", "mnn": "MNN"}
PATIENCE = 300
"""Seconds to wait for a host that does not end by itself. It is long, so that a busy machine changes no verdict."""
NOISE = re.compile(r"Exception from \S+|failed at src\S+|Stack backtrace:.*", re.DOTALL)


class RunFailed(Exception):
    """The runtime refused the model, crashed or hung."""


def is_installed(name):
    if name != "web":
        return find_spec(PACKAGES[name]) is not None
    return bool(shutil.which("node")) and (HERE.parents[1] / "examples/browser/node_modules/onnxruntime-web").exists()


class Runtime:
    """Its process starts on first use, and again after a crash. With a `cache` folder, no run is made twice."""

    def __init__(self, name, cache=None):
        self.name, self.cache = name, cache
        self.process = None
        self._folder = TemporaryDirectory()

    def close(self):
        self._stop()
        self._folder.cleanup()

    def __call__(self, model, arrays):
        """The outputs by name. Arrays that the model does not take are ignored."""
        graph = model.graph
        defaults = {tensor.name for tensor in graph.initializer}
        request = {
            "inputs": [(entry.name, pack(arrays[entry.name])) for entry in graph.input if entry.name not in defaults],
            "outputs": [entry.name for entry in graph.output],
        }
        answer = json.loads(self._remembered(model.SerializeToString(), request))
        if "error" in answer or len(answer["outputs"]) != len(graph.output):
            raise RunFailed(" ".join(NOISE.sub("", answer.get("error", "outputs are missing")).split()))
        return dict(zip(request["outputs"], map(unpack, answer["outputs"])))

    def _remembered(self, model, request):
        if not self.cache:
            return self._ask(model, request)
        path = self.cache / f"{self.name}-{sha256(model + json.dumps(request).encode()).hexdigest()}"
        if not path.exists():
            path.write_text(self._ask(model, request))
        return path.read_text()

    def _ask(self, model, request):
        path = Path(self._folder.name) / "model.onnx"
        path.write_bytes(model)
        process = self.process = self.process or self._start()
        try:
            print(json.dumps(request | {"model": str(path)}), file=process.stdin, flush=True)
        except BrokenPipeError:  # It crashed after its last answer.
            self._stop()
            return self._ask(model, request)
        if select.select([process.stdout], [], [], PATIENCE)[0] and (line := process.stdout.readline()):
            return line
        self._stop()
        return json.dumps({"error": "the runtime crashed or hung"})

    def _start(self):
        command = ["node", HERE / "host.mjs"] if self.name == "web" else [sys.executable, HERE / "host.py", self.name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(command, text=True, cwd=self._folder.name, **pipes)

    def _stop(self):
        if self.process:
            self.process.kill()
            with suppress(BrokenPipeError):
                self.process.communicate()
            self.process = None
