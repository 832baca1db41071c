"""What PopART refuses to load, restated from its source. It shares no code with the IPU target."""

from pathlib import Path

import onnx
from onnx import TensorProto, helper

from tests.support.gradients import run

OPERATORS = set((Path(__file__).parents[1] / "cases" / "popart-ops.txt").read_text().split())
RESERVED = ("Gradient___", "UpdatedVar___", "Accum___", "Step___", "Index___", "Init___", "lossScaling_")
DATA = {TensorProto.DataType.Value(name) for name in "BOOL FLOAT FLOAT16 INT8 INT16 INT32 UINT8 UINT16 UINT32".split()}
READ_ON_LOADING = {
    "Clip": (1, 2),
    "CumSum": (1,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1, 2),
    "Reshape": (1,),
    "Slice": (1, 2, 3),
    "Tile": (1,),
    "TopK": (1,),
}
UNSUPPORTED_ATTRIBUTES = {
    "AveragePool": ("ceil_mode", "count_include_pad"),
    "ConvTranspose": ("dilations", "output_shape"),
    "MaxPool": ("ceil_mode", "storage_order"),
}


def violations(model):
    """A sentence for each thing in the model that PopART would not load, or would get wrong."""
    found = []
    if [(entry.domain, entry.version) for entry in model.opset_import] != [("", 11)]:
        found.append("the one opset is not 11")
    if model.ir_version > 6 or model.functions:
        found.append("it is newer than ONNX 1.6")
    if found:
        return found
    onnx.checker.check_model(model, full_check=True)
    return list(_in_graph(onnx.shape_inference.infer_shapes(model, strict_mode=True).graph))


def run_as_popart(model, feeds):
    """The outputs. PopART reads indices as unsigned, so none may turn out negative."""
    watched = onnx.load_from_string(model.SerializeToString())
    indices = {node.input[1] for node in model.graph.node if node.op_type in ("Gather", "ScatterElements")}
    watched.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in indices - {y.name for y in model.graph.output}
    )
    values = run(watched, feeds, optimize=False)
    assert all((values[name] >= 0).all() for name in indices)
    return values


def _in_graph(graph):
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    as_data = {output.name for output in graph.output}
    for node in graph.node:
        op, loaded = node.op_type, READ_ON_LOADING.get(node.op_type, ())
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        # PopART's ArgMax and TopK give int32 where ONNX says int64, so only a Cast may read the indices.
        as_data.update(name for at, name in enumerate(node.input) if at not in loaded and op != "Cast")
        if op not in OPERATORS or node.domain:
            yield f"no operator {op}"
        if any(node.input[at] not in constants for at in loaded if at < len(node.input)):
            yield f"{op} needs a constant"
        if any(attributes.get(name) for name in UNSUPPORTED_ATTRIBUTES.get(op, ())) or "auto_pad" in attributes:
            yield f"{op} has an attribute that is not supported"
        if (op == "MaxPool" and node.output[1:]) or (op == "Slice" and node.input[4:]):
            yield f"{op} has no indices or steps"
        if min([attributes.get("axis", 0), *attributes.get("axes", ())]) < 0:
            yield f"{op} has a negative axis"
        for value in attributes.values():
            if isinstance(value, onnx.GraphProto):
                yield from _in_graph(value)
    as_data.update(entry.name for entry in (*graph.input, *graph.initializer))
    dtypes = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for entry in (*graph.input, *graph.value_info, *graph.output):
        tensor = entry.type.tensor_type
        dtypes[entry.name] = tensor.elem_type
        if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            yield f"{entry.name} has no fixed shape"
    for name, dtype in dtypes.items():
        if name in as_data and dtype not in DATA:
            yield f"{name} is {TensorProto.DataType.Name(dtype)}"
        if any(prefix in name for prefix in RESERVED):
            yield f"{name} clashes with a reserved prefix"
