"""/inspect, the default gradsRequired and patterns agree on what is learned and what it is called."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from engine.errors import Refused
from tests.inspect.test_inspect import lora, weights_of
from tests.servers import gradstitch
from tests.support.gradients import autodiff, parse
from tests.training.runs import compile_step
from tests.weights.test_embedded import gradient_names

HEADER = '<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]> '


def model_with(text, **tensors):
    """`tensors` gives each initializer's values, or its shape."""
    model, rng = parse(HEADER + text), np.random.default_rng(0)
    for name, value in tensors.items():
        array = rng.uniform(0.5, 1, value).astype(np.float32) if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def trained(reply):
    return [entry["input"] for entry in reply["state"] if entry["kind"] == "weight"]


@pytest.mark.parametrize(
    ("name", "shape", "op", "is_learned"),
    [
        ("model/rescaling/mul/y:0", (), "Mul", False),
        ("model/dense/Pow/y:0", (1, 1), "Pow", False),
        ("model/attention/truediv", (), "Div", False),
        ("model/normalization/sub/y:0", (1, 2), "Sub", False),
        ("functional_1/rescaling_1/Cast_1/x:0", (2,), "Add", False),
        ("ConstantFolding/model/truediv_recip:0", (), "Mul", False),
        ("Const__42", (2,), "Mul", False),
        ("const_fold_opt__7", (1, 1), "Mul", False),
        ("p2o.helper.constant.12", (1,), "Mul", False),
        ("full_0.tmp_0", (1,), "Add", False),
        ("/model/Constant_3_output_0", (2,), "Mul", False),
        ("/model/Sqrt_output_0", (1,), "Div", False),
        ("norm.eps", (), "Add", False),
        ("three", (), "Pow", False),
        ("pool.p", (1,), "Pow", True),
        ("logit_scale", (), "Mul", True),
        ("temperature", (), "Div", True),
        ("model/dense/BiasAdd/ReadVariableOp:0", (1,), "Add", True),
        ("model/layer_scale/gamma:0", (), "Mul", True),
        ("model/batch_normalization/batchnorm/mul:0", (2,), "Mul", True),
        ("const_fold_opt__9", (2, 2), "MatMul", True),
        ("linear_0.b_0", (1,), "Add", True),
    ],
)
def test_one_answer_on_what_is_learned(name, shape, op, is_learned):
    text = f'g (float[n, 2] x) => (float[n, 2] y) {{ h = MatMul(x, w)  t = Exp(h)  y = {op}(t, "{name}") }}'
    model, expected = model_with(text, w=(2, 2), **{name: shape}), ["w", name][: 1 + is_learned]
    assert [name for name, weight in weights_of(model).items() if not weight["looksConstant"]] == expected
    assert gradient_names(autodiff(model)) == gradient_names(autodiff(model, gradsRequired=["*"])) == ["x", *expected]
    assert trained(compile_step(model, ["*"])) == expected
    assert trained(compile_step(model, [name])) == [name]


def test_a_module_pattern_finds_a_weight_that_only_branches_read():
    branch = '() => (float[n, 2] p) { ["/model/head/MatMul"] p = MatMul(x, "onnx::MatMul_9_merged_0") }'
    text = f"""g (float[n, 2] x, bool c) => (float[n, 2] y)
        {{ y = If(c) <then_branch = a {branch}, else_branch = b {branch}> }}"""
    model = model_with(text, **{"onnx::MatMul_9_merged_0": (2, 2)})
    assert trained(compile_step(model, ["model.head.*"])) == ["onnx::MatMul_9_merged_0"]


def test_a_nameless_matrix_is_named_after_its_bias():
    text = """g (float[n, 2] x) => (float[n, 2] y) {
        a = MatMul(x, val_1)  b = Add(a, "query.bias")
        c = MatMul(b, val_2)  d = com.microsoft.SkipLayerNormalization(c, x, "norm.weight", "norm.bias", "out.bias")
        e = Gemm(d, val_3, "pool.bias")
        f = MatMul(e, val_4)  h = Add(f, "merged.bias")  i = MatMul(h, val_5)  y = Add(i, "merged.bias") }"""
    vectors = dict.fromkeys(["query.bias", "norm.weight", "norm.bias", "out.bias", "pool.bias", "merged.bias"], (2,))
    model = model_with(text, **{f"val_{number}": (2, 2) for number in range(1, 6)}, **vectors)
    parameters = [weight["parameter"] for weight in weights_of(model).values()]
    assert parameters[:5] == ["query.weight", "out.weight", "pool.weight", None, None]
    model.graph.output[0].name = "b"
    assert gradient_names(autodiff(model, gradsRequired=["*query*"])) == ["val_1", "query.bias"]


