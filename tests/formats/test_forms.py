import base64
import json
import pickle
import textwrap

import numpy as np
import onnx
import pytest
from google.protobuf import json_format
from onnx import TensorProto, helper, numpy_helper

from engine.errors import GradstitchError, Refused, TooLarge, Unreadable
from engine.formats import WeightStore, decode, encode
from engine.formats.blobs import Blob, dump_json
from engine.formats.codec import decode_file, encode_lazily
from engine.formats.written import Written
from schemas.graphs import WireGraph

FLOAT_MAX = float(np.finfo(np.float32).max)


def model_of(nodes=(), initializers=(), **graph):
    x = helper.make_tensor_value_info("вход/x:0", TensorProto.FLOAT, ["n", None, -1, 2**40])
    return helper.make_model(helper.make_graph(nodes, "図", [x], [], initializers, **graph))


def with_attributes(**attributes):
    return model_of([helper.make_node("Op", ["вход/x:0", ""], ["y"], "a node", domain="x.y", **attributes)])


def varied():
    body = helper.make_graph([helper.make_node("Neg", ["y"], ["z"])], "body", [], [])
    return with_attributes(
        floats=[1 / 3, 1e-5, -0.0, 1e-45, float("inf"), -float("inf"), 7.038531e-26],
        integers=[-(2**63), 2**63 - 1],
        text='say "é"\n',
        words=["Tanh", "constant"],
        graph=body,
        doubles=helper.make_tensor("d", TensorProto.DOUBLE, [2], [0.1, 1e300]),
        halves=helper.make_tensor("h", TensorProto.FLOAT16, [1], [0.1]),
    )


def round_trip(model, graph_format):
    return decode(WireGraph(**encode(model, graph_format)))


def weighty():
    values = np.random.default_rng(0).normal(size=(3, 500))
    return model_of(
        initializers=[
            numpy_helper.from_array(values.astype(np.float32), "raw"),
            numpy_helper.from_array(np.arange(128), "small"),
            helper.make_tensor("packed", TensorProto.DOUBLE, values.shape, values.ravel()),
            helper.make_tensor("nibbles", TensorProto.UINT4, [2051], bytes(1026), raw=True),
        ]
    )


def values_of(model):
    return {tensor.name: numpy_helper.to_array(tensor).tobytes() for tensor in model.graph.initializer}


@pytest.mark.parametrize("graph_format", ["json", "onnx"])
def test_a_round_trip_changes_nothing(graph_format):
    for model in varied(), weighty(), with_attributes(largest=FLOAT_MAX, nan=float("nan"), binary=b"\xff\0"):
        assert round_trip(model, graph_format).SerializeToString() == model.SerializeToString()


def test_json_is_what_onnx_reads_and_writes():
    for model in varied(), weighty(), with_attributes(largest=FLOAT_MAX):
        assert json_format.ParseDict(encode(model, "json")["data"], onnx.ModelProto()) == model
        for snake_case in True, False:
            data = json_format.MessageToDict(model, preserving_proto_field_name=snake_case)
            assert decode(WireGraph(format="json", data=data)) == model
    model = with_attributes(epsilon=1e-5, axes=[1], mode="edge")
    assert encode(model, "json")["data"] == json_format.MessageToDict(model, preserving_proto_field_name=True)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ({"nodes": []}, "graph has no field 'nodes' (try 'node')"),
        ({"node": [{}, {"input": "x"}]}, "graph.node.1.input must be a list"),
        ({"node": [{"attribute": [{"s": "constant"}]}]}, "write 'constant' as 'Y29uc3RhbnQ='"),
        ({"node": [{"attribute": [{"s": "ij,jk->ik"}]}]}, "must be base64"),
        ({"node": [{"attribute": [{"type": "INTEGER"}]}]}, "type cannot be 'INTEGER'"),
        ({"node": [{"attribute": [{"i": 1.5}]}]}, "whole number"),
        ({"node": [{"attribute": [{"i": "9" * 30}]}]}, "out of range"),
    ],
)
def test_wrong_json_names_the_place(graph, cause):
    with pytest.raises(Unreadable) as raised:
        decode(WireGraph(format="json", data={"graph": graph}))
    assert cause in raised.value.detail


def test_text_keeps_values():
    values = np.array([1 / 3, FLOAT_MAX, np.nan], np.float32)
    model = model_of(varied().graph.node, [numpy_helper.from_array(values, "w")], doc_string="a remark")
    back = round_trip(model, "text")
    assert values_of(back) == values_of(model)
    assert back.graph.node[0].attribute[1].floats == model.graph.node[0].attribute[1].floats


def unprintable_models():
    indices = numpy_helper.from_array(np.array([1]), "i")
    sparse = helper.make_sparse_tensor(numpy_helper.from_array(np.ones(1, np.float32), "s"), indices, [4])
    defaults = model_of()
    defaults.functions.add(name="f", domain="d", attribute_proto=[helper.make_attribute("alpha", 2.0)])
    return [model_of(sparse_initializer=[sparse]), defaults, weighty(), with_attributes(binary=b"\xff")]


@pytest.mark.parametrize("model", unprintable_models(), ids=["sparse", "defaults", "int4", "binary"])
def test_text_refuses_to_lose_part_of_a_model(model):
    with pytest.raises(Refused, match="`json` or `onnx`"):
        encode(model, "text")


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\r\n".join(textwrap.wrap(text, 76)) + "\n",
        lambda text: text.rstrip("="),
        lambda text: text.replace("+", "-").replace("/", "_"),
    ],
)
def test_base64_as_tools_write_it(respell):
    model = weighty()
    assert decode(WireGraph(format="onnx", data=respell(encode(model, "onnx")["data"]))) == model


