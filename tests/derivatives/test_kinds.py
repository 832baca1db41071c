"""Each kind, whole and for each sample, against finite differences of the model."""

import numpy as np
import pytest

from engine.derivatives.kinds import Kinds
from engine.errors import Refused
from tests.derivatives.running import derivative, differences, operators, results, second_differences
from tests.support.gradients import assert_close, parse, run

rng = np.random.default_rng(0)
NET = """net (double[N, 3] x, double[3, 2] w, double[N, 2] t) => (double[N, 2] y, double loss) {
    h = MatMul(x, w)  y = Tanh(h)  d = Sub(y, t)  s = Mul(d, d)  loss = ReduceMean <keepdims = 0> (s)
}"""
MIXING = """g (double[N, 3] x, double[3, 2] w, double[N, 2] t) => (double[N, 2] y, double loss) <int64[1] rows = {0}> {
    h = MatMul(x, w)  m = ReduceSum(h, rows)  p = Mul(h, m)  y = Sin(p)
    s = Mul(y, t)  loss = ReduceSum <keepdims = 0> (s)
}"""
CALLING = """g (double[N, 3] x, double[3, 2] w, double[N, 2] t) => (double[N, 2] y, double loss) <double zero = {0}> {
    h = local.layer(x, w)  total = ReduceSum <keepdims = 0> (h)  c = Greater(total, zero)
    y = If (c) <then_branch = a () => (double[N, 2] r) { r = Mul(h, h) },
        else_branch = b () => (double[N, 2] q) { q = Exp(h) }>
    s = Mul(y, t)  loss = ReduceSum <keepdims = 0> (s)
}
<domain: "local", opset_import: ["" : 18]> layer (a, b) => (c) { p = MatMul(a, b)  c = Sin(p) }"""
LOOPING = """g (double[N, 3] x, double[3, 2] w, double[N, 2] t) => (double[N, 2] y, double loss) <int64 n = {3}> {
    h = MatMul(x, w)
    y, all = Loop (n, "", h) <body = b (int64 i, bool c, double[N, 2] a) => (bool d, double[N, 2] k, double[N, 2] e) {
        d = Identity(c)  p = Mul(a, h)  k = Sin(p)  e = Mul(k, t)
    }>
    loss = ReduceSum <keepdims = 0> (all)
}"""
SCANNING = """g (double[N, 3] x, double[3, 2] w, double[N, 2] t) => (double[N, 2] y, double loss) <int64[1] one = {1}> {
    y, all = Scan (t, x, w) <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
        scan_output_axes = [1],
        body = b (double[N, 2] a, double[N] u, double[2] v) => (double[N, 2] k, double[N, 2] e) {
        column = Unsqueeze(u, one)  p = Mul(column, v)  q = Add(a, p)  k = Tanh(q)  e = Mul(k, k)
    }>
    loss = ReduceSum <keepdims = 0> (all)
}"""
SELECTING = """g (double[N, 3] x, double[3, 2] w, double[N, 2] t) => (double[N, 2] y, double loss)
    <double zero = {0}, int64[1] flat = {-1}> {
    h = MatMul(x, w)  v = Reshape(h, flat)  c = Greater(v, zero)  kept = Compress(v, c)  s = Sin(kept)
    loss = ReduceSum <keepdims = 0> (s)  p = Mul(t, h)  y = Mul(p, loss)
}"""
COUNT = "top = ReduceMax <keepdims = 0> (t)  z = Sub(top, top)  none = Cast <to = 7> (z)  m = Add(n, none)"
COUNTING = LOOPING.replace("y, all = Loop (n,", f"{COUNT}  y, all = Loop (m,")
"""Only the run knows its number of trips."""
MODELS = {
    "net": NET,
    "counting": COUNTING,
    "mixing": MIXING,
    "calling": CALLING,
    "loop": LOOPING,
    "scan": SCANNING,
    "selecting": SELECTING,
}
FEEDS = {"x": rng.normal(size=(4, 3)), "w": rng.normal(size=(3, 2)) / 2, "t": rng.normal(size=(4, 2))}
TANGENTS = {name: rng.normal(size=x.shape) for name, x in FEEDS.items()}
KINDS = ["jvp", "jacobian", "hessian", "hvp", "laplacian"]
WRT = ["x", "w"]


def expected(model, kind, feeds, tangents):
    if kind == "jacobian":
        return [differences(model, feeds, of, x) for of in ("y", "loss") for x in WRT]
    if kind == "jvp":
        along = [[np.tensordot(differences(model, feeds, of, x), tangents[x], 2) for x in WRT] for of in ("y", "loss")]
        return [np.asarray(sum(parts)) for parts in along]
    if kind == "hvp":
        return [
            sum(np.tensordot(second_differences(model, feeds, "loss", a, b), tangents[b], 2) for b in WRT) for a in WRT
        ]
    blocks = [second_differences(model, feeds, "loss", x, x) for x in WRT]
    return blocks if kind == "hessian" else [np.einsum("ijij", block) for block in blocks]


