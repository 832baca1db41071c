"""What the options of /autodiff and /stitch promise."""

import numpy as np
import pytest

from engine.errors import Refused
from tests.support.gradients import STRATEGIES, assert_close, assert_valid, autodiff, parse, run, run_pair, stitch

MODEL = """g (float[N,2] x, int64[1] n, float[2] idle) => (float[N,2] y, float total, int64[1] m)
<float[2,2] "layer.w" = {0.5, -1, 2, 0.25}, float[2] "layer.b" = {0.1, -0.2}, float val_7 = {3}> {
  p = MatMul(x, "layer.w")  h = Add(p, "layer.b")  s = Sin(h)  y = Mul(s, val_7)
  total = ReduceSum<keepdims=0>(y)  m = Neg(n)
}"""
X = np.array([[0.3, -1.2], [0.8, 0.4], [1.4, -0.6]], np.float32)
W = np.array([[0.5, -1], [2, 0.25]], np.float32)
FEEDS = {"x": X, "n": np.array([1]), "idle": np.ones(2, np.float32)}
SLOPE = 3 * np.cos(X @ W + [0.1, -0.2])
"""Of y in h."""
ONES = np.ones_like(X)


def ids(reply, side="expectedOutputs", kind="FwdGrad"):
    return [entry["fwdId"] for entry in reply["bwdGraphInfo"][side] if entry["type"] == kind]


def refusal(model=MODEL, **options):
    with pytest.raises(Refused) as raised:
        autodiff(model, **options)
    return raised.value


def test_defaults_are_the_reached_inputs_then_the_weights():
    reply = autodiff(MODEL)
    assert ids(reply) == ["x", "layer.w", "layer.b"]
    assert ids(reply, "expectedInputs") == ["y", "total"]
    assert [output.name for output in reply["bwdGraph"].graph.output][:2] == ["Gradient___x", "Gradient___layer.w"]
    assert reply["bwdGraphInfo"]["bwdGraphId"] == reply["bwdGraph"].graph.name == "g_bwd"


def test_statistics_are_left_out_unless_they_are_a_weight_too():
    model = """g (float[N,2] x) => (y) <float[2] ones = {1, 1}, float[2] b = {0, 0}, float[2] m = {3, 3}> {
      mean = Identity(m)  variance = Identity(ones)  y = BatchNormalization(x, ones, b, mean, variance) }"""
    assert ids(autodiff(model)) == ["x", "ones", "b"]
    assert ids(autodiff(model, gradsRequired=["m"])) == ["m"]


def test_the_backward_graph_receives_weights_and_holds_no_copy():
    reply = autodiff(MODEL, gradsRequired=["x"], stitchStrategy="RecomputeAllNonInputs")
    assert sorted(ids(reply, "expectedInputs", "Fwd")) == ["layer.b", "layer.w", "x"]
    assert not reply["bwdGraph"].graph.initializer


def test_any_initializer_that_is_named_is_a_weight():
    _, gradients = run_pair(autodiff(MODEL, gradsProvided=["y"], gradsRequired=["val_7"]), FEEDS, {"y": ONES})
    assert_close(gradients, {"val_7": np.sin(X @ W + [0.1, -0.2]).sum()}, 1e-5)


def test_patterns_expand_in_graph_order_and_repeats_get_a_suffix():
    assert ids(autodiff(MODEL, gradsRequired=["layer.b", "layer.*", "x"])) == ["layer.b", "layer.w", "x"]
    outputs = autodiff(MODEL, gradsRequired=["x", "x"])["bwdGraph"].graph.output
    assert [output.name for output in outputs] == ["Gradient___x", "Gradient___x_1"]


def test_a_provided_gradient_adds_to_what_flows_in_and_activations_can_be_required():
    reply = autodiff(MODEL, gradsProvided=["h", "y"], gradsRequired=["h", "x"])
    _, gradients = run_pair(reply, FEEDS, {"h": ONES, "y": ONES})
    assert_close(gradients, {"h": 1 + SLOPE, "x": (1 + SLOPE) @ W.T}, 1e-5)


def test_stop_gradients_cuts_the_flow_behind_a_tensor():
    reply = autodiff(MODEL, gradsProvided=["y"], gradsRequired=["p", "x"], stopGradients=["p"], allowUnused=True)
    assert_close(run_pair(reply, FEEDS, {"y": ONES})[1], {"p": SLOPE, "x": 0 * X}, 1e-5)
    assert ids(autodiff(MODEL, stopGradients=["p"])) == ["layer.b"]


def test_an_unused_provided_gradient_is_kept_with_a_warning():
    reply = autodiff(MODEL, gradsProvided=["idle", "y"], gradsRequired=["x"])
    assert ids(reply, "expectedInputs") == ["idle", "y"]
    assert "'idle'" in reply["warnings"][0]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_loss_is_seeded_within_the_joint_graph(strategy):
    options = {"loss": "total", "lossScaling": 8, "gradsRequired": ["x"], "stitchStrategy": strategy}
    joint = autodiff(MODEL, include=["jointGraph"], **options)["jointGraph"]
    assert_valid(joint)
    assert [output.name for output in joint.graph.output] == ["y", "total", "m", "Gradient___x"]
    assert_close(run(joint, FEEDS), {"Gradient___x": 8 * SLOPE @ W.T}, 1e-5)


