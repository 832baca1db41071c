"""Weights that a loss graph describes and does not list, as ONNX's text has no short way to write a matrix."""

import zlib
from copy import copy
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from engine.errors import TooLarge, invalid_graph, quoted
from engine.ir.definitions import RANDOM
from engine.ir.nodes import FAULTS, explain
from engine.weights.conventions import PARAMETER

MOST_ELEMENTS = 2**28
"""Of the weights that a request has us make. Their first values travel in one message."""


def check_new_elements(count: int) -> None:
    if count > MOST_ELEMENTS:
        raise TooLarge("graph_too_large", f"New weights would hold {count:,} numbers. The limit is {MOST_ELEMENTS:,}.")


def with_first_values(source: ModelProto) -> ModelProto:
    """A ConstantOfShape, RandomNormal or RandomUniform whose result is named as a weight becomes an initializer."""
    graph, result, count = source.graph, copy(source), 0
    stored = {tensor.name: tensor for tensor in graph.initializer if not tensor.external_data}
    del result.graph.node[:]
    for node in graph.node:
        try:
            given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            if node.op_type == "Constant" and given.keys() & {"value", "value_ints"}:
                stored[node.output[0]] = given.get("value") or numpy_helper.from_array(np.array(given["value_ints"]))
            if (shape := _shape(node, given, stored)) is None:
                result.graph.node.append(node)
                continue
            check_new_elements(count := count + abs(prod(shape)))
            result.graph.initializer.append(numpy_helper.from_array(_values(node, given, shape), node.output[0]))
        except FAULTS as fault:
            raise invalid_graph(f"The loss graph's {quoted(node.output)} is not valid: {explain(fault)}") from fault
    return result


def _shape(node: NodeProto, given: dict[str, Any], stored: dict[str, TensorProto]) -> list[int] | None:
    if node.domain or len(node.output) != 1 or not PARAMETER.search(node.output[0]):
        return None
    if node.op_type == "ConstantOfShape" and node.input[0] in stored:
        return list(map(int, numpy_helper.to_array(stored[node.input[0]])))
    return list(given["shape"]) if node.op_type in RANDOM and not node.input else None


def _values(node: NodeProto, given: dict[str, Any], shape: list[int]) -> NDArray[Any]:
    if node.op_type == "ConstantOfShape":
        return np.full(shape, numpy_helper.to_array(given["value"]).reshape(()) if given else np.float32(0))
    random = np.random.default_rng(zlib.crc32(f"{node.output[0]} {given.get('seed')}".encode()))
    if node.op_type == "RandomNormal":
        drawn = random.normal(given.get("mean", 0), given.get("scale", 1), shape)
    else:
        drawn = random.uniform(given.get("low", 0), given.get("high", 1), shape)
    return drawn.astype(helper.tensor_dtype_to_np_dtype(given.get("dtype", TensorProto.FLOAT)))
