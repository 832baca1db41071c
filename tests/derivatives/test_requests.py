"""What a request may say, and what is refused."""

import numpy as np
import pytest
from onnx import numpy_helper

from engine.errors import Refused
from tests.derivatives.running import derivative, operators, results, slopes
from tests.support.gradients import assert_close, parse, run

rng = np.random.default_rng(0)
X, V = np.array([0.8, -2.3, 1.4]), np.array([1.0, 2.0, -1.0])


def refusal(model, kind, **options):
    with pytest.raises(Refused) as raised:
        derivative(model, kind, **options)
    return raised.value


def of_x(body, kind, x=X, functions="", **options):
    """The one result, for a model from the vector `x` to `y`."""
    reply = derivative(f"g (double[N] x) => (double[N] y) {{ {body} }} {functions}", kind, **options)
    [result] = results(reply, {"x": x}, {"x": V})
    return result


def perceptron(inputs, outputs, hidden=32):
    model = parse(
        f"g (float[N, {inputs}] x) => (float[N, {outputs}] y) {{ h = MatMul(x, a)  t = Tanh(h)  y = MatMul(t, b) }}"
    )
    for name, shape in (("a", (inputs, hidden)), ("b", (hidden, outputs))):
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.3, shape).astype(np.float32), name))
    return model


def test_the_defaults_are_every_output_input_and_weight():
    reply = derivative(perceptron(3, 2), "jacobian")
    assert reply["results"] == [{"output": f"Jacobian___y___{x}", "of": "y", "wrt": x} for x in "xab"]
    assert (reply["tangents"], reply["warnings"]) == ([], [])


def test_weights_that_become_inputs_stand_before_the_tangents():
    graph = derivative(perceptron(3, 2), "jvp", wrt=["x", "b*"], weights="inputs")["graph"].graph
    assert ([x.name for x in graph.input], len(graph.initializer)) == (["x", "a", "b", "Tangent___x", "Tangent___b"], 0)


def test_forward_mode_leaves_no_trace_of_the_backward_graph():
    model = """g (float[2, 1, 4, 4] x, float[3, 1, 3, 3] w, float[3] b) => (float[2, 3, 2, 2] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w, b)  e = Sin(c)
        y = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (e)
    }"""
    emitted = operators(derivative(model, "jvp", wrt=["x"])["graph"])
    assert sorted(emitted) == ["AveragePool", "AveragePool", "Conv", "Conv", "Cos", "Mul", "Sin"]


def test_a_relu_of_images_masks_its_tangent_with_a_step_that_has_no_slope():
    model = """g (float[1, 1, 1, 6] x) => (float[1, 1, 1, 6] y) <float[1, 1, 1, 1] w = {1}> {
        c = Conv(x, w)  y = Relu(c) }"""
    x, t = np.float32([[[[-1, -1e-30, 0, 1e-30, 1e30, np.inf]]], [[[1, 2, 3, 4, 5, 6]]]])[:, None]
    reply = derivative(model, "jvp", wrt=["x"])
    assert "Greater" not in operators(reply["graph"])
    np.testing.assert_array_equal(results(reply, {"x": x}, {"x": t})[0].ravel(), [0, 0, 0, 4, 5, 6])
    again = derivative(reply["graph"], "jacobian", of=["Jvp___y"], wrt=["x"], allowUnused=True)
    assert not results(again, {"x": x, "Tangent___x": t})[0].any()


def test_a_tangent_takes_no_pass_for_a_sign_or_a_count():
    model = parse("""g (double[N, 3] x) => (double[N, 3] y) <double[3] w = {1, 2, 3}> {
        h = LayerNormalization(x, w)  y = Softmax(h) }""")
    feeds, direction = ({"x": rng.normal(size=(2, 3))} for _ in range(2))
    reply = derivative(model, "jvp", wrt=["x"])
    assert_close({"y": results(reply, feeds, direction)[0]}, slopes(model, feeds, direction), 1e-3)
    emitted = operators(reply["graph"])
    assert ("Neg" in emitted, emitted.count("ReduceMean")) == (False, 4)


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 500), (500, 3)])
def test_a_jacobian_takes_the_cheaper_direction_and_one_forward_pass(inputs, outputs):
    options = {"wrt": ["x"], "perSample": True, "dims": {"N": 1}}
    emitted = operators(
        derivative(perceptron(inputs, outputs), "jacobian", budget={"peakBytes": 60_000}, **options)["graph"]
    )
    assert "Scan" not in emitted  # The dearer direction's unit vectors alone would take a megabyte.
    assert emitted.count("Tanh") == 1


