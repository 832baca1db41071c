"""A model's twin in another float type."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

TYPE_ATTRIBUTES = ("to", "dtype", "softmax_precision")


def retyped(model, old, new):
    """`model` with every tensor of the numpy type `old` made one of `new`."""
    before, after = (helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in (old, new))

    def convert(tensor):
        if tensor.data_type == before:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(new), tensor.name))

    def visit(graph):
        for entry in (*graph.input, *graph.output, *graph.value_info):
            if entry.type.tensor_type.elem_type == before:
                entry.type.tensor_type.elem_type = after
        for tensor in graph.initializer:
            convert(tensor)
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            convert(attribute.t)
            visit(attribute.g)
            if attribute.name in TYPE_ATTRIBUTES and attribute.i == before:
                attribute.i = after

    twin = onnx.load_from_string(model.SerializeToString())
    visit(twin.graph)
    return twin
