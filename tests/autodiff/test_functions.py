"""Model-local functions, and gradients that the user gives."""

import numpy as np
import onnx
import pytest

from engine.errors import Refused
from engine.formats import encode
from tests.support.gradients import (
    STRATEGIES,
    assert_close,
    autodiff,
    check_gradients,
    finite_differences,
    parse,
    run,
    run_pair,
)

LOCAL = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
X = np.array([[0.3, -1.2], [0.8, 0.4], [1.4, -0.6]])
W = np.array([[0.5, -0.7], [0.9, 0.2]])


def names(model):
    return sorted(function.name for function in model.functions)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_repeated_block_gets_one_backward_block(strategy):
    calls = "  ".join(f"h{i + 1} = local.Block(h{i}, w)" for i in range(32))
    model = f"""g (double[N,2] h0, double[2,2] w) => (double[N,2] h32) {{ {calls} }}
    {LOCAL} Block (x, m) => (y) {{ z = MatMul(x, m)  s = Sin(z)  y = Tanh(s) }}"""
    reply = check_gradients(model, {"h0": X, "w": W * 2}, [strategy], gradsRequired=["w"])
    assert names(reply["fwdGraph"]) == ["Block"]
    assert names(reply["bwdGraph"]).count("Block_bwd") == 1
    assert [node.op_type for node in reply["bwdGraph"].graph.node].count("Block_bwd") == 32
    assert list(reply["calledGraphsGradInfo"]) == ["Block"]


def test_attributes_and_types_give_specializations():
    model = f"""g (double[N,2] x, double[2] v) => (y, z) {{
      a = local.Scale<by=2.0>(x)  b = local.Scale(a)  y = local.Scale<by=2.0>(b)  z = local.Scale<by=2.0>(v) }}
    {LOCAL} Scale <by: float = -0.5> (x) => (y) {{
      k = Constant<value_float: float = @by>()  c = CastLike(k, x)  m = Mul(x, c)  y = Sin(m) }}"""
    reply = check_gradients(model, {"x": X, "v": W[0]})
    assert sorted(reply["calledGraphsGradInfo"]) == names(reply["fwdGraph"]) == ["Scale", "Scale_1", "Scale_2"]


def test_nested_shared_callees_overloads_and_older_opsets():
    model = parse(f"""g (double[N,2] x) => (y) {{
      a = local.Outer(x)  b = local.Inner(a)  c = local.Other(b)  y = Mul(a, c) }}
    {LOCAL} Outer (x) => (y) {{ t = local.Inner(x)  u = local.Inner(t)  y = Mul(t, u) }}
    <domain: "local", opset_import: ["" : 11]> Inner (x) => (y) {{
      m = ReduceMean<axes=[1]>(x)  s = Squeeze<axes=[1]>(m)  u = Unsqueeze<axes=[1]>(s)  e = Sin(u)  y = Mul(x, e) }}
    {LOCAL} Other (x) => (y) {{ y = Exp(x) }}""")
    model.functions[2].name = model.graph.node[2].op_type = "Inner"
    model.functions[2].overload = model.graph.node[2].overload = "exp"
    oracle = parse("""g (double[N,2] x) => (y) <int64[1] one = {1}> {
      m0 = ReduceMean(x, one)  e0 = Sin(m0)  t = Mul(x, e0)  m1 = ReduceMean(t, one)  e1 = Sin(m1)  u = Mul(t, e1)
      a = Mul(t, u)  m2 = ReduceMean(a, one)  e2 = Sin(m2)  b = Mul(a, e2)  c = Exp(b)  y = Mul(a, c) }""")
    expected = run_pair(check_gradients(oracle, {"x": X}), {"x": X}, {"y": X})[1]
    for strategy in STRATEGIES:
        reply = autodiff(model, stitchStrategy=strategy)
        assert_close(run_pair(reply, {"x": X}, {"y": X})[1], expected, 1e-9)
        assert sorted(reply["calledGraphsGradInfo"]) == ["Inner", "Inner_1", "Outer"]


def test_omitted_inputs_and_unused_outputs():
    model = f"""g (double[N,2] x, double[2,2] w) => (y) {{ y, unused = local.Affine(x, w) }}
    {LOCAL} Affine (x, w, b) => (y, z) {{ m = Gemm(x, w, b)  y = Sin(m)  z = Exp(y) }}"""
    check_gradients(model, {"x": X, "w": W})