def test_fused_nodes_and_the_genai_builder():
    text = """g (float[n, 3, 2] x) => (float[n, 3, 2] y) {
        ["Attention_0"] "/bert/self/Reshape_output_0" = com.microsoft.Attention<num_heads = 1>(
            x, Attention_0_qkv_weight, Attention_0_qkv_bias)
        ["/bert/out/MatMul/MatMulScaleFusion/"] h = com.microsoft.FusedMatMul("/bert/self/Reshape_output_0", val_1)
        y = MatMul(h, "model.o_proj.MatMul.weight") }"""
    shapes = {"Attention_0_qkv_weight": (2, 6), "Attention_0_qkv_bias": (6,), "val_1": (2, 2)}
    weights = weights_of(model_with(text, **shapes, **{"model.o_proj.MatMul.weight": (2, 2)})).values()
    assert [weight["modules"] for weight in weights] == [["bert.self"], ["bert.self"], ["bert.out"], ["model.o_proj"]]
    assert not any(weight["looksConstant"] for weight in weights)


@pytest.mark.parametrize(
    ("product", "matrix", "values"),
    [
        ("w = DequantizeLinear({}, s)  h = MatMul(x, w)", "q_proj.weight_quantized", np.ones((16, 16), np.int8)),
        (
            '["/q_proj/MatMul_Q4"] h = com.microsoft.MatMulNBits<K = 16, N = 16, bits = 4, block_size = 16>(x, {}, s)',
            "onnx::MatMul_7_Q4",
            np.ones((16, 1, 8), np.uint8),
        ),
    ],
)
def test_a_pattern_names_the_quantized_weights_that_it_passes_over(product, matrix, values):
    nodes = product.format(f'"{matrix}"') + '  y = MatMul(h, "v_proj.weight")'
    tensors = {matrix: values, "s": (16,), "v_proj.weight": (16, 2)}
    model = model_with(f"g (float[n, 16] x) => (float[n, 2] y) {{ {nodes} }}", **tensors)
    assert [weights_of(model)[matrix][key] for key in ("modules", "quantized")] == [["q_proj"], True]
    for reply in compile_step(model, ["*_proj*"]), autodiff(model, gradsRequired=["*_proj*"]):
        [warning] = reply["warnings"]
        assert "quantized" in warning and matrix in warning
    with pytest.raises(Refused, match=matrix):
        compile_step(model, ["q_proj*"])


def language_model(is_tied):
    text = 'g (int64[n] x) => (float[n, 40] y) { h = Gather(table, x)  y = MatMul(h, "onnx::MatMul_4") }'
    table = np.random.default_rng(1).normal(size=(40, 16)).astype(np.float32)
    return model_with(text, table=table, **{"onnx::MatMul_4": table.T if is_tied else (16, 40)})


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_service_knows_tied_weights_that_stay_with_the_client(is_tied, server, tmp_path):
    onnx.save(language_model(is_tied), path := tmp_path / "model.onnx")
    step = gradstitch(
        "train-step", path, "--out", tmp_path, "--wrt", "*", "--loss", "crossEntropy", "--url", server.url
    )
    assert (step.returncode, "split a tied parameter" in step.stderr) == (int(is_tied), is_tied)
    head = json.loads(gradstitch("inspect", path, "--json", "--url", server.url).stdout)["weights"][1]
    assert (head["split"], head["possiblySplit"]) == (["table"] * is_tied, [])


def test_values_show_a_split_to_autodiff_too_and_a_step_does_not_guess_without_them():
    model = language_model(is_tied=True)
    assert "split" in autodiff(model)["warnings"][0]
    onnx.external_data_helper.set_external_data(model.graph.initializer[1], "absent.bin")
    model.graph.initializer[1].ClearField("raw_data")
    with pytest.raises(Refused, match="may have split"):
        compile_step(model, ["*"])
    assert len(trained(compile_step(model, ["*"], splitWeights="asIs"))) == 2


def test_a_nameless_bias_of_one_element_is_a_weight():
    text = "g (float[n, 2] x) => (float[n, 1] y) { h = Gemm(x, val_1, val_2)  y = Mul(h, val_3) }"
    assert trained(compile_step(model_with(text, val_1=(2, 1), val_2=(1,), val_3=(1,)), ["*"])) == ["val_1", "val_2"]


@pytest.mark.parametrize("keeps_node_names", [True, False])
def test_merges_show_after_an_optimizer_removed_the_aliases(keeps_node_names):
    model = lora("torchscript")
    aliases = {node.output[0]: node.input[0] for node in model.graph.node if node.name.startswith("Identity_")}
    for node in list(model.graph.node):
        node.input[:] = [aliases.get(name, name) for name in node.input]
        node.name = node.name * keeps_node_names
        if node.output[0] in aliases:
            model.graph.node.remove(node)
    merged = {name: weight["merged"][1:] for name, weight in weights_of(model).items() if weight["merged"]}
    assert merged.items() >= {f"layers.0.norm.{leaf}": [f"layers.1.norm.{leaf}"] for leaf in ("weight", "bias")}.items()
    assert not any("shared" in name for name in merged)


