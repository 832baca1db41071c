"""The forward model as a function to take differences of. It is edited as plain ONNX, apart from the compiler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from engine.backends.simulator import Simulator
from engine.backends.step import Arrays
from engine.backends.tensors import Array
from engine.formats.tensors import all_tensors
from engine.ir.graph import unique
from engine.ir.types import FLOAT, HALVES

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "softmax_precision")


class Reference:
    """`point` holds the value of each input, those that editing adds included."""

    def __init__(self, model: ModelProto, inputs: Arrays) -> None:
        self._model = ModelProto()
        self._model.CopyFrom(model)
        self._model.ir_version = max(model.ir_version, 4)
        self._graph = self._model.graph
        self._graph.ClearField("value_info")  # Often stale.
        self._producers = {name: node for node in self._graph.node for name in node.output}
        self._initializers = {tensor.name: tensor for tensor in self._graph.initializer}
        self._names = {*self._producers, *self._initializers, *inputs}
        self.point = dict(inputs)
        self._widened = False

    def program(self, outputs: Iterable[str]) -> Function:
        graph = self._graph
        for name in self.point.keys() & self._initializers.keys():
            self._initializers.pop(name).Clear()
        for position in reversed([i for i, tensor in enumerate(graph.initializer) if not tensor.name]):
            del graph.initializer[position]
        del graph.input[:], graph.output[:]
        graph.input.extend(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in self.point.items()
        )
        graph.output.extend(ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
        return Function(self._model, self.point)

    def pin(self, name: str, value: Array) -> None:
        """Hold a tensor at `value`, whatever it was computed from."""
        if name in self._producers:
            self._detach(name)
        self.point[name] = self._in_our_type(value)

    def gate(self, name: str, factor: Array) -> None:
        """Replace the node that makes `name` by its first input times `factor`."""
        source = self._producers[name].input[0]
        self._detach(name)
        self._add("Mul", [source, self._new_input(factor)], name)

    def handle(self, name: str, value: Array | None) -> tuple[str, Array]:
        """The input by which to move the tensor `name`, and the tensor's value. An activation needs `value`."""
        if name in self._initializers and name not in self.point:
            self.pin(name, numpy_helper.to_array(self._initializers[name]))
        if name in self.point:
            return name, self.point[name]
        assert value is not None
        shift = self._new_input(np.zeros_like(value))
        self._add("Add", [self._detach(name), shift], name)
        return shift, self._in_our_type(value)

    def widen(self) -> bool:
        """Compute in float32 what the model computes more coarsely. Returns whether there was any such part."""
        before, self._widened = self._model.SerializeToString(), True
        self.point = {name: self._in_our_type(array) for name, array in self.point.items()}
        for tensor in all_tensors(self._model):
            if tensor.data_type in HALVES:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
        for node in _all_nodes([self._graph.node, *(function.node for function in self._model.functions)]):
            for attribute in node.attribute:
                if attribute.name in _TYPE_ATTRIBUTES and attribute.i in HALVES:
                    attribute.i = FLOAT
                elif attribute.name == "accuracy_level" and attribute.i > 1:  # MatMulNBits rounds its activations.
                    attribute.i = 0
                elif attribute.HasField("g"):
                    _widen_ends(attribute.g)
        return self._model.SerializeToString() != before

    def _in_our_type(self, array: Array) -> Array:
        return array.astype(np.float32) if self._widened and array.dtype == np.float16 else array

    def _new_name(self) -> str:
        self._names.add(name := unique(f"reference_{len(self._names)}", self._names))
        return name

    def _new_input(self, value: Array) -> str:
        self.point[name := self._new_name()] = self._in_our_type(value)
        return name

    def _detach(self, name: str) -> str:
        """Free `name`: the node that made it now makes the returned tensor."""
        outputs = self._producers.pop(name).output
        outputs[list(outputs).index(name)] = other = self._new_name()
        return other

    def _add(self, op: str, inputs: Sequence[str], output: str) -> None:
        self._producers[output] = self._graph.node.add(op_type=op, input=inputs, output=[output])


class Function:
    def __init__(self, model: ModelProto, point: Arrays) -> None:
        self._run = Simulator().load(model)
        self.point = dict(point)

    def __call__(self, moved: Mapping[str, Array] | None = None) -> Arrays:
        return self._run({**self.point, **(moved or {})})


def _all_nodes(bodies: list[Iterable[NodeProto]]) -> Iterator[NodeProto]:
    for nodes in bodies:
        for node in nodes:
            yield node
            bodies += [attribute.g.node for attribute in node.attribute if attribute.HasField("g")]


def _widen_ends(graph: GraphProto) -> None:
    graph.ClearField("value_info")
    for entry in (*graph.input, *graph.output):
        if entry.type.tensor_type.elem_type in HALVES:
            entry.type.tensor_type.elem_type = FLOAT
