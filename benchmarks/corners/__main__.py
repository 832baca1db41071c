"""python -m benchmarks.corners [--sections ...]: prints the table of docs/benchmarks.md. It needs Linux.

Each size is four times the one before, so linear growth is a factor of 16 from the first to the last.
"""

import argparse
import base64
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import onnx

from benchmarks.corners import reading
from benchmarks.interfaces.models import decoder
from benchmarks.interfaces.ways import command, service_seconds
from benchmarks.large import peak_megabytes, save_inline
from benchmarks.speed.tables import figure, markdown
from benchmarks.speed.timing import timer
from engine.context import Context
from engine.jobs.autodiff import autodiff
from schemas.autodiff import AutodiffOptions
from tests.servers import serving
from tests.support.gradients import parse

Row = tuple[str, list[str]]
"""A title, and a cell for each measure."""


def row(title: str, units: list[str], measure: Callable[[int], tuple[float, ...]], sizes: list[int]) -> Row:
    columns = zip(units, zip(*map(measure, sizes)), strict=True)
    return title, [f"{unit}: {', '.join(map(figure, values))}" for unit, values in columns]


def functions() -> Iterator[Row]:
    def measure(depth: int) -> tuple[float, float]:
        header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
        bodies = ["b = Sin(a)", *(f"t = local.F{inner}(a)  b = local.F{inner}(t)" for inner in range(depth))]
        text = "\n".join(f"{header} F{level} (a) => (b) {{ {body} }}" for level, body in enumerate(bodies))
        with TemporaryDirectory() as folder:
            model = parse(f"g (float[3] x) => (float[3] y) {{ y = local.F{depth}(x) }}\n{text}")
            onnx.save(model, path := Path(folder, "nested.onnx"))
            return command("autodiff", path, "--out", folder), Path(folder, "info.json").stat().st_size / 1e6

    yield row("functions that expand to 4,096 operators", ["s", "MB of `info.json`"], measure, [12, 14, 16])


def recurrences() -> Iterator[Row]:
    # A new process for each, since peak memory never falls.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:

        def measure(read: str, looped: bool, steps: int) -> tuple[float, ...]:
            return pool.submit(reading.costs, read, looped, steps).result()[looped:]

        for read in reading.READS:
            looping = partial(measure, read, True)
            yield row(f"a Loop of 500 trips, {read}", ["ms to run", "MB"], looping, [500, 2000, 8000])
        for read in reading.READS:
            units = ["ms to compile", "ms to run", "MB"]
            yield row(f"100 unrolled steps, {read}", units, partial(measure, read, False), [100, 400, 1600])


def base64_upload() -> Iterator[Row]:
    def measure(layers: int) -> tuple[float, float]:
        with TemporaryDirectory() as folder, serving() as server:
            save_inline(path := Path(folder, "model.onnx"), layers)

            def body() -> Iterator[bytes]:
                yield b'{"weights": "inputs", "fwdGraph": {"format": "onnx", "data": "'
                with path.open("rb") as file:
                    yield from map(base64.b64encode, iter(partial(file.read, 3 << 18), b""))
                yield b'"}}'

            start = service_seconds(server)
            httpx.post(f"{server.url}/autodiff", content=body(), timeout=600).raise_for_status()
            return service_seconds(server) - start, sum(map(peak_megabytes, server.children()))

    yield row("64 MiB of weights as base64 in JSON", ["s", "MB with the mapped body"], measure, [1, 4, 16])


class _Counting(Context):
    stages: Counter[str]

    def stage(self, name: str) -> AbstractContextManager[None]:
        self.stages[name] += 1
        return super().stage(name)


def verification() -> Iterator[Row]:
    def measure(layers: int) -> tuple[float, float]:
        options = AutodiffOptions.model_validate({"gradsRequired": ["layers.0.*"], "verify": {}})
        (context := _Counting()).stages = Counter()
        return timer(partial(autodiff, decoder(layers, 32), options, context))(), context.stages["sweep"]

    measure(1)
    yield row("`verify` of 3 layers", ["s", "compilations"], measure, [3, 12, 48])


SECTIONS = {"functions": functions, "reading": recurrences, "base64": base64_upload, "verify": verification}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", default=list(SECTIONS), choices=SECTIONS)
    rows = [entry for section in parser.parse_args().sections for entry in SECTIONS[section]()]
    print(markdown(["corner", "at 1, 4 and 16 times that size"], [[title, "; ".join(cells)] for title, cells in rows]))


if __name__ == "__main__":
    main()