def test_a_function_as_the_graph_serves_and_amends_all_its_calls():
    model = f"""g (double[3,2] x, double[2,2] w) => (y, z) {{ y = local.F(x)  z = local.F(w) }}
    {LOCAL} F (a) => (b) {{ t = Sin(a)  b = Sin(t) }}"""
    reply = autodiff(model, fwdGraphId="F")
    assert [len(node.output) for node in reply["fwdGraph"].graph.node] == [2, 2]
    for a in (X, W):
        gradient = run(reply["bwdGraph"], {"Gradient___b": np.ones_like(a), "a": a, "t": np.sin(a)})
        assert_close(gradient, {"Gradient___a": np.cos(np.sin(a)) * np.cos(a)}, 1e-12)


def entry(inputs, outputs, text=None, **fields):
    """Names that start with d are gradients: `dy` is that of y."""
    connections = [
        [{"fwdId": n.removeprefix("d"), "type": "FwdGrad" if n[0] == "d" else "Fwd"} for n in side.split()]
        for side in (inputs, outputs)
    ]
    graph = {"bwdGraph": encode(parse(text), "text")} if text else {}
    return {"expectedInputs": connections[0], "expectedOutputs": connections[1], **graph, **fields}


ROUNDING = f"""g (double[N,2] x, double[2] v) => (y) {{ r = local.Quantize(x)  s = local.Quantize(v)  y = Mul(r, s) }}
{LOCAL} Quantize (a) => (b) {{ b = Round(a) }}
{LOCAL} Through (g) => (h) {{ h = Identity(g) }}"""
IDENTITY = "b (double[N,2] g) => (double[N,2] h) { h = Identity(g) }"


@pytest.mark.parametrize(
    "custom",
    [
        {"Quantize": entry("db", "da", IDENTITY)},
        {"Quantize": entry("db", "da", bwdGraphId="Through")},
        {"local::Quantize": entry("db", "da", bwdGraphId="Through")},
    ],
)
def test_a_straight_through_estimator_serves_every_specialization(custom):
    reply = autodiff(ROUNDING, calledGraphsGradInfo=custom)
    v = np.array([1.7, -2.8])
    _, gradients = run_pair(reply, {"x": X, "v": v}, {"y": np.ones_like(X)})
    assert_close(gradients, {"x": np.round(v) + 0 * X, "v": np.round(X).sum(0)}, 0)


def test_a_custom_gradient_opens_a_path_that_the_function_lacks():
    model = f"""g (double[N,2] x) => (y) {{ y = local.Step(x) }}
    {LOCAL} Step (a) => (b) {{ t = Tanh(a)  n = Neg(t)  c = Greater(t, n)  b = Cast<to=11>(c) }}"""
    custom = entry("db t", "da", "b (double[N,2] g, double[N,2] t) => (h) { h = Mul(g, t) }")
    for strategy in STRATEGIES:
        reply = autodiff(model, calledGraphsGradInfo={"Step": custom}, stitchStrategy=strategy)
        assert_close(run_pair(reply, {"x": X}, {"y": X})[1], {"x": X * np.tanh(X)}, 1e-9)


@pytest.mark.parametrize("spelling", [("dq x", "dx"), ("doutput0 input0", "dinput0")])
def test_a_custom_operator_takes_its_gradient_from_the_request(spelling):
    model = """<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
    g (float[N,2] x) => (float[N,2] y) { q = com.microsoft.QuickGelu<alpha=1.0>(x)  y = Tanh(q) }"""
    backward = """b (float[N,2] g, float[N,2] x) => (h) <float one = {1}> {
      s = Sigmoid(x)  c = Sub(one, s)  t = Mul(x, c)  u = Add(t, one)  d = Mul(s, u)  h = Mul(g, d) }"""
    custom = {"com.microsoft::QuickGelu": entry(*spelling, backward)}
    check_gradients(model, {"x": X.astype(np.float32)}, calledGraphsGradInfo=custom)