@pytest.mark.parametrize("name", ["m.json", "m.onnxtxt", "m.textproto", "M.JSON"])
def test_text_files_from_windows(name, tmp_path):
    model = onnx.parser.parse_model("<ir_version: 8> g (float[2] x) => (float[2] y) { y = Neg(x) }")
    serializer = onnx.serialization.registry
    content = serializer.get(serializer.get_format_from_file_extension(name[1:].lower())).serialize_proto(model)
    assert decode_file(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"), name) == model


@pytest.mark.parametrize("store", [None, WeightStore()])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"PK\x03\x04\x00\x00\x08\x08archive/data.pkl", "PyTorch"),
        (pickle.dumps({"weight": 1}, 2), "PyTorch"),
        (b'\x10\0\0\0\0\0\0\0{"w":{"dtype":1}}', "safetensors"),
        (json.dumps({"ir_version": 8}).encode(), "JSON"),
        (weighty().SerializeToString()[:9000], "truncated"),
        (varied().SerializeToString().replace(b"body", b"b\xffdy"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_told_what_they_are(content, cause, store):
    with pytest.raises(Unreadable, match=f"not ONNX.*{cause}"):
        decode_file(content, "model.onnx", store)


@pytest.mark.parametrize("depth", [40, 200])
def test_deep_nesting_is_refused_in_every_form(depth):
    graph, text = {}, "g () => () {}"
    for _ in range(depth):
        graph, text = {"node": [{"attribute": [{"g": graph}]}]}, f"g () => () {{ y = If <b = {text}> (x) }}"
    for wire in WireGraph(format="json", data={"graph": graph}), WireGraph(format="text", data=text):
        with pytest.raises((TooLarge, Unreadable), match=r"(?i)nest|depth"):
            decode(wire)


def test_only_large_initializers_are_set_aside():
    model = decode_file(weighty().SerializeToString(), "m.onnx", WeightStore())
    assert [tensor.name for tensor in model.graph.initializer if not tensor.external_data] == ["small"]
    assert model.ByteSize() < 2000


@pytest.mark.parametrize("graph_format", ["json", "onnx"])
@pytest.mark.parametrize("in_a_node", [False, True])
def test_weights_come_back_wherever_they_were_moved(graph_format, in_a_node):
    store, expected = WeightStore(), values_of(weighty())
    model = decode_file(weighty().SerializeToString(), "m.onnx", store)
    model.graph.initializer[0].name, expected["renamed"] = "renamed", expected.pop("raw")
    if in_a_node:
        model.graph.node.append(helper.make_node("Constant", [], ["c"], value=model.graph.initializer[0]))
    back = decode(WireGraph(**json.loads(b"".join(dump_json(encode_lazily(Written(model), graph_format, store))))))
    assert values_of(back) == expected
    assert [node.attribute[0].t.raw_data for node in back.graph.node] == [expected["renamed"]] * in_a_node


def test_large_constant_nodes_are_set_aside_and_spliced_back():
    def constant(name, array, op="Constant"):
        return helper.make_node(op, [], [name], value=numpy_helper.from_array(array))

    weight = np.arange(20_000, dtype=np.float32)
    kept = [constant("table", np.arange(20_000)), constant("small", weight[:500]), constant("other", weight, "Other")]
    source, store = model_of([constant("weight", weight), *kept], weighty().graph.initializer[:1]), WeightStore()
    model = decode_file(source.SerializeToString(), "m.onnx", store)
    assert model.graph.node[1:] == kept
    assert onnx.load_from_string(b"".join(store.serialize(Written(model)))) == source
    assert model.graph.node[0].ByteSize() < 200
    assert decode(WireGraph(**json.loads(b"".join(dump_json(encode_lazily(Written(model), "json", store)))))) == source


def test_a_model_cannot_name_the_store():
    earlier = decode_file(weighty().SerializeToString(), "m.onnx", WeightStore()).graph.initializer[0]
    forged, store = weighty(), WeightStore()
    forged.graph.initializer.append(earlier)
    model = decode_file(forged.SerializeToString(), "m.onnx", store)
    assert onnx.load_from_string(b"".join(store.serialize(Written(model)))).graph.initializer[-1] == earlier


def test_a_large_initializer_of_the_wrong_size_is_refused():
    model = weighty()
    model.graph.initializer[0].dims[0] = 4
    with pytest.raises(GradstitchError, match=r"'raw' holds 6000 bytes.*need 8000"):
        decode_file(model.SerializeToString(), "m.onnx", WeightStore())


def test_blobs_are_joined_across_pieces():
    pieces = [b"a", memoryview(bytes(range(256)) * 4000), b"", b"bc", b"d"]
    text = b"".join(dump_json({"x": Blob(pieces), "y": [Blob([])]}))
    assert json.loads(text) == {"x": base64.b64encode(b"".join(pieces)).decode(), "y": [""]}


def test_text_holds_a_constant_whose_tensor_has_an_unusual_name():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]> g () => (int64[1] y) { y = Constant <value = int64[1] {7}> () }'
    )
    model.graph.node[0].attribute[0].t.name = "/model/constants/INT64/[7]"
    read = onnx.parser.parse_model(encode(model, "text")["data"])
    assert onnx.numpy_helper.to_array(read.graph.node[0].attribute[0].t) == [7]
    assert model.graph.node[0].attribute[0].t.name
