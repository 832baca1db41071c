"""Gives a graph with fixed sizes the element types that a device has."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from engine.ir.attributes import make_attributes, shared_attributes
from engine.ir.graph import Graph, Node, inputs_of, outputs_of
from engine.ir.inference import tensor_of
from engine.ir.model import Model
from engine.ir.types import FLOATS, dtype_name
from engine.passes.specialize.faults import Fault


@dataclass(frozen=True)
class NarrowTypes:
    device: str
    dtypes: Container[int]
    narrowed: Mapping[int, int]
    """What stands for each type that the device lacks."""
    size_operands: Mapping[str, Container[int]]
    """By operator: the constants that never reach the device, and that ONNX wants as int64."""
    index_outputs: Mapping[str, int]
    """By operator: the output that ONNX says is int64. A Cast follows it."""

    def __call__(self, model: Model, graph: Graph, faults: list[Fault]) -> Graph:
        self._check(model, graph, faults)
        types = {
            name: x._replace(dtype=self.narrowed[x.dtype]) if x.dtype in self.narrowed else x
            for name, x in graph.types.items()
        }
        wide: dict[str, str] = {}
        nodes = []
        for node in graph.nodes:
            operands, attributes, name = self.size_operands.get(node.op, ()), node.attributes, node.outputs[0]
            # One that is no constant depends on data, which is among the faults already.
            inputs = [
                wide.setdefault(x, next(model.names)) if at in operands and types[x].constant is not None else x
                for at, x in enumerate(node.inputs)
            ]
            if node.op == "Constant":
                tensor = attributes["value"] if "value" in attributes else tensor_of(graph.types[name])
                attributes = make_attributes(value=self._tensor(name, tensor, faults))
            for key in attributes.keys() & {"to", "dtype"}:
                attributes = shared_attributes(**attributes | {key: types[name].dtype})
            if node.op in self.index_outputs:
                index = node.outputs[self.index_outputs[node.op]]
                types[index] = graph.types[index]
            graphs = node.graphs and {key: self(model, inner, faults) for key, inner in node.graphs.items()}
            nodes.append(node.changed(inputs=tuple(inputs), attributes=attributes, graphs=graphs))
        # A constant may be data as well as a size, so the size is a copy.
        types |= {copy: graph.types[name] for name, copy in wide.items()}
        copies = [Node("Constant", (), (x,), make_attributes(value=tensor_of(types[x]))) for x in wide.values()]
        read = {*inputs_of(nodes), *graph.outputs}
        nodes = copies + [node for node in nodes if node.outputs[0] in read or node.outputs[0] not in wide]
        initializers = {name: self._tensor(name, tensor, faults) for name, tensor in graph.initializers.items()}
        types = {name: types[name] for name in ("", *graph.inputs, *initializers, *outputs_of(nodes))}
        return replace(graph, nodes=nodes, types=types, initializers=initializers)

    def _check(self, model: Model, graph: Graph, faults: list[Fault]) -> None:
        for dtype, name in {x.dtype: name for name, x in reversed(graph.types.items()) if x.dtype > 0}.items():
            lack = f"{self.device} has no {dtype_name(dtype)}"
            if dtype in self.narrowed and dtype in FLOATS:
                instead = dtype_name(self.narrowed[dtype])
                model.warnings.append(f"{lack[0].upper()}{lack[1:]}: such tensors are {instead} in these graphs.")
            elif dtype not in self.narrowed and dtype not in self.dtypes:
                faults.append(Fault("tensor", name, lack))

    def _tensor(self, name: str, tensor: TensorProto, faults: list[Fault]) -> TensorProto:
        if tensor.data_type not in self.narrowed:
            return tensor
        if tensor.data_location == TensorProto.EXTERNAL:
            reason = 'its type must be narrowed, but its bytes are external: set weights to "inputs"'
            faults.append(Fault("tensor", name, reason))
            return tensor
        array, dtype = numpy_helper.to_array(tensor), helper.tensor_dtype_to_np_dtype(self.narrowed[tensor.data_type])
        if dtype.kind == "f":  # A mask's lowest number must stay finite.
            array, most = array.astype(np.float64), np.finfo(dtype).max
            narrow = np.where(np.isinf(array), array, array.clip(-most, most)).astype(dtype)
        else:
            narrow = np.asarray(array.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)
            if ((narrow != array) & (abs(array.astype(float)) < 2.0**63)).any():  # The extremes stand for "no bound".
                faults.append(Fault("tensor", name, f"it holds a number beyond {dtype}"))
        return numpy_helper.from_array(narrow, tensor.name or None)