@pytest.mark.parametrize("kind", ["jacobian", "hessian", "laplacian"])
@pytest.mark.parametrize(("per_sample", "limit"), [(False, 50_000), (True, 20_000), (True, 8_000)])
@pytest.mark.parametrize("target", ["onnx", "static"])
def test_chunks_give_what_the_whole_does(kind, per_sample, limit, target):
    model, options = perceptron(23, 29), {"wrt": ["x"], "perSample": per_sample, "dims": {"N": 5}, "target": target}
    whole = derivative(model, kind, **options)
    cut = derivative(model, kind, budget={"peakBytes": limit}, **options)
    assert "Scan" not in operators(whole["graph"])
    assert "Scan" in operators(cut["graph"]) if target == "onnx" else cut["graph"] != whole["graph"]
    for rows in (5, 1, 7) if target == "onnx" else (5,):
        feeds = {"x": rng.normal(size=(rows, 23)).astype(np.float32)}
        assert_close({kind: results(cut, feeds)[0]}, {kind: results(whole, feeds)[0]}, 1e-5)


@pytest.mark.parametrize("kind", ["jacobian", "hvp"])
@pytest.mark.parametrize("per_sample", [False, True])
def test_a_budget_that_is_too_small_says_what_would_do(kind, per_sample):
    model, options = perceptron(23, 29), {"wrt": ["x"], "dims": {"N": 5}, "perSample": per_sample}
    unmet = refusal(model, kind, budget={"peakBytes": 100}, **options)
    assert unmet.code == "budget_unmet"
    derivative(model, kind, budget=unmet.facts["least"], **options)
    assert refusal(model, kind, budget={"peakBytes": 10**6}).code == "missing_dims"


def test_the_hessian_of_a_million_weights_is_refused_but_its_products_are_not():
    model = "g (float[N, 1000] x, float[1000, 1000] w) => (float[N, 1000] y) { h = MatMul(x, w)  y = Tanh(h) }"
    refused = refusal(model, "hessian", wrt=["w"])
    assert (refused.code, refused.facts["bytes"]) == ("result_too_large", 4 * 10**12) and "hvp" in refused.detail
    assert refusal(model, "jacobian", wrt=["w"], perSample=True, dims={"N": 1000}).code == "result_too_large"
    assert "Scan" in operators(derivative(model, "laplacian", wrt=["w"])["graph"])
    assert derivative(model, "hvp", wrt=["w"])["tangents"] == [{"input": "Tangent___w", "wrt": "w"}]


TWO = "g (float[N] x, float[N] z, int64[N] i) => (float[N] a, float[N] b) { a = Sin(x)  b = Cos(x) }"


@pytest.mark.parametrize(
    ("kind", "options", "code"),
    [
        ("hessian", {}, "invalid_argument"),
        ("jvp", {"of": []}, "required_gradient_unavailable"),
        ("jvp", {"of": ["c"]}, "unknown_tensor"),
        ("jvp", {"wrt": ["i"]}, "required_gradient_unavailable"),
        ("jacobian", {"wrt": ["z"]}, "required_gradient_unavailable"),
        ("jacobian", {"dataInputs": ["x"]}, "invalid_argument"),
        ("jacobian", {"dataInputs": ["q"], "perSample": True}, "unknown_tensor"),
    ],
)
def test_refusals(kind, options, code):
    assert refusal(TWO, kind, **options).code == code


def test_a_tensor_that_nothing_depends_on_gets_zeros_if_that_is_allowed():
    reply = derivative(TWO, "jacobian", of=["a"], wrt=["z"], allowUnused=True)
    feeds = dict.fromkeys("xz", np.ones(2, np.float32)) | {"i": np.zeros(2, np.int64)}
    assert results(reply, feeds)[0].tolist() == [[0, 0], [0, 0]] and len(reply["warnings"]) == 2


def test_the_hessian_of_a_linear_function_is_zero():
    assert of_x("y = Add(x, x)", "hessian").tolist() == np.zeros((3, 3)).tolist()


