"""`target: "static"`: no size is left to the run, and the numbers stay. tests/runtimes runs it on other runtimes."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from engine.errors import Refused
from tests.models.samples import Sample
from tests.support.cases import all_cases
from tests.support.gradients import assert_close, autodiff, parse, random_seeds, run, run_pair
from tests.training.runs import FIXTURES, RUNS, at_fixed_sizes, compile_step, differences, train

TESTS = Path(__file__).parents[1]
DYNAMIC = {"If", "Loop", "NonZero", "Range", "Scan", "Shape", "Size"}
SIZE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Pad": 1, "Reshape": 1, "Slice": 1, "Split": 1, "Tile": 1}
"""By operator, the first input that must be a constant. So must all that follow it."""
REFUSED = "Range-1 Unique".split()
"""The operators, and the single cases, whose sizes depend on data."""


def assert_static(model):
    graph = model.graph
    constants = {"", *(node.output[0] for node in graph.node if node.op_type == "Constant")}
    assert not model.functions
    assert DYNAMIC.isdisjoint(node.op_type for node in graph.node)
    for node in graph.node:
        assert constants.issuperset(node.input[SIZE_OPERANDS.get(node.op_type, len(node.input)) :]), node
    for entry in (*graph.input, *graph.output):
        assert all(dim.HasField("dim_value") for dim in entry.type.tensor_type.shape.dim), entry


def static_pair(model, **options):
    reply = autodiff(model, target="static", **options)
    assert_static(reply["fwdGraph"])
    assert_static(reply["bwdGraph"])
    return reply


def assert_same_as_onnx(model, feeds, **options):
    """The other target's results are held to finite differences and PyTorch elsewhere."""
    seeds = random_seeds(run(model, feeds))
    outputs, gradients = run_pair(autodiff(model, **options), feeds, seeds)
    our_outputs, ours = run_pair(static_pair(model, **options), feeds, seeds, optimize=False)
    assert_close(our_outputs, {entry.name: outputs[entry.name].astype(float) for entry in model.graph.output}, 1e-4)
    assert_close(ours, gradients, 1e-4)


CASES = {name: case for name, case in all_cases().items() if "static" not in (*case.skips, *case.refuses)}


@pytest.mark.parametrize("name", CASES)
def test_each_rules_case_is_exact_or_refused(name):
    case = CASES[name]
    options = {"gradsRequired": case.differentiated, "allowUnused": True, **case.options}
    if case.op in REFUSED or name.partition("/")[2] in REFUSED:
        with pytest.raises(Refused, match="depends on data"):
            static_pair(case.build("static")[0], **options)
    else:
        assert_same_as_onnx(*case.build("static"), **options)


def test_a_compress_by_a_fed_condition_is_refused():
    with pytest.raises(Refused, match="depends on data"):
        static_pair("g (float[3] x, bool[3] keep) => (float[k] y) { y = Compress<axis=0>(x, keep) }")


@pytest.mark.parametrize(
    "node",
    [
        "RoiAlign<output_height=2, output_width=3>(x, regions, images)",
        'RoiAlign<mode="max", output_width=2, coordinate_transformation_mode="output_half_pixel">(x, regions, images)',
        "MaxRoiPool<pooled_shape=[2,1]>(x, numbered)",
    ],
)
def test_fed_regions_may_have_any_size_and_place(node):
    rng = np.random.default_rng(0)
    corners = np.sort(rng.uniform(-1, 1, (40, 2, 2)) * np.geomspace(1, 60, 40)[:, None, None] + 2, 1).reshape(40, 4)
    model = parse(f"""g (float[1,2,4,5] x, float[40,4] regions, int64[40] images, float[40,5] numbered)
        => (float[40,2,?,?] y) {{ y = {node} }}""")
    feeds = {"x": rng.normal(size=(1, 2, 4, 5)), "regions": corners, "numbered": np.pad(corners, [(0, 0), (1, 0)])}
    feeds = {name: array.astype(np.float32) for name, array in feeds.items()} | {"images": np.zeros(40, np.int64)}
    assert_same_as_onnx(model, feeds, gradsRequired=["x"])


def export(path):
    model, sample = onnx.load(TESTS / f"{path}.onnx"), Sample.load(TESTS / f"{path}.npz")
    fed = [entry for entry in model.graph.input if entry.name in sample.inputs]
    sizes = [pair for entry in fed for pair in zip(entry.type.tensor_type.shape.dim, sample.inputs[entry.name].shape)]
    options = {"gradsProvided": list(sample.seeds), "gradsRequired": list(sample.gradients)}
    return model, sample, options | {"dims": {dim.dim_param: size for dim, size in sizes if dim.dim_param}}


@pytest.mark.parametrize("name", ["bert_torchscript", "llama_dynamo", "resnet_dynamo"])
def test_real_models_give_pytorchs_gradients(name):
    model, sample, options = export(f"models/exports/{name}")
    reply = static_pair(model, **options)
    assert [x.type.tensor_type.elem_type for x in reply["fwdGraph"].graph.input] == [
        x.type.tensor_type.elem_type for x in model.graph.input
    ]
    assert max(sample.errors(run_pair(reply, sample.inputs, sample.seeds)[1]).values()) <= 1


