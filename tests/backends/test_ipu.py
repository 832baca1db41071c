"""`target: "ipu"`: only what PopART loads, and the same numbers."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from engine.errors import Refused
from tests.backends.popart_limits import violations
from tests.backends.requests import EMBEDDING
from tests.models.samples import Sample
from tests.support.cases import all_cases
from tests.support.gradients import STRATEGIES, assert_close, autodiff, parse, random_seeds, run, run_pair
from tests.training.runs import FIXTURES, RUNS, at_fixed_sizes, compile_step, differences

EXPORTS = Path(__file__).parents[1] / "models" / "exports"
REFUSED = """
    Col2Im CumProd DequantizeLinear-6 Det GlobalLpPool Hardmax LpPool MaxUnpool Range-1
    Resize-6 Resize-7 Resize-13 Resize-15 Resize-22 Resize-23 Resize-24 TensorScatter Unique
    com.microsoft::MatMulNBits-1 com.microsoft::MatMulNBits-2
    com.microsoft::MatMulNBits-3 com.microsoft::MatMulNBits-4 com.microsoft::MatMulNBits-5 com.microsoft::MatMulNBits-7
""".split()
"""The operators, and the single cases, that cannot be lowered."""


def for_ipu(model, **options):
    reply = autodiff(model, target="ipu", **options)
    for graph in filter(None, map(reply.get, ("fwdGraph", "bwdGraph", "jointGraph"))):
        assert violations(graph) == []
    return reply


def narrowed(arrays):
    types = {"int64": np.int32, "float64": np.float32}
    return {name: array.astype(types.get(array.dtype.name, array.dtype)) for name, array in arrays.items()}


def assert_same_as_onnx(model, feeds, **options):
    """The other target's results are held to finite differences and PyTorch elsewhere."""
    model = parse(model) if isinstance(model, str) else model
    reply = for_ipu(model, **options)
    seeds = random_seeds(run(model, feeds))
    outputs, gradients = run_pair(autodiff(model, **options), feeds, seeds)
    our_outputs, ours = run_pair(reply, narrowed(feeds), narrowed(seeds), optimize=False)
    assert_close(our_outputs, {entry.name: outputs[entry.name].astype(float) for entry in model.graph.output}, 1e-4)
    assert_close(ours, gradients, 1e-4)
    return reply


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "resnet", "mobilenetv3"])
def test_real_models_give_pytorchs_gradients(name, exporter):
    path = EXPORTS / f"{name}_{exporter}.onnx"
    model, sample = onnx.load(path), Sample.load(path.with_suffix(".npz"))
    dims = {
        dim.dim_param: size
        for entry in model.graph.input
        for dim, size in zip(entry.type.tensor_type.shape.dim, sample.inputs[entry.name].shape)
        if dim.dim_param
    }
    reply = for_ipu(model, dims=dims, gradsRequired=list(sample.gradients))
    assert [entry.name for entry in reply["fwdGraph"].graph.input] == [entry.name for entry in model.graph.input]
    assert [entry.name for entry in reply["bwdGraph"].graph.output] == [f"grad__{name}" for name in sample.gradients]
    _, gradients = run_pair(reply, narrowed(sample.inputs), sample.seeds)
    assert max(sample.errors(gradients).values()) <= 1


CASES = {name: case for name, case in all_cases().items() if "static" not in (*case.skips, *case.refuses)}


@pytest.mark.parametrize("name", CASES)
def test_each_rules_case_is_lowered_exactly_or_refused(name):
    case = CASES[name]
    options = {"gradsRequired": case.differentiated, "allowUnused": True, **case.options}
    if case.op in REFUSED or name.partition("/")[2] in REFUSED:
        with pytest.raises(Refused, match="cannot be lowered for an IPU"):
            for_ipu(case.build("static")[0], **options)
    else:
        assert_same_as_onnx(*case.build("static"), **options)


