"""Time and memory on large models: `python -m benchmarks.large`. Needs Linux, curl and 8 GB of disk."""

import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from engine.formats import tensors
from tests.servers import GRADSTITCH, environment, serving

WIDTH = 4096
LAYER_BYTES = WIDTH * WIDTH * 4


def chain(layers: int) -> onnx.ModelProto:
    """Dense layers, whose weights have no bytes yet."""
    nodes, weights = [], []
    for layer in range(layers):
        weights.append(TensorProto(name=f"w{layer}", dims=[WIDTH, WIDTH], data_type=TensorProto.FLOAT))
        nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"h{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"h{layer}"], [f"x{layer + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["batch", WIDTH]) for i in (0, layers))
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def save_external(path: Path, layers: int) -> None:
    """The data file is sparse, so it takes no disk."""
    model = chain(layers)
    for layer, weight in enumerate(model.graph.initializer):
        tensors.point_to(weight, f"{path.name}.data", layer * LAYER_BYTES, LAYER_BYTES)
    path.write_bytes(model.SerializeToString())
    with Path(f"{path}.data").open("wb") as data:
        data.truncate(layers * LAYER_BYTES)


def save_inline(path: Path, layers: int) -> None:
    model = chain(layers)
    for layer, weight in enumerate(model.graph.initializer):
        weight.raw_data = np.random.default_rng(layer).bytes(LAYER_BYTES)
    path.write_bytes(model.SerializeToString())


def peak_megabytes(pid: int) -> int:
    """Resident memory, mapped files included."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10


def command(title: str, *arguments: str | Path) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([*GRADSTITCH, "autodiff", *arguments], env=environment(), stdout=subprocess.PIPE)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{title} failed")
    print(f"| {title} | {time.perf_counter() - start:.1f} | {usage.ru_maxrss >> 10} |")


def upload(title: str, *arguments: str) -> None:
    with serving() as server:
        curl = ["curl", "-fsS", "-o", os.devnull, "-w", "%{time_total} %header{server-timing}", *arguments]
        total, timing = subprocess.check_output([*curl, f"{server.url}/autodiff"], text=True).split(" ", 1)
        transfer = float(re.findall(r"upload;dur=([\d.]+)", timing)[0]) / 1000
        peak = sum(peak_megabytes(pid) for pid in (server.process.pid, *server.children()))
    seconds = f"{float(total):.1f}, of which upload {transfer:.1f}"
    print(f"| {title} | {seconds} | {peak} |")


def main() -> None:
    print("| case | seconds | peak memory, MB |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        huge, medium, inline, out = (folder / name for name in ("7b.onnx", "2g.onnx", "1g.onnx", "out"))
        save_external(huge, 418)
        command("7B parameters, into the model's folder", huge, "--out", folder)
        command("7B parameters, `--weights inputs`", huge, "--out", out, "--weights", "inputs")
        with serving() as server:
            command("7B parameters, `--url`", huge, "--out", folder, "--url", server.url)
        save_external(medium, 40)
        command("2.5 GiB of external data, copied", medium, "--out", out)

        save_inline(inline, 16)
        model = ["-F", f"fwdGraph=@{inline}"]
        for options in '{"weights": "inputs"}', '{"graphFormat": "onnx"}', '{"graphFormat": "json"}':
            upload(f"1 GiB upload, `{options}`", *model, "-F", f"options={options}")
        for form in "application/zip", "multipart/form-data":
            upload(f"1 GiB upload, `Accept: {form}`", *model, "-H", f"Accept: {form}")


if __name__ == "__main__":
    main()