@pytest.mark.parametrize(
    ("custom", "code", "cause"),
    [
        ({"Nothing": entry("db", "da", IDENTITY)}, "unknown_graph", "Nothing"),
        ({"my::Op": entry("db", "da", IDENTITY)}, "unknown_graph", "my::Op"),
        ({"Quantize": entry("db", "da", bwdGraphId="Absent")}, "unknown_graph", "Absent"),
        ({"Quantize": entry("dz", "da", IDENTITY)}, "unknown_tensor", "'z'"),
        ({"Quantize": entry("db a", "da", IDENTITY)}, "invalid_grad_info", "has 1 inputs"),
        ({"Quantize": entry("db", "db", IDENTITY)}, "invalid_grad_info", "not among the inputs"),
        ({"Quantize": entry("db", "a", IDENTITY)}, "invalid_grad_info", "FwdGrad"),
        ({"Quantize": entry("b", "da", IDENTITY)}, "invalid_grad_info", "does not take the gradient"),
        ({"Quantize": entry("db", "da", IDENTITY.replace("double", "float"))}, "invalid_grad_info", "input 0"),
        ({"Quantize": entry("db", "da", IDENTITY.replace("Identity", "ReduceSum"))}, "invalid_grad_info", "output 0"),
    ],
)
def test_a_custom_gradient_is_checked_against_the_signature(custom, code, cause):
    with pytest.raises(Refused, match=cause) as refusal:
        autodiff(ROUNDING, calledGraphsGradInfo=custom)
    assert refusal.value.code == code


def test_a_custom_gradient_may_not_leave_out_a_needed_input():
    model = (
        f"g (double[N,2] x, double[N,2] w) => (y) {{ y = local.F(x, w) }} {LOCAL} F (a, k) => (b) {{ b = Mul(a, k) }}"
    )
    custom = {"F": entry("db", "da", IDENTITY)}
    autodiff(model, calledGraphsGradInfo=custom, gradsRequired=["x"])
    with pytest.raises(Refused, match="'k' is needed"):
        autodiff(model, calledGraphsGradInfo=custom)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_called_graphs_grad_info_can_be_posted_back(strategy):
    model = f"""g (double[N,2] x, double[2,2] w, bool c) => (double[N,2] y) {{
      t = local.Outer(x, w)
      y = If(c) <then_branch = yes () => (a) {{ a = local.Inner(t) }}, else_branch = no () => (b) {{ b = Exp(t) }}> }}
    {LOCAL} Outer (x, w) => (y) {{ m = MatMul(x, w)  i = local.Inner(m)  y = Sin(i) }}
    {LOCAL} Inner (x) => (y) {{ s = Sin(x)  y = Sin(s) }}"""
    feeds = {"x": X, "w": W, "c": np.array(True)}
    first = check_gradients(model, feeds, [strategy])
    custom = {
        key: info | {"bwdGraph": encode(info["bwdGraph"], "onnx")}
        for key, info in first["calledGraphsGradInfo"].items()
    }
    second = autodiff(first["fwdGraph"], gradsProvided=["y"], calledGraphsGradInfo=custom, stitchStrategy=strategy)
    onnx.checker.check_model(second["bwdGraph"], full_check=True)
    assert_close(run_pair(second, feeds, {"y": X})[1], run_pair(first, feeds, {"y": X})[1], 1e-12)


@pytest.mark.parametrize("strategy", ["SafeAddFwdOutputs", "RecomputeMinimal"])
def test_the_entry_of_a_scan_that_reads_fed_weights_can_be_posted_back(strategy):
    model = """g (double[N,2] x, double[2] h) => (double[N,2] y) <double[2,2] w = {0.5, -0.7, 0.9, 0.2}> {
      last, y = Scan(h, x) <num_scan_inputs = 1, body = cell (before, row) => (after, out) {
        m = MatMul(before, w)  s = Add(m, row)  after = Sin(s)  out = Tanh(after) }> }"""
    feeds, options = {"x": X, "h": X[0], "w": W}, {"gradsRequired": ["x", "h", "w"], "stitchStrategy": strategy}
    first = autodiff(model, weights="inputs", **options)
    custom = {
        key: info | {"bwdGraph": encode(info["bwdGraph"], "onnx")}
        for key, info in first["calledGraphsGradInfo"].items()
    }
    second = autodiff(first["fwdGraph"], gradsProvided=["y"], calledGraphsGradInfo=custom, **options)
    expected = finite_differences(first["fwdGraph"], feeds, {"y": X}, ["x", "h", "w"])
    assert_close(run_pair(second, feeds, {"y": X})[1], expected, 1e-6)
