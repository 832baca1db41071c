"""Builds the zoo's models and exports them."""

import io
import warnings

import onnx
import torch

from benchmarks.zoo import Export, Size, families, further, handwritten
from benchmarks.zoo.architecture import Architecture, Positional, randomize

FURTHER = further.BUILDERS | handwritten.BUILDERS
OUTPUT = "output"
# One exporter writes Gelu as an operator and the other spells it out, so both forms are covered.
OPSETS = {"dynamo": 20, "torchscript": 17}


def build(name: str, size: Size) -> Architecture:
    torch.manual_seed(0)
    architecture = FURTHER[name]() if name in FURTHER else families.BUILDERS[name](size == "tiny")
    randomize(architecture)
    return architecture


def export(spec: Export) -> onnx.ModelProto:
    architecture = build(spec.name, spec.size)
    module, example = Positional(architecture), tuple(architecture.draw_inputs().values())
    open_axes = {
        name: {axis: dim for axis, dim in enumerate(value.shape) if isinstance(dim, str) and spec.dynamic}
        for name, value in architecture.inputs.items()
    }
    settings = {
        "input_names": list(architecture.inputs),
        "output_names": [OUTPUT],
        "opset_version": OPSETS[spec.exporter],
        "optimize" if spec.exporter == "dynamo" else "do_constant_folding": architecture.fold,
    }
    with warnings.catch_warnings(action="ignore"):
        if spec.exporter == "dynamo":
            shapes = (tuple(open_axes.values()),) if spec.dynamic else None
            program = torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False, **settings)
            model = program.model_proto
        else:
            file = io.BytesIO()
            axes = {**open_axes, OUTPUT: {0: "batch"}} if spec.dynamic else None
            torch.onnx.export(module, example, file, dynamo=False, dynamic_axes=axes, **settings)
            model = onnx.load_from_string(file.getvalue())
    _drop_provenance(model.graph)
    return model


def _drop_provenance(graph: onnx.GraphProto) -> None:
    """Stack traces name the exporting machine's paths, and would make file sizes depend on them."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
