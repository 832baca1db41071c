"""Which initializers are weights, and which others a backward graph receives rather than copies."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from math import prod

from onnx import NodeProto, TensorProto

from engine.formats.tensors import SMALL_BYTES, byte_size
from engine.ir.definitions import COPYING, DEFINITIONS, LAYER
from engine.ir.graph import Graph, inputs_of, nodes_with
from engine.ir.types import FLOATS

MADE_UP_NAME = re.compile(
    r"(val|_v|_val|const|const_fold_opt_|scalar_tensor)_\d+|onnx::\w+|ortshared_\w+|\w+_default(_\d+)?|.*Constant(_\d+)?_output_0"
)
"""What exporters and optimizers call the constants that they add."""


def classify(
    initializers: Iterable[TensorProto],
    nodes: Collection[NodeProto],
    required: Collection[str],
    overridable: Collection[str],
) -> tuple[list[str], list[str]]:
    """The weights, and all the initializers that count as inputs."""
    tensors = [(tensor.name, tensor.data_type, tensor.dims[:], tensor) for tensor in initializers]
    short = {name for name, dtype, dims, _ in tensors if dtype in FLOATS and len(dims) < 2 and prod(dims) <= 16}
    numbers = {
        name for name, _, dims, _ in tensors if name in short and prod(dims) == 1 and MADE_UP_NAME.fullmatch(name)
    }
    if any(dims and name in numbers for name, _, dims, _ in tensors):
        # The bias of a layer with one output has one element too.
        numbers.difference_update(*(node.input[1:] for node in nodes if node.op_type in LAYER))
    settings = _only_settings(nodes, undecided) if (undecided := short.difference(numbers, required)) else set()
    # At accuracy_level 4, ONNX Runtime's MatMulNBits is wrong for a constant weight whose scales are fed.
    has_bytes = any(dtype == TensorProto.UINT8 for _, dtype, _, _ in tensors)
    packed = {name for node in nodes if node.op_type == "MatMulNBits" for name in node.input[1:2]} if has_bytes else ()
    weights, passed = [], []
    for name, dtype, _, tensor in tensors:
        if dtype in FLOATS and (name in required or not (name in numbers or name in settings)):
            weights.append(name)
            passed.append(name)
        elif name in overridable or name in packed or is_bulky(tensor):
            passed.append(name)
    return weights, passed


def with_weights_as_inputs(graph: Graph, but: Collection[str] = ()) -> Graph:
    """So that no weight bytes come back, a quantized base's included."""
    products = (node for member in graph.family() for node in nodes_with({"com.microsoft::MatMulNBits"}, member.nodes))
    # However small it is, a packed weight must be fed if its scales are: see `classify`.
    packed = [node.inputs[1] for node in products if node.attributes.get("accuracy_level") == 4]
    weights, kept = {*graph.weights, *packed}, set(but)
    large = [name for name, tensor in graph.initializers.items() if name in weights or is_bulky(tensor)]
    return graph.taking([name for name in large if name not in kept])


def without_unread_initializers(graph: Graph) -> Graph:
    read = {*inputs_of(graph.nodes), *graph.outputs}
    initializers = {name: tensor for name, tensor in graph.initializers.items() if name in read}
    passed = {name: None for name in graph.passed if name in read}
    return replace(graph, initializers=initializers, passed=passed, weights=[x for x in graph.weights if x in read])


def is_bulky(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL or byte_size(tensor) > SMALL_BYTES


def _only_settings(nodes: Collection[NodeProto], candidates: set[str]) -> set[str]:
    # A converter to float16 casts them back, by nodes that it puts after their readers.
    origins, configured, others = {name: name for name in candidates}, [], []
    for node in nodes:
        op = node.op_type
        if op in COPYING and len(node.input) == len(node.output) == 1 and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
            continue
        others.append(node)
        if DEFINITIONS[op].settings:
            configured.append(node)

    def read_by(readers: list[NodeProto], *, as_setting: bool) -> set[str]:
        return {origins[name] for node in readers for name in _inputs(node, as_setting=as_setting) if name in origins}

    settings = read_by(configured, as_setting=True)
    return settings and settings - read_by(others, as_setting=False)


def _inputs(node: NodeProto, *, as_setting: bool) -> Iterable[str]:
    positions = DEFINITIONS[node.op_type].settings
    return [name for position, name in enumerate(node.input) if (position in positions) == as_setting]