X = {"x": np.float32([[0.3, -0.8], [1.1, 0.4], [-0.2, 0.9]])}
CALLS = {
    "function": """{ a = local.f(x)  y = local.f(a) }
        <domain: "local", opset_import: ["" : 18]> f (p) => (q) { s = Sin(p)  q = Mul(s, p) }""",
    "branch on a size": """{ size = Size(x)  five = Constant <value_int = 5> ()  big = Greater(size, five)
        y = If(big) <then_branch = t () => (float[n, 2] a) { a = Exp(x) },
                     else_branch = e () => (float[n, 2] b) { b = Neg(x) }> }""",
    "branch on data": """{ total = ReduceSum <keepdims = 0> (x)  zero = Constant <value_float = 0.0> ()
        up = Greater(total, zero)
        y = If(up) <then_branch = t () => (float[n, 2] a) { s = Softmax <axis = 0> (x)  a = Mul(s, x) },
                    else_branch = e () => (float[n, 2] b) { b = Sin(x) }> }""",
    "loop": """{ trips = Size(x)
        y = Loop(trips, "", x) <body = body (int64 i, bool c, float[n, 2] a) => (bool d, float[n, 2] b) {
            d = Identity(c)  s = Sin(a)  b = Mul(s, x) }> }""",
    "scan": """{ start = Constant <value_floats = [1.0, 2.0]> ()
        last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1],
            body = body (float[2] a, float[2] row) => (float[2] b, float[2] out) {
                b = Mul(a, row)  out = Tanh(b) }> }""",
    "sequence": """{ rows = SplitToSequence(x)  last = Constant <value_int = -1> ()  row = SequenceAt(rows, last)
        y = Mul(x, row) }""",
}


@pytest.mark.parametrize("strategy", STRATEGIES[::3])
@pytest.mark.parametrize("body", CALLS.values(), ids=CALLS)
def test_calls_loops_and_sequences(body, strategy):
    model = "main (float[n, 2] x) => (float[n, 2] y) " + body
    parts = ["fwdGraph", "bwdGraph", "jointGraph", "report"]
    reply = assert_same_as_onnx(model, X, dims={"n": 3}, stitchStrategy=strategy, include=parts)
    assert reply["calledGraphsGradInfo"] == {}


@pytest.mark.parametrize("ids", [[1], [2, 2], [0, -1, 2, 2, -3, 2, 1, 0, 2]])
def test_repeated_and_negative_indices_add_up(ids):
    feeds = {"ids": np.array(ids), "x": np.linspace(-1, 1, 2 * len(ids), dtype=np.float32).reshape(-1, 2)}
    assert_same_as_onnx(EMBEDDING, feeds, dims={"n": len(ids)})


def test_an_embeddings_gradient_takes_no_more_memory_than_its_table():
    model = "main (float[50000, 64] table, int64[4096] ids) => (float[4096, 64] y) { y = Gather(table, ids) }"
    assert for_ipu(model, include=["report"])["report"]["peakBytes"] < 4 * 50000 * 64 * 4


def test_float64_is_narrowed_with_a_warning():
    model = "main (double[3, 2] x) => (double[3, 2] y) <double[2] w = {2, 3}> { y = Mul(x, w) }"
    reply = assert_same_as_onnx(model, {"x": X["x"].astype(float)})
    assert any("no double" in warning for warning in reply["warnings"])


def test_weights_as_inputs():
    reply = for_ipu(EMBEDDING, dims={"n": 3}, weights="inputs")
    assert [entry.name for entry in reply["fwdGraph"].graph.input] == ["ids", "x", "table"]


def test_reserved_names_give_way_and_others_stay():
    model = "main (float[2] Gradient___x, float[2] grad__x, float[2] L__self___w) => (float[2] y) {"
    reply = for_ipu(model + " Step___1 = Mul(Gradient___x, grad__x)  y = Mul(Step___1, L__self___w) }")
    names = [entry.name for entry in reply["fwdGraph"].graph.input]
    assert names[1:] == ["grad__x", "L__self___w"]
    _, gradients = run_pair(
        reply, {name: np.float32([n, n]) for name, n in zip(names, (2, 3, 5))}, {"y": np.float32([1, 1])}
    )
    assert [gradients[name][0] for name in names] == [15, 10, 6]


def test_every_open_size_is_asked_for():
    with pytest.raises(Refused) as refusal:
        for_ipu("main (float[a, b, ?] x) => (float[a, b, ?] y) { y = Exp(x) }", dims={"a": 2})
    assert (refusal.value.code, refusal.value.facts["dims"]) == ("missing_dims", ["b", "x:2"])