@pytest.mark.parametrize("name", ["dq4", "dq8", "nbits4"])
def test_quantized_weights_stay_quantized_and_their_bytes_are_not_read(name):
    model, _, options = export(f"cases/exports/llama_lora_{name}")
    large = [tensor for tensor in model.graph.initializer if len(tensor.raw_data) > 256]
    for tensor in large:
        onnx.external_data_helper.set_external_data(tensor, "missing.bin")
        tensor.ClearField("raw_data")
    forward = static_pair(model, **options)["fwdGraph"].graph
    assert any(tensor.data_type != TensorProto.FLOAT for tensor in large)
    assert all(tensor in forward.initializer for tensor in large)
    assert {"DequantizeLinear", "MatMulNBits"} & {node.op_type for node in forward.node}


@pytest.mark.parametrize("name", ["clipped_adamw", "batch_norm", "lora_torchscript"])
def test_a_step_trains_as_pytorch_does(name):
    stored = np.load(FIXTURES / f"{name}.npz")
    training = at_fixed_sizes(RUNS[name], "static", stored)
    reply = training.compile()
    assert_static(reply["stepGraph"])
    assert_static(reply["initGraph"])
    assert max(differences(training, stored)) < 1e-3


def test_zeros_are_not_written_out():
    model = parse("main (float[n, 200] x, float[200, 300] w) => (float[n, 300] y) { y = MatMul(x, w) }")
    reply = compile_step(model, ["w"], optimizer={"type": "adamw"}, target="static", dims={"n": 2})
    assert reply["initGraph"].ByteSize() < 2000


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_that_is_not_taken_leaves_no_nan(sign):
    model = parse("""main (float[2] x) => (float[2] y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)  up = Greater(total, zero)
        y = If(up) <then_branch = t () => (float[2] a) { a = Sqrt(x) },
                    else_branch = e () => (float[2] b) { n = Neg(x)  b = Log(n) }> }""")
    assert_same_as_onnx(model, {"x": np.float32([1, 2]) * sign})


def test_a_size_of_zero_can_be_given():
    model = parse("main (float[past] a, float[n] b) => (float[?] y) { c = Concat <axis = 0> (a, b)  y = Sin(c) }")
    assert_same_as_onnx(model, {"a": np.float32([]), "b": np.float32([1, 2])}, dims={"past": 0, "n": 2})


def test_a_target_takes_a_size_that_only_folding_tells():
    model = """main (float[n] x) => (float[?] y) <float[1] w = {2}, int64[1] zero = {0}> {
        half = Constant <value_float = 0.5> ()
        size = Shape(x)  real = Cast <to = 1> (size)  part = Mul(real, half)  end = Cast <to = 7> (part)
        front = Slice(x, zero, end)  y = Mul(front, w) }"""
    reply = compile_step(model, ["w"], target="static", dims={"n": 4})
    assert_static(reply["stepGraph"])
    losses, _ = train(reply, [{"x": np.float32([1, 2, 3, 4]), reply["targetInput"]: np.float32([1, 1])}])
    assert losses.tolist() == [5]


def test_a_branch_that_cannot_run_at_these_sizes_is_dropped():
    model, sample, options = export("models/shipped/merged_gpt2_cached")
    reply = static_pair(model, **options)
    assert any("always takes its other branch" in warning for warning in reply["warnings"])
    assert max(sample.errors(run_pair(reply, sample.inputs, sample.seeds)[1]).values()) <= 1


def test_dims_that_are_fixed_draw_no_warning_from_a_budget():
    model = parse("main (float[n] x) => (float[n] y) { s = Sin(x)  y = Exp(s) }")
    assert static_pair(model, dims={"n": 3}, stitchStrategy="Budgeted")["warnings"] == []


def test_unequal_parts_of_a_sequence_are_not_saved():
    model = parse("""g (float[2,5] x) => (float[2,2] y) <int64[2] lengths = {2, 3}, int64 first = {0}> {
      s = Sin(x)  parts = SplitToSequence <axis = 1> (s, lengths)  part = SequenceAt(parts, first)  y = Exp(part) }""")
    x = np.linspace(-1, 1, 10, dtype=np.float32).reshape(2, 5)
    gradients = run_pair(autodiff(model, target="static"), {"x": x}, {"y": np.ones((2, 2), np.float32)})[1]
    assert_close(gradients, {"x": np.exp(np.sin(x)) * np.cos(x) * (np.arange(5) < 2).astype(np.float32)}, 1e-6)


@pytest.mark.parametrize("target", ["static", "ipu"])
def test_rows_that_the_data_chooses_are_refused(target):
    model = """g (float[4,2] x, float[4] w, bool[4] chosen) => (float[?,2] y) <int64[1] zero = {0}> {
      found = NonZero(chosen)  rows = Squeeze(found, zero)  taken = Gather(x, rows)  sizes = Shape(taken)
      first = Gather(w, zero)  spread = Expand(first, sizes)  y = Mul(taken, spread) }"""
    with pytest.raises(Refused, match="NonZero 'found'"):
        autodiff(model, target=target)


def test_a_step_gives_the_last_layers_state_first():
    model = """g (float[2,2] x) => (float[2,2] y) <float[2,2] first={1,2,3,4}, float[2,2] last={4,3,2,1}> {
        h = MatMul(x, first) y = MatMul(h, last) }"""
    reply = compile_step(model, ["first", "last"], target="static")
    outputs = [entry.name for entry in reply["stepGraph"].graph.output]
    assert [entry["output"] for entry in reply["state"]] == outputs[-2:] == ["last.next", "first.next"]
