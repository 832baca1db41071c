"""Many clients while things die: `python -m benchmarks.soak [COUNT]`. Needs Linux, and nginx for part two.

Every reply must be, byte for byte, the one that an undisturbed server gives.
"""

import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from service.examples import DENSE_LAYER
from tests.servers import ROOT, Server, serving, wait_for
from tests.service.samples import FILES, dense, wire

CLIENTS = 32
Mix = list[tuple[dict[str, Any], bytes]]


def mixed_requests() -> Mix:
    """Good and bad requests, each with its right reply."""
    files = [*FILES.glob("accept/*"), *FILES.glob("refuse/*"), *FILES.parent.glob("exports/*_dynamo.onnx")]
    requests: list[dict[str, Any]] = [{"files": {"fwdGraph": path.read_bytes()}} for path in sorted(files)]
    requests += [
        {"json": {"fwdGraph": graph, "graphFormat": graph_format, "stitchStrategy": strategy}}
        for graph in (DENSE_LAYER, wire(dense()))
        for graph_format in ("json", "onnx", "text")
        for strategy in ("SafeAddFwdOutputs", "RecomputeMinimal", "RecomputeAllNonInputs", "Misspelt")
    ]
    with serving() as server, httpx.Client(base_url=server.url, timeout=60) as client:
        return [(request, client.post("/autodiff", **request).content) for request in requests]


def send(url: str, mix: Mix, count: int, before: Callable[[int], None]) -> Counter[str]:
    own = threading.local()

    def one(index: int) -> str:
        before(index)
        request, right = random.Random(index).choice(mix)
        if not hasattr(own, "client"):
            own.client = httpx.Client(base_url=url, timeout=120)
        response = own.client.post("/autodiff", **request)
        if response.status_code == 503 and "retry-after" in response.headers:
            return "retryable"
        return "right" if response.content == right and response.status_code < 500 else "wrong"

    with ThreadPoolExecutor(CLIENTS) as threads:
        return Counter(threads.map(one, range(count)))


def megabytes(pid: int) -> int:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
    return 0


def with_processes_killed(mix: Mix, count: int) -> bool:
    def disturb(index: int) -> None:
        if index % (count // 10) == count // 10 - 1:
            sizes = [megabytes(pid) for pid in (server.process.pid, *server.children())]
            print(f"  after {index + 1} requests, front and pool processes hold {sizes} MB")
        # The oldest process is spared, so that it would show a leak.
        if index % (count // 20) == count // 40:
            for pid in server.children()[1:]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    with serving(processes=2) as server:
        outcomes = send(server.url, mix, count, disturb)
    print("pool processes killed:", dict(outcomes))
    return not outcomes["wrong"]


@contextmanager
def nginx(replicas: list[Server]) -> Iterator[str]:
    """The shipped configuration, with these replicas in place of Docker's DNS."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    site = (ROOT / "examples" / "deploy" / "nginx.conf").read_text().replace("listen 8000", f"listen {address}")
    servers = "".join(rf"server {replica.url.removeprefix('http://')} \1" for replica in replicas)
    site = re.sub(r"server service:8000 resolve (.*;)", servers, re.sub("(?m)^resolver .*", "", site))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        top = "daemon off; pid pid; error_log log; events {}"
        Path(folder, "conf").write_text(f"{top} http {{ access_log off; {paths}\n{site} }}")
        with subprocess.Popen(["nginx", "-p", folder, "-e", "log", "-c", "conf"]) as proxy:
            try:
                wait_for(Path(folder, "pid").exists, seconds=10)
                yield f"http://{address}"
            finally:
                proxy.terminate()


def with_a_replica_stopped(mix: Mix, count: int, how: signal.Signals) -> bool:
    def disturb(index: int) -> None:
        if index == count // 2:
            first.process.send_signal(how)

    with serving() as first, serving() as second, nginx([first, second]) as url:
        outcomes = send(url, mix, count, disturb)
        shares = [replica.log.read_text().count('"/autodiff"') for replica in (first, second)]
    print(f"behind nginx, one of two replicas gets {how.name}: {dict(outcomes)}, shared as {shares}")
    return outcomes["right"] == count


def main(count: int = 10_000) -> None:
    mix = mixed_requests()
    passed = [with_processes_killed(mix, count)]
    passed += [with_a_replica_stopped(mix, count // 10, how) for how in (signal.SIGTERM, signal.SIGKILL)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