VIEWED = "flat = Constant <value_ints = [-1]> ()  s = Reshape(x, flat)  q = Mul(x, x)  y = Mul(q, s)"


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("jvp", 2 * X * X * V),
        ("jacobian", np.diag(2 * X * X)),
        ("hvp", 2 * X * V),
        ("hessian", np.diag(2 * X)),
        ("laplacian", 2 * X.sum()),
    ],
)
def test_a_stopped_tensor_is_a_constant_at_every_order(kind, expected):
    np.testing.assert_allclose(of_x(VIEWED, kind, stopGradients=["s"], verify={}), expected)


def test_a_second_derivative_in_an_activation_that_is_a_view():
    body = "flat = Constant <value_ints = [-1]> ()  s = Reshape(x, flat)  y = Sin(s)"
    np.testing.assert_allclose(of_x(body, "hessian", wrt=["s"], verify={}), np.diag(-np.sin(X)))


QUANTIZE = '<domain: "local", opset_import: ["" : 18]> Quantize (a) => (b) { b = Round(a) }'


def through(body):
    graph = f'<ir_version: 10, opset_import: ["" : 18]> through (double[N] db) => (double[N] da) {{ {body} }}'
    ends = {f"expected{side}": [{"fwdId": x, "type": "FwdGrad"}] for side, x in (("Inputs", "b"), ("Outputs", "a"))}
    return {"calledGraphsGradInfo": {"Quantize": ends | {"bwdGraph": {"format": "text", "data": graph}}}}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("jvp", 4 * X.round() * V), ("jacobian", np.diag(4 * X.round())), ("hvp", 8 * V), ("hessian", 8 * np.eye(3))],
)
def test_a_custom_gradient_holds_in_either_direction_and_at_every_order(kind, expected):
    result = of_x("r = local.Quantize(x)  y = Mul(r, r)", kind, functions=QUANTIZE, **through("da = Add(db, db)"))
    np.testing.assert_allclose(result, expected)


@pytest.mark.parametrize("body", ["da = Tanh(db)", "da = Relu(db)", "da = Sign(db)", "da = Mul(db, db)"])
def test_a_custom_gradient_that_is_not_linear_has_no_forward_mode(body):
    model = f"""g (double[N] x) => (double[M] y) {{ r = local.Quantize(x)  y = Concat <axis = 0> (r, r) }} {QUANTIZE}"""
    assert "linear" in refusal(model, "jvp", **through(body)).detail
    [jacobian] = results(derivative(model, "jacobian", **through(body)), {"x": X})
    np.testing.assert_allclose(jacobian, np.tile(np.eye(3), (2, 1)) * (np.tanh(1) if "Tanh" in body else 1))


@pytest.mark.parametrize(
    ("body", "x", "slopes"),
    [
        ("y = Sqrt(x)", [0, 4, 1], [np.inf, 0.25, 0.5]),
        ("r = Sqrt(x)  y = Mul(r, x)", [1, 4, 9], [1.5, 3, 4.5]),
        (
            "z = Constant <value = double {0}> ()  c = Greater(x, z)  l = Log(x)  y = Where(c, l, x)",
            [0, -1, 2],
            [1, 1, 0.5],
        ),
        ("r = Reciprocal(x)  y = Tanh(r)", [0, 1, 1], [0, np.tanh(1) ** 2 - 1, np.tanh(1) ** 2 - 1]),
        ("e = Exp(x)  y = Sigmoid(e)", [1000, -1000, 1000], [0, 0, 0]),
        ("s = Mul(x, x)  y = Sqrt(s)", [0, -2, 3], [0, -1, 1]),
    ],
)
def test_zeros_beat_infinities_in_forward_mode_too(body, x, slopes):
    x = np.array(x, float)
    np.testing.assert_allclose(of_x(body, "jvp", x), slopes * V, equal_nan=False)
    twice = derivative(f"g (double[N] x) => (double[M] both) {{ {body}  both = Concat <axis = 0> (y, y) }}", "jacobian")
    np.testing.assert_allclose(results(twice, {"x": x})[0][:3], np.diag(slopes), equal_nan=False)


@pytest.mark.parametrize("per_sample", [False, True])
def test_outputs_and_results_come_from_the_same_draws(per_sample):
    model = """g (float[N, 50] x) => (float[N, 50] y) <float half = {0.5}, bool on = {1}> {
        d = Dropout(x, half, on)  noise = RandomUniformLike(x)  y = Mul(d, noise)
    }"""
    x = np.ones((3, 50), np.float32)
    y, slope = run(derivative(model, "jvp", perSample=per_sample)["graph"], {"x": x, "Tangent___x": x}).values()
    np.testing.assert_allclose(slope, y, 1e-6)
    assert (y == 0).any() and (y[0] != y[1]).any()


