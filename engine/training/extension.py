"""Adds inputs, nodes and outputs to a main graph, in the language of the gradient rules."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from onnx import helper, numpy_helper

from engine.build.builder import Builder
from engine.build.value import Value, named
from engine.ir.graph import Graph, unique
from engine.ir.model import Model
from engine.ir.types import Type


class Extension:
    def __init__(self, builder: Builder) -> None:
        self.graph = builder.forward
        self._builder = builder
        self.results: dict[str, str] = {}
        """The name that each kept value will have."""

    def input(self, name: str, known: Type, default: float | None = None) -> Value:
        """A new input. Its default, if any, has one element, which broadcasts."""
        name = self._claim(name, known)
        self.graph.inputs.append(name)
        self.graph.types[name] = known
        if default is not None:
            array = np.full((1,) * len(known.shape or ()), default, helper.tensor_dtype_to_np_dtype(known.dtype))
            self.graph.initializers[name] = numpy_helper.from_array(array, name)
        return named(name)

    def keep(self, value: Value, name: str) -> str:
        """Have the graph compute a new value, under that name or one like it."""
        if value.name not in self.results:
            self.results[value.name] = self._claim(name, value.type)
        return self.results[value.name]

    def _claim(self, name: str, known: Type) -> str:
        name = unique(name, self._builder.types)
        self._builder.types[name] = known
        return name


@contextmanager
def extending(model: Model, graph: Graph) -> Iterator[Extension]:
    with Builder(model, graph).active() as builder:
        yield (extension := Extension(builder))
        added = builder.close("", "function", list(extension.results))
    # Closing copies the constants that were read, which this graph has already.
    nodes = [node.renamed(extension.results) for node in added.nodes if node.outputs[0] not in graph.types]
    graph.nodes += nodes
    graph.types.update((name, builder.types[name]) for node in nodes for name in node.outputs)
