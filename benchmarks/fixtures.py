"""python -m benchmarks.fixtures: writes the tiny exports and PyTorch's gradients that tests/models reads."""

from pathlib import Path

import numpy as np
import onnx

from benchmarks.zoo import EXPORTERS, FAMILIES, Export
from benchmarks.zoo.twin import Twin

FOLDER = Path(__file__).parents[1] / "tests" / "models" / "exports"


def write(export: Export) -> None:
    twin = Twin.of(export)
    # Not the exported sizes, so that a size taken for fixed shows.
    sample = twin.sample(batch=2, **{name: size + 2 for name, size in twin.architecture.dims.items()})
    if twin.unmatched():
        raise ValueError(f"{export} has no weight for {twin.unmatched()}")
    stem = FOLDER / f"{export.name}_{export.exporter}"
    onnx.save(export.model(), stem.with_suffix(".onnx"))
    np.savez_compressed(stem.with_suffix(".npz"), **sample.arrays())


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in FAMILIES:
        for exporter in EXPORTERS:
            write(Export(name, "tiny", exporter))