@pytest.mark.parametrize(
    ("inputs", "options", "warns"),
    [
        ("float[N, 3] x, float[N, 3] t, float[3, 3] w", {}, False),
        ("float[N, D] x, float[N, D] t, float[D, D] w", {}, False),
        ("float[N, 3] x, float[M, 3] t, float[3, 3] w", {}, True),
        ("float[?, 3] x, float[?, 3] t, float[3, 3] w", {}, True),
        ("float[3, 3] x, float[3, 3] t, float[3, 3] w", {}, True),
        ("float[3, 3] x, float[3, 3] t, float[3, 3] w", {"dataInputs": ["x", "t"]}, False),
    ],
)
def test_which_inputs_hold_samples(inputs, options, warns):
    model = f"g ({inputs}) => (float loss) {{ h = MatMul(x, w)  p = Mul(h, t)  loss = ReduceSum <keepdims = 0> (p) }}"
    feeds = {name: rng.normal(size=(3, 3)).astype(np.float32) for name in "xtw"}
    reply = derivative(model, "jacobian", wrt=["w", "h"], perSample=True, **options)
    of_w, of_h = results(reply, feeds)
    assert_close({"w": of_w, "h": of_h}, {"w": feeds["x"][:, :, None] * feeds["t"][:, None], "h": feeds["t"]}, 1e-6)
    assert bool(reply["warnings"]) == warns


def test_a_state_may_have_its_batch_second():
    model = "g (double[N, 2] x, double[3, N, 2] h) => (double[3, N, 2] y) { y = Mul(h, x) }"
    x, h = rng.normal(size=(4, 2)), rng.normal(size=(3, 4, 2))
    [jacobian] = results(derivative(model, "jacobian", wrt=["x"], perSample=True, verify={}), {"x": x, "h": h})
    np.testing.assert_allclose(jacobian, h.swapaxes(0, 1)[..., None] * np.eye(2))


def test_a_batch_that_is_fixed_at_one_is_dropped_too():
    reply = derivative("g (double[1, 3] x) => (double[1, 3] y) { y = Sin(x) }", "jacobian", perSample=True)
    np.testing.assert_allclose(results(reply, {"x": X[None]})[0], np.diag(np.cos(X))[None])


def test_a_model_that_holds_its_batch_size_has_no_batch_of_one():
    model = "g (float[4, 6] x) => (float[4, 2, 3] y) <int64[3] shape = {4, 2, 3}> { y = Reshape(x, shape) }"
    assert "open batch" in refusal(model, "jacobian", perSample=True).detail


BODY = {
    "fwdGraph": {
        "format": "text",
        "data": '<ir_version: 10, opset_import: ["" : 18]> g (float[N] x) => (float[N] y) { y = Mul(x, x) }',
    }
}


def test_the_route(client):
    reply = client.post("/derivative", json=BODY | {"kind": "HVP", "graphFormat": "text", "verify": {}}).json()
    assert reply["verification"]["passed"]
    assert reply["results"] == [{"output": "Hvp___x", "of": "y", "wrt": "x"}]
    assert run(parse(reply["graph"]["data"]), dict.fromkeys(["x", "Tangent___x"], np.ones(2, np.float32)))[
        "Hvp___x"
    ].tolist() == [2, 2]
    assert client.post("/derivative", json=BODY).json()["fields"] == ["kind"]


def test_execute_runs_a_derivative(client):
    request = BODY | {"derivative": {"kind": "jvp"}, "inputs": {"x": [1, 2]}, "tangents": {"x": [1, 10]}}
    reply = client.post("/execute", json=request).json()
    assert reply["outputs"][reply["results"][0]["output"]]["data"] == [2, 40]
    assert client.post("/execute", json=request | {"loss": "y"}).json()["code"] == "invalid_argument"
    assert client.post("/execute", json=request | {"tangents": {}}).status_code == 422


def test_execute_runs_a_graph_that_was_returned(client):
    graph = client.post("/derivative", json=BODY | {"kind": "jacobian"}).json()["graph"]
    reply = client.post("/execute", json={"fwdGraph": graph, "inputs": {"x": [1, 2]}, "gradsProvided": []}).json()
    assert reply["outputs"]["Jacobian___y___x"]["data"] == [2, 0, 0, 4]
