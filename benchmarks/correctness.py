"""python -m benchmarks.correctness: every weight's gradient against PyTorch's, as a Markdown table.

Each dynamic export is differentiated once under each of PopART's strategies, and run at several sizes.
"""

import argparse
import base64
import subprocess
import sys
from collections.abc import Callable, Iterator
from textwrap import shorten
from typing import Any

import numpy as np
import onnx
import orjson
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.speed.tables import markdown
from benchmarks.speed.workload import differentiate
from benchmarks.zoo import EXPORTERS, FAMILIES, Export
from benchmarks.zoo.architecture import Architecture, Input, padding_mask
from benchmarks.zoo.exporting import FURTHER
from benchmarks.zoo.twin import Twin
from tests.models.running import STRATEGIES, Pair, Session, session_options
from tests.models.samples import Sample
from tests.servers import serving

MINILM = "minilm"
MODELS = (*FAMILIES, MINILM, *FURTHER)
# Some of the runtime's kernels go wrong only with more than one.
THREADS = 2

Row = tuple[list[object], bool]


def compare(label: str, twin: Twin, samples: list[Sample], reply_for: Callable[[str], dict[str, Any]]) -> Row:
    """A row of the table, and whether it passes."""
    if twin.unmatched():
        return [label, f"no ONNX weight matches {twin.unmatched()}"], False
    cells, passed = [], True
    for strategy in STRATEGIES:
        try:
            pair = Pair(reply_for(strategy), lambda: session_options(THREADS))
            errors = [sample.errors(pair(sample.inputs, sample.seeds)) for sample in samples]
            error, name = max((error, name) for each in errors for name, error in each.items())
            cells.append(f"{error:.3f}" if error <= 1 else f"WRONG: {error:.3g} in {name}")
            passed &= error <= 1
        except Exception as failure:
            cells.append(f"FAILS: {shorten(repr(failure), 300)}")
            passed = False
    return [label, len(samples[0].gradients), len(samples), *cells], passed


def sizes(architecture: Architecture) -> Iterator[dict[str, int]]:
    """Several batch sizes, none of them the exported one, with the other dimensions changing too."""
    for batch, steps in ((1, 0), (3, 2), (6, -1)):
        dims = {name: size + steps * architecture.dim_step for name, size in architecture.dims.items()}
        yield {"batch": batch, **dims}


def faithful_sizes(model: onnx.ModelProto, twin: Twin) -> list[dict[str, int]]:
    """The sizes at which the export computes what PyTorch does: tracing can bake a size in."""
    session = Session(model, session_options())

    def agrees(dims: dict[str, int]) -> bool:
        inputs = twin.architecture.draw_inputs(**dims)
        expected = twin.module(*inputs.values()).detach().numpy()
        actual = session({name: value.numpy() for name, value in inputs.items()})[twin.output]
        return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-3, atol=1e-4)

    return [dims for dims in sizes(twin.architecture) if agrees(dims)]


def check_export(export: Export) -> Row:
    label = f"{export.name}, {export.exporter}"
    try:
        model, twin = export.model(), Twin.of(export)
        samples = [twin.sample(**dims) for dims in faithful_sizes(model, twin)]
        if not samples:
            raise ValueError("its output differs from PyTorch's")
    except Exception as failure:
        print(f"{label}: {shorten(str(failure), 300)}", file=sys.stderr)
        # Both exporters are known to manage the main families.
        return [label, "no working export"], export.name not in FAMILIES
    data = model.SerializeToString()
    return compare(label, twin, samples, lambda strategy: differentiate(data, stitchStrategy=strategy))


def check_minilm() -> Row:
    """The published file, posted as it is with curl."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    module = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    inputs = {
        # Fifty distinct tokens, so that most positions repeat another's.
        "input_ids": Input(("batch", "length"), lambda shape: torch.randint(2000, 2050, shape)),
        "attention_mask": padding_mask(),
        "token_type_ids": Input(("batch", "length"), lambda shape: torch.randint(0, 2, shape)),
    }
    twin = Twin(Architecture(module, inputs, {"length": 8}), onnx.load(path))
    samples = [twin.sample(batch=batch, length=length) for batch, length in ((1, 1), (1, 9), (3, 40), (32, 128))]

    with serving() as server:

        def post(strategy: str) -> dict[str, Any]:
            options = orjson.dumps({"stitchStrategy": strategy, "graphFormat": "onnx"}).decode()
            form = ["-F", f"fwdGraph=@{path}", "-F", f"options={options}"]
            curl = ["curl", "-sS", "--fail", "--noproxy", "*", *form, f"{server.url}/autodiff"]
            reply = orjson.loads(subprocess.run(curl, check=True, stdout=subprocess.PIPE).stdout)
            for part in ("fwdGraph", "bwdGraph"):
                reply[part] = onnx.load_from_string(base64.b64decode(reply[part]["data"]))
            return reply

        return compare("Xenova/all-MiniLM-L6-v2, as published", twin, samples, post)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.correctness", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    args = parser.parse_args()
    rows = []
    for name in args.models:
        print(f"checking {name}", file=sys.stderr)
        if name == MINILM:
            rows.append(check_minilm())
        else:
            rows += [check_export(Export(name, "tiny", exporter)) for exporter in args.exporters]
    print("The largest error of any gradient, as a share of its tolerance:\n")
    print(markdown(["model", "gradients", "sizes", *STRATEGIES], [cells for cells, _ in rows]))
    sys.exit(not all(passed for _, passed in rows))


if __name__ == "__main__":
    main()