def test_weights_as_inputs_come_before_the_provided_gradients():
    reply = autodiff(MODEL, gradsProvided=["y"], weights="inputs", include=["fwdGraph", "jointGraph"])
    names = ["x", "n", "idle", "layer.w", "layer.b"]
    assert [entry.name for entry in reply["fwdGraph"].graph.input] == names
    assert [entry.name for entry in reply["jointGraph"].graph.input] == [*names, "Gradient___y"]
    assert [tensor.name for tensor in reply["fwdGraph"].graph.initializer] == ["val_7"]


def test_derivatives_of_every_order_through_posting_again():
    model, wanted, x = parse("g (double[N] x) => (double[N] y) { y = Sin(x) }"), "y", np.array([0.3, 1.1])
    feeds = {"x": x}
    for expected in (np.cos(x), -np.sin(x), -np.cos(x), np.sin(x)):
        model = autodiff(model, gradsProvided=[wanted], gradsRequired=["x"], include=["jointGraph"])["jointGraph"]
        feeds[model.graph.input[-1].name], wanted = np.ones(2), model.graph.output[-1].name
        assert_close(run(model, feeds), {wanted: expected}, 1e-12)


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ({"gradsRequired": ["layer.v", "ghost"]}, "unknown_tensor", "'layer.v', 'ghost'. Did you mean 'layer"),
        ({"gradsRequired": ["head.*"]}, "unknown_tensor", "matches 'head.*'"),
        ({"stopGradients": [""]}, "unknown_tensor", "''"),
        ({"gradsRequired": ["x", "idle"]}, "required_gradient_unavailable", "'idle'"),
        ({"gradsRequired": ["n"], "allowUnused": True}, "required_gradient_unavailable", "float"),
        ({"gradsProvided": []}, "required_gradient_unavailable", "No provided gradient"),
        ({"gradsProvided": ["m"]}, "invalid_argument", "'m'"),
        ({"loss": "y"}, "invalid_argument", "float[N,2]"),
        ({"loss": "total", "gradsProvided": ["y"]}, "invalid_argument", "either"),
        ({"lossScaling": 2}, "invalid_argument", "loss"),
        ({"budget": {"savedBytes": 1}}, "invalid_argument", "Budgeted"),
        ({"fwdGraphId": "other"}, "unknown_graph", "'g'"),
    ],
)
def test_wrong_options_name_their_cause(options, code, cause):
    error = refusal(**options)
    assert (error.code, cause in error.detail) == (code, True), error.detail


CUSTOM = """<ir_version: 10, opset_import: ["" : 18, "my" : 1, "local" : 1]>
g (float[2] x, float[2] z) => (float[2] y, float[2] side) <float[2] a, float[2] c> {
  a = my.First(x)  b = local.F(a)  c = my.Third(b)  t = Sin(z)  y = Add(c, t)  side = my.Aside(x)
}
<domain: "local", opset_import: ["" : 18, "my" : 1]> F (p) => (q) { q = my.Second(p) }"""


def test_unsupported_operators_on_the_path_are_listed_at_once():
    error = refusal(CUSTOM, gradsProvided=["y"])
    assert (error.code, error.facts["ops"]) == ("unsupported_op", ["my::First", "my::Second", "my::Third"])


def test_unsupported_operators_off_the_path_are_left_alone():
    forward = autodiff(CUSTOM, gradsRequired=["z"])["fwdGraph"]
    assert [node.op_type for node in forward.graph.node] == ["First", "F", "Third", "Sin", "Add", "Aside"]
    assert [entry.name for entry in forward.graph.value_info] == ["a", "c"]


def test_stitch_lists_every_unstitchable_index():
    reply = autodiff(MODEL, gradsProvided=["y"], gradsRequired=["x"], stitchStrategy="Unstitched")
    with pytest.raises(Refused) as raised:
        stitch(reply, stitchIndices=[0, 9, -1])
    first, *others = raised.value.facts["inputs"]
    assert (first["index"], first["name"], first["fwdId"], first["type"]) == (0, "Gradient___y", "y", "FwdGrad")
    assert [fault["index"] for fault in others] == [9, -1]


def test_stitch_takes_a_backward_graph_whose_names_are_its_own():
    """Position is the contract: here `t` stands for the forward `u`, and `x` is an inner tensor."""
    forward = parse("g (double[2] x) => (double[2] y) { t = Neg(x)  u = Neg(t)  y = Sin(u) }")
    backward = parse("b (double[2] g, double[2] t) => (double[2] d) { x = Cos(t)  d = Mul(g, x) }")
    info = {
        "expectedInputs": [{"fwdId": "y", "type": "FwdGrad"}, {"fwdId": "u", "type": "Fwd"}],
        "expectedOutputs": [{"fwdId": "x", "type": "FwdGrad"}],
    }
    reply = stitch({"fwdGraph": forward, "bwdGraph": backward, "bwdGraphInfo": info}, stitchStrategy="RecomputeMinimal")
    x = np.array([0.3, 1.1])
    assert_close(run_pair(reply, {"x": x}, {"y": np.ones(2)})[1], {"x": np.cos(x)}, 1e-12)