@pytest.mark.parametrize(
    ("last", "shape", "is_learned"),
    [
        ("MatMul(embedded, rows)", (5, 4, 4), True),
        ("Add(embedded, rows)", (5, 4), True),
        ("Mul(embedded, rows)", (5, 4), False),
        ("Add(scores, rows)", (5, 3), False),
    ],
)
@pytest.mark.parametrize("lookup", ["Gather(val_7, at)", "GatherND(val_7, column)"])
def test_a_nameless_table_is_judged_by_the_use_of_its_rows(lookup, last, shape, is_learned):
    text = f"""g (int64[3] ids, int64[3] at, int64[3, 1] column) => (float[] y) {{
        embedded = Gather(tokens, ids)
        scores = Gemm<transB = 1>(embedded, embedded)
        rows = {lookup}
        y = {last}
    }}"""
    reply = autodiff(model_with(text, tokens=(6, 4), val_7=shape))
    assert ("val_7" in gradient_names(reply)) == is_learned


def test_a_joint_graph_remembers_what_was_learned():
    model = model_with(
        """g (float[N,2] x) => (float y) {
          a = MatMul(x, basis)  b = MatMul(a, w)  c = Sin(b)  y = ReduceSum <keepdims = 0> (c) }""",
        basis=(2, 2),
        w=(2, 2),
    )
    note = model.graph.value_info.add(name="basis").metadata_props.add()
    note.key, note.value = "pkg.torch.export.graph_signature.InputSpec.kind", "BUFFER"
    joint = autodiff(model, loss="y", gradsRequired=["x"], include=["jointGraph"])["jointGraph"]
    onnx.checker.check_model(joint, full_check=True)
    assert trained(compile_step(joint, ["*"], loss={"type": "mse", "output": "Gradient___x"})) == ["w"]


FOLDED = "pkg.onnxscript.optimizer.folded_from"
AUTOENCODER = "g (float[N,{0}] x) => (float[N,{0}] y) {{ h = MatMul(x, val_1)  t = Tanh(h)  y = MatMul(t, val_2) }}"


@pytest.mark.parametrize(
    ("first", "second", "is_split"),
    [
        (["fc.weight"], ["fc.weight", "t"], True),
        (["fc.weight", "t"], ["fc.weight", "t_1"], True),
        (["fc.weight"], ["fc.weight", "val_8"], True),
        (["fc.weight", "val_7"], ["fc.weight", "val_8"], False),
        (["fc.weight", "t"], ["other.weight", "t_1"], False),
    ],
)
def test_weights_folded_from_one_parameter_are_split_unless_they_are_slices(first, second, is_split):
    model = model_with(AUTOENCODER.format(3), val_1=(3, 3), val_2=(3, 3))
    for name, sources in ("val_1", first), ("val_2", second):
        model.graph.value_info.add(name=name).metadata_props.add(key=FOLDED, value=str(sources))
    assert any("split" in warning for warning in autodiff(model)["warnings"]) == is_split


@pytest.mark.parametrize("shape", [(3, 3), (3, 2), (40, 40)])
def test_a_nameless_matrix_and_its_transpose_are_not_trained_apart(shape):
    matrix = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    with pytest.raises(Refused, match="split a tied parameter"):
        compile_step(model_with(AUTOENCODER.format(shape[0]), val_1=matrix, val_2=matrix.T), ["*"])


@pytest.mark.parametrize("matrix", [np.arange(9).reshape(3, 3), np.zeros((3, 3))], ids=["cloned", "zeros"])
def test_equal_matrices_of_two_layers_are_trained_apart(matrix):
    model = model_with(AUTOENCODER.format(3), val_1=matrix.astype(np.float32), val_2=matrix.astype(np.float32))
    assert trained(compile_step(model, ["*"])) == ["val_1", "val_2"]


def test_a_module_that_reads_its_child_s_weight_shares_it():
    model = model_with(
        """g (float[N,3] x) => (float[N,3] y) {
          ["/0/encoder/MatMul"] h = MatMul(x, "0.encoder.weight")
          ["/0/MatMul"] z = MatMul(h, "0.encoder.weight")
          ["/1/head/MatMul"] y = MatMul(z, "1.head.weight") }""",
        **{"0.encoder.weight": (3, 3), "1.head.weight": (3, 3)},
    )
    assert trained(compile_step(model, ["*"], mergedWeights="copy")) == ["0.encoder.weight", "1.head.weight"]


@pytest.mark.parametrize(("values", "is_split"), [([1, 2, 3], True), ([1, 1, 1], False)])
def test_a_vector_in_two_shapes_is_split_unless_it_is_fresh(values, is_split):
    vector = np.array(values, np.float32)
    text = 'g (float[3,3] x) => (float[3,3] y) { h = Mul(x, "fc.weight")  y = Mul(h, "onnx::Mul_7") }'
    model = model_with(text, **{"fc.weight": vector, "onnx::Mul_7": vector[:, None]})
    assert any("split" in warning for warning in autodiff(model)["warnings"]) == is_split
