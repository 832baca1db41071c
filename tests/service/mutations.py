"""Seeded damage to valid models, in each of the three formats."""

import base64
import random
import re

import onnx
from onnx import helper

from engine.formats import encode
from tests.service.samples import FILES, dense

NUMBERS = [0, 1, -1, 2, 3, -7, 17, 99, 2**31, 2**62, -(2**63)]
OPERATORS = [
    "Add",
    "MatMul",
    "Reshape",
    "Conv",
    "Concat",
    "Softmax",
    "Gather",
    "If",
    "Split",
    "Constant",
    "?",
]

CALLS = """<ir_version: 10, opset_import: ["" : 21, "local" : 1]>
main (float[n, 4] x, bool c, int64 k) => (float[n, 4] y) <float[4] w = {1, 2, 3, 4}> {
  a = local.scale <by = 2.0> (x, w)
  b = If (c) <then_branch = yes () => (float[n, 4] p) { p = Softmax <axis = 1> (a) },
              else_branch = no () => (float[n, 4] q) { q = Mul(a, x) }>
  y = Loop (k, c, b) <body = step (int64 i, bool go, float[n, 4] s) => (bool more, float[n, 4] t) {
    more = Identity(go)  t = Mul(s, w) }>
}
<domain: "local", opset_import: ["" : 21]>
scale <by> (u, v) => (r) { m = Mul(u, v)  r = LeakyRelu <alpha: float = @by> (m) }"""


def originals():
    exports = ["energy_scatter_dynamo", "lstm_dynamo", "tied_dedup_dynamo", "train_bn_legacy", "unet_dynhw"]
    loaded = [onnx.load(FILES.parent / "exports" / f"{name}.onnx") for name in exports]
    return [dense(), onnx.parser.parse_model(CALLS), *loaded]


def mutations(count, seed=0):
    """Wire graphs, damaged as bytes, as text, as JSON or as a graph."""
    models = originals()
    for index in range(count):
        chance = random.Random(f"{seed}:{index}")
        model = onnx.ModelProto.FromString(chance.choice(models).SerializeToString())
        yield chance.choice([_as_bytes, _as_text, _as_json, _as_graph, _as_graph])(model, chance)


def _as_bytes(model, chance):
    data = bytearray(model.SerializeToString())
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([1, 1, 1, 1, 0, 9])] = chance.randbytes(1)
    return {"format": "onnx", "data": base64.b64encode(data).decode()}


def _as_text(model, chance):
    tokens = re.findall(r"\w+|\s+|.", onnx.printer.to_text(model))
    at = chance.choice([at for at, token in enumerate(tokens) if token.strip(" ,\n")])
    tokens[at] = chance.choice(["", chance.choice(tokens), str(chance.choice(NUMBERS)), chance.choice(OPERATORS)])
    return {"format": "text", "data": "".join(tokens)}


def _as_json(model, chance):
    graph = encode(model, "json")
    places = list(_places(graph["data"]))
    (parent, key), (other, other_key) = chance.choice(places), chance.choice(places)
    copy = other[other_key] if isinstance(other[other_key], str) else {}
    parent[key] = chance.choice([None, None, [], "", 0.5, copy, copy, *chance.sample(NUMBERS, 4)])
    return graph


def _places(data):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from _places(data[key])


def _as_graph(model, chance):
    graph, number = model.graph, chance.choice(NUMBERS)
    node, other = chance.choice(graph.node), chance.choice(graph.node)
    match chance.randrange(8):
        case 0:
            node.op_type = chance.choice([*OPERATORS, other.op_type])
        case 1:
            node.input[:1] = [chance.choice([*other.output, ""])]
        case 2:
            del chance.choice([node.input, node.output, node.attribute])[-1:]
        case 3:
            chance.choice([node.input, node.output]).append(chance.choice(["", "new", *other.input]))
        case 4:
            name = chance.choice([*(attribute.name for attribute in node.attribute), "axis"])
            kept = [attribute for attribute in node.attribute if attribute.name != name]
            del node.attribute[:]
            node.attribute.extend([*kept, helper.make_attribute(name, chance.choice([number, [number] * 2]))])
        case 5:
            model.opset_import[0].version = chance.randrange(32)
        case 6:
            chance.choice(graph.input).type.tensor_type.elem_type = chance.randrange(30)
        case 7:
            chance.choice(graph.input).type.tensor_type.shape.dim.add(dim_value=number)
    return encode(model, chance.choice(["json", "onnx"]))
