"""The operators whose decomposition is the function body that ONNX defines them by."""

from typing import Any

from onnx import FunctionProto, NodeProto, TypeProto

from engine.build.builder import current
from engine.build.control import inline
from engine.build.value import Value
from engine.errors import CannotDifferentiate, GradstitchError
from engine.ir.definitions import ATTENDING, CHANNELS_FIRST, CHANNELS_LAST, EVERY
from engine.ir.graph import Graph, Node
from engine.ir.read import read_definition
from engine.ir.schema import schema_of
from engine.ir.types import ABSENT, Type, type_to_proto
from engine.ops.define import define


def as_defined(*inputs: Value | None, node: Node) -> list[Value | None]:
    builder = current()
    types = tuple(ABSENT if x is None else x.type for x in inputs)
    key = (node.op, node.attributes, types, tuple(map(bool, node.outputs)))
    graph: Any = builder.shared(key, lambda: _definition(node, types))
    results = dict(zip(graph.outputs, inline(graph, [*inputs, *[None] * len(graph.inputs)][: len(graph.inputs)])))
    return [results.get(name) for name in graph.source.output]


def _definition(node: Node, types: tuple[Type, ...]) -> Graph:
    model = current().model
    schema: Any = schema_of(node.op, model.opsets)
    fixed, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    version = max((v for v in (*fixed, *dependent) if v <= model.opset), default=None)
    if version is None:
        raise CannotDifferentiate(f"ONNX defines it in simpler operators only from opset {min(*fixed, *dependent, 99)}")
    if version in dependent:
        call = NodeProto(op_type=node.op, input=node.inputs, output=node.outputs, attribute=node.attributes.protos)
        protos = [
            TypeProto() if static_type is ABSENT else type_to_proto(static_type, lambda _: "") for static_type in types
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), [proto.SerializeToString() for proto in protos]
        )
    else:
        body = schema.get_function_with_opset_version(version)
    function = FunctionProto.FromString(body)
    if not function.node:
        raise CannotDifferentiate("ONNX has no definition of it for these inputs")
    defaults = [entry.default_value for entry in schema.attributes.values() if entry.default_value.name]
    try:
        return read_definition(model, function, [*defaults, *node.attributes.protos], types)
    except GradstitchError as error:
        raise CannotDifferentiate(f"ONNX's definition of it does not hold here: {error}") from error


define("SwiGLU GeGLU", wrt=EVERY, decomposition=as_defined)
define("CausalConvWithState", CHANNELS_FIRST, wrt=EVERY, decomposition=as_defined)
define("LinearAttention", ATTENDING, wrt=EVERY, decomposition=as_defined)
define("GroupedMatMul", CHANNELS_LAST, wrt=(0, 1, 3), decomposition=as_defined)