def request(kind, **options):
    return {"of": ["y", "loss"] if kind in KINDS[:2] else ["loss"], "wrt": WRT, **options}


def assert_results(reply, model, wanted):
    assert_close(dict(enumerate(results(reply, FEEDS, TANGENTS))), dict(enumerate(wanted)), 1e-5)
    graph = reply["graph"].graph
    assert [x.name for x in graph.input] == [*FEEDS, *(entry["input"] for entry in reply["tangents"])]
    assert [y.name for y in graph.output] == ["y", "loss", *(entry["output"] for entry in reply["results"])]
    outputs = run(reply["graph"], FEEDS | {entry["input"]: TANGENTS[entry["wrt"]] for entry in reply["tangents"]})
    assert_close(outputs, run(model, FEEDS), 1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_each_kind(name, kind):
    model = parse(MODELS[name])
    assert_results(derivative(model, kind, **request(kind)), model, expected(model, kind, FEEDS, TANGENTS))


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize(
    ("kind", "of", "wrt"),
    [
        ("jacobian", "y loss", "w b"),
        ("jacobian", "b2 loss", "x w b"),
        ("hessian", "loss", "x w b"),
        ("laplacian", "loss", "w b"),
    ],
)
def test_small_tensors_of_a_large_graph_share_one_map(kind, of, wrt, per_sample, monkeypatch):
    model = NET.replace("t) =>", "t, double[2] b) =>")
    model = model.replace("y = Tanh(h)", "b2 = Sin(b)  k = Mul(h, b2)  y = Tanh(k)")
    options = {"of": of.split(), "wrt": wrt.split(), "allowUnused": True, "dims": {"N": 40}}
    options |= {"perSample": True, "dataInputs": ["x", "t"]} if per_sample else {}
    apart = derivative(model, kind, **options)
    monkeypatch.setattr("engine.derivatives.kinds.MOST_COPIED_NODES", 0)
    shared, feeds = derivative(model, kind, **options), FEEDS | {"b": np.array([0.3, -0.8])}
    assert shared["graph"] != apart["graph"]
    assert_close(dict(enumerate(results(shared, feeds))), dict(enumerate(results(apart, feeds))), 1e-12)


@pytest.mark.parametrize(
    ("name", "calls"), [("loop", "Loop Scan"), ("counting", "Loop Loop"), ("scan", "Scan Scan"), ("calling", "If")]
)
def test_forward_mode_runs_no_backward_pass(name, calls):
    emitted = operators(derivative(MODELS[name], "jvp", **request("jvp"))["graph"])
    assert [operator for operator in emitted if operator in ("If", "Loop", "Scan")] == calls.split()


def for_each_sample(model, kind):
    def row(arrays, at):
        return {name: x if name == "w" else x[at : at + 1] for name, x in arrays.items()}

    samples = [expected(model, kind, row(FEEDS, at), row(TANGENTS, at)) for at in range(4)]
    return [np.stack([np.squeeze(y) for y in result]) for result in zip(*samples)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_each_kind_for_each_sample(name, kind):
    model = parse(MODELS[name])
    assert_results(derivative(model, kind, **request(kind, perSample=True)), model, for_each_sample(model, kind))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("target", ["static", "onnxruntime"])
def test_targets(target, per_sample, kind):
    model = parse(NET)
    reply = derivative(model, kind, **request(kind, perSample=per_sample, target=target, dims={"N": 4}))
    assert_results(reply, model, for_each_sample(model, kind) if per_sample else expected(model, kind, FEEDS, TANGENTS))
    assert target != "static" or not {"Shape", "Scan", "Loop"} & set(operators(reply["graph"]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("target", ["onnx", "ipu"])
def test_verify_passes(kind, per_sample, target):
    reply = derivative(NET, kind, **request(kind, perSample=per_sample, verify={}, target=target, dims={"N": 4}))
    assert reply["verification"]["status"] == "passed"
    assert [check["fwdId"] for check in reply["verification"]["tensors"]] == WRT


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("per_sample", [False, True])
def test_verify_catches_a_result_that_is_one_percent_off(kind, per_sample, monkeypatch):
    add = Kinds._add
    monkeypatch.setattr(Kinds, "_add", lambda self, editor, value, *rest: add(self, editor, value * 1.01, *rest))
    with pytest.raises(Refused) as refusal:
        derivative(NET, kind, **request(kind, perSample=per_sample, verify={}))
    assert (refusal.value.code, refusal.value.facts["tensors"]) == ("verification_failed", WRT)


def test_a_sort_of_open_length_keeps_the_batch_axis_known():
    model = """g (float[N,T] x) => (float[N,T] y) {
      k = Shape <start = 1> (x)  y, order = TopK(x, k) }"""
    x = np.array([[1, 3, 2], [6, 5, 4]], np.float32)
    (jacobian,) = results(derivative(model, "jacobian", perSample=True), {"x": x})
    assert np.array_equal(jacobian, np.eye(3)[np.argsort(-x)])
