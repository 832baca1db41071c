"""The ways to ask for a job. Each gives the CPU time that gradstitch spends, so a client's own does not count."""

import compileall
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import onnx
import orjson

from benchmarks.interfaces.jobs import Request
from engine.formats import encode
from engine.formats.files import ModelFile
from engine.jobs.stages import collector_paused
from service.jobs import new_context
from service.settings import Settings
from service.validation import validate
from tests.servers import GRADSTITCH, ROOT, Server, environment

FORMATS = ("onnx", "json", "text")
"""The request and the reply are JSON, with graphs in that format."""
ACCEPTS = {"multipart": "multipart/form-data", "zip": "application/zip"}
"""The request is multipart, and accepts that type."""


def in_process(request: Request, path: Path) -> float:
    """From the parsed model to the graphs in memory."""
    options, source = validate(request.job.options, request.fields), ModelFile(path)
    if wanted := request.job.weights_read(options):
        source.load_weights(wanted)
    with collector_paused():
        start = time.process_time()
        request.job.run([source.model], options, new_context(Settings(), source.data))
        return time.process_time() - start


def over_http(request: Request, path: Path, server: Server, form: str) -> float:
    fields = request.fields
    if form in FORMATS and "graph_format" in request.job.options.model_fields:
        fields = fields | {"graphFormat": form}
    with path.open("rb") as file:
        if form in FORMATS:
            sent = {"content": [b'{"fwdGraph":', *_as_json(path, form), *_members(fields), b"}"]}
        else:
            sent = {"files": {"options": (None, orjson.dumps(fields)), "fwdGraph": file}}
        headers = {"Accept": ACCEPTS.get(form, "application/json")}
        start = service_seconds(server)
        with httpx.stream("POST", server.url + request.job.path, headers=headers, timeout=600, **sent) as response:
            if not response.is_success:
                raise RuntimeError(response.read().decode())
            for _ in response.iter_raw():
                pass
    return service_seconds(server) - start


def _members(fields: dict[str, object]) -> list[bytes]:
    return [b",", orjson.dumps(fields)[1:-1]] if fields else []


@lru_cache(maxsize=len(FORMATS))
def _as_json(path: Path, form: str) -> list[bytes]:
    whole = orjson.dumps(encode(onnx.load(path), form))
    return [whole[at : at + 2**20] for at in range(0, len(whole), 2**20)]


def service_seconds(server: Server) -> float:
    """Of its processes, with those that it has replaced. Linux numbers a process's CPU clock after its id."""
    front = server.process.pid
    ended = Path(f"/proc/{front}/stat").read_text().rpartition(")")[2].split()[13:15]
    living = (time.clock_gettime(~pid << 3 | 2) for pid in (front, *server.children()))
    return sum(map(int, ended)) / os.sysconf("SC_CLK_TCK") + sum(living)


def by_command(request: Request, path: Path) -> float:
    with _output(request) as out:
        return command(request.job.command, path, *request.options.split(), *out)


@contextmanager
def _output(request: Request) -> Iterator[list[str]]:
    with TemporaryDirectory() as folder:
        yield [] if request.job.command == "inspect" else ["--out", folder]


@cache
def _compile_sources() -> None:
    """As installing does. Python may have been told not to keep its bytecode."""
    for package in ("engine", "schemas", "service"):
        compileall.compile_dir(ROOT / package, quiet=1)


def command(*arguments: str | Path) -> float:
    _compile_sources()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([*GRADSTITCH, *arguments], env=environment(), text=True, **quiet) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(errors)
    return usage.ru_utime + usage.ru_stime