def test_one_error_lists_every_cause_and_no_consequence():
    model = """main (float[2, 2] x) => (float y, float[?, ?] z) {
        y = Det(x)  found = NonZero(x)  real = Cast <to = 1> (found)  z = Sin(real) }"""
    with pytest.raises(Refused) as refusal:
        for_ipu(model)
    assert refusal.value.code == "unsupported_op"
    assert {node["op"] for node in refusal.value.facts["nodes"]} == {"Det", "NonZero"}


IMAGE = "float[1, 4, 2, 2] x) => (float[1, 4, 2, 2] y"
TRAPS = {
    "needs a higher rank": """float[3, 2] x) => (float[3, 2] y) <float[2] a = {1, 2}, float[2] b = {3, 4}> {
        y = BatchNormalization(x, a, b, a, b)""",
    "has no such type": f"""{IMAGE}) <int32 axis = {{1}}> {{
        n = Cast <to = 6> (x)  sums = CumSum <reverse = 1, exclusive = 1> (n, axis)
        f = Cast <to = 1> (sums)  y = Mul(x, f)""",
    "needs a declared shape": f"""{IMAGE}) {{
        s = Sin(x)  wide = DepthToSpace <blocksize = 2, mode = "CRD"> (s)  y = SpaceToDepth <blocksize = 2> (wide)""",
    "refused or ignored": f"""{IMAGE}) {{
        zero = Sub(x, x)  r = Div(x, zero)  up = IsInf <detect_negative = 0> (r)  y = Where(up, x, zero)""",
    "cannot be copied": f"""{IMAGE}, float[0] z) {{
        none = Constant <value = float[0] {{}}> ()  z = Identity(none)  y = Sin(x)""",
    "is not raw data": f"""{IMAGE}) <int8[2] n = {{3, -4}}, float16[2] w = {{15360, 16384}}> {{
        a = Cast <to = 1> (n)  b = Cast <to = 1> (w)  c = Mul(a, b)  y = Mul(x, c)""",
    "out of bounds": f"""{IMAGE}) {{
        first = Constant <value = bool[2] {{1, 0}}> ()  s = Sin(x)  y = Where(first, x, s)""",
    "CumSum nodes that differ": f"""{IMAGE}) <int32 axis = {{1}}> {{
        s = CumSum <reverse = 1> (x, axis)  y = CumSum <exclusive = 1> (s, axis)""",
    **{
        f"{op} nodes that differ": f"{IMAGE}) {{ s = {op} <alpha = 0.3> (x)  y = {op} <alpha = 0.7> (s)"
        for op in ("Elu", "HardSigmoid", "Selu", "ThresholdedRelu")
    },
    **{
        f"{name} clashes": f"{IMAGE}) {{ {name} = Sin(x)  y = Mul({name}, x)"
        for name in ("GlobalNorm___0", "LossScalingRatio_0", "AutomaticLossScaleProxy___0")
    },
}


@pytest.mark.parametrize("fault", TRAPS)
def test_what_popart_refuses_or_misreads_is_avoided(fault):
    model = onnx.parser.parse_model(f'<ir_version: 6, opset_import: ["" : 11]> main ({TRAPS[fault]} }}')
    assert any(fault in sentence for sentence in violations(model))
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    x = np.random.default_rng(0).normal(0, 2, shape).astype(np.float32)
    assert_same_as_onnx(model, {"x": x}, gradsRequired=["x"], allowUnused=True)


@pytest.mark.parametrize("name", ["adamw", "batch_norm", "lora_dynamo"])
def test_a_step_trains_as_pytorch_does(name):
    stored = np.load(FIXTURES / f"{name}.npz")
    training = at_fixed_sizes(RUNS[name], "ipu", stored)
    reply = training.compile()
    assert violations(reply["stepGraph"]) == violations(reply["initGraph"]) == []
    assert max(differences(training, narrowed(dict(stored)))) < 1e-3


def test_a_step_cannot_rename_its_state():
    model = "main (float[2] x) => (float[2] y) <float[2] Step___w = {1, 2}> { y = Mul(x, Step___w) }"
    with pytest.raises(Refused, match="reserves part of its name"):
        compile_step(model, ["*"], target="ipu")
