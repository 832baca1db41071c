"""If, Loop and Scan against finite differences."""

import numpy as np
import pytest

from engine.errors import Refused
from tests.support.gradients import STRATEGIES, assert_close, autodiff, check_gradients, run, run_pair


def normal(*shape):
    return np.asarray(np.random.default_rng(sum(shape)).normal(size=shape) * 0.7)


BRANCHES = """g (bool c, double[N,3] x, double[3] u, double[N,3] v) => (double[N,3] y, double[N,3] z) {
  e = Exp(x)
  y, z = If(c) <
    then_branch = yes () => (double[N,3] a, double[N,3] p) { s = Sin(e)  a = Mul(s, u)  p = Tanh(a) },
    else_branch = no () => (double[N,3] b, double[N,3] q) { s = Mul(e, x)  b = Mul(s, v)  q = Identity(v) }>
}"""


@pytest.mark.parametrize("taken", [True, False])
def test_if_gives_zeros_for_what_the_taken_branch_ignores(taken):
    check_gradients(BRANCHES, {"c": np.array(taken), "x": normal(2, 3), "u": normal(3), "v": normal(2, 3) + 1})


def test_the_branch_not_taken_cannot_poison_the_gradient():
    model = """g (bool c, double[2] x) => (double[2] y) {
      y = If(c) <then_branch = yes () => (double[2] a) { l = Sqrt(x)  a = Mul(l, l) },
                 else_branch = no () => (double[2] b) { b = Mul(x, x) }> }"""
    check_gradients(model, {"c": np.array(False), "x": np.array([-1.0, 0.0])})


def test_a_branch_that_fits_only_other_sizes_is_accepted():
    model = """g (double[2,3] x) => (double[2,3] y) <int64[1] one = {1}> {
      s = Shape<start=1>(x)  c = Equal(s, one)  t = Reshape(x, s0)  s0 = Shape(x)
      y = If(c) <then_branch = yes () => (a) { a = Squeeze(t, one) }, else_branch = no () => (b) { b = Sin(t) }> }"""
    x = normal(2, 3)
    assert_close(run(autodiff(model)["bwdGraph"], {"Gradient___y": x, "x": x}), {"Gradient___x": x * np.cos(x)}, 1e-12)


@pytest.mark.parametrize("columns", [1, 3])
def test_branches_that_differ_in_rank(columns):
    model = """g (double[2,K] x) => (y) <int64[1] one = {1}> {
      s = Shape<start=1>(x)  c = Equal(s, one)  t = Sin(x)
      r = If(c) <then_branch = yes () => (a) { a = Squeeze(t, one) }, else_branch = no () => (b) { b = Exp(t) }>
      y = Mul(r, r) }"""
    check_gradients(model, {"x": normal(2, columns)})


RECURRENCE = """g (int64 n, double[N,2] h0, double[2,2] w, double[2] b) => (double[N,2] h, double[?,N,2] hs) {
  h, hs = Loop(n, "", h0) <body = step (int64 i, bool ci, double[N,2] hi) => (bool co, ho, double[N,2] out) {
    co = Identity(ci)  m = MatMul(hi, w)  k = Cast<to=11>(i)  t = Mul(b, k)  s = Add(m, t)
    ho = Tanh(s)  out = Mul(ho, hi)
  }>
}"""


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_loop_with_a_run_time_trip_count(trips):
    check_gradients(RECURRENCE, {"n": np.array(trips), "h0": normal(3, 2), "w": normal(2, 2), "b": normal(2)})


@pytest.mark.parametrize("provided", [["h"], ["hs"]])
def test_loop_with_one_output_provided(provided):
    feeds = {"n": np.array(3), "h0": normal(3, 2), "w": normal(2, 2), "b": normal(2)}
    check_gradients(RECURRENCE, feeds, gradsProvided=provided, gradsRequired=["w"])


def test_captured_weights_are_summed_in_constant_memory():
    reply = autodiff(RECURRENCE, gradsRequired=["w"])
    (loop,) = [node for node in reply["bwdGraph"].graph.node if node.op_type == "Loop"]
    assert len(loop.output) == len(loop.input) - 2, "every output is carried, none is stacked"


@pytest.mark.parametrize("start", [0.3, 50.0])
def test_while_loop_exits_early_or_never_starts(start):
    model = """g (double[2] x, double[2] rate) => (double[2] y) {
      cap = Constant<value = double {12}>()  t = ReduceSum<keepdims=0>(x)  go = Less(t, cap)
      y = Loop("", go, x) <body = step (int64 i, bool ci, double[2] v) => (bool co, double[2] o) {
        a = Mul(v, rate)  b = Sin(v)  o = Add(a, b)  s = ReduceSum<keepdims=0>(o)  co = Less(s, cap) }> }"""
    check_gradients(model, {"x": np.array([start, 0.5]), "rate": np.array([1.7, 1.3])})


@pytest.mark.parametrize("trips", [0, 3])
def test_carried_values_that_swap_pass_through_or_are_overwritten(trips):
    model = """g (int64 n, double[2] a, double[2] b, double[2] c, double[2] d, double[2] w) => (y, double[2] z) {
      y, p, z, q = Loop(n, "", a, b, c, d) <
        body = step (int64 i, bool ci, ai, bi, ki, di) => (bool co, ao, bo, ko, do) {
        co = Identity(ci)  ao = Mul(bi, di)  bo = Sin(ai)  ko = Exp(w)  do = Identity(di) }> }"""
    check_gradients(model, {"n": np.array(trips)} | {name: normal(2) + i for i, name in enumerate("abcdw")})


@pytest.mark.parametrize("trips", [0, 3])
def test_carried_value_that_grows(trips):
    model = """g (int64 n, double[1,2] x, double[2] w) => (double[?,2] y) {
      y = Loop(n, "", x) <body = step (int64 i, bool ci, double[?,2] v) => (bool co, double[?,2] o) {
        co = Identity(ci)  m = Mul(v, w)  s = Sin(m)  o = Concat<axis=0>(s, x) }> }"""
    check_gradients(model, {"n": np.array(trips), "x": normal(1, 2), "w": normal(2)})


def test_body_that_ignores_what_it_carries():
    model = """g (int64 n, double[2] x, double[2] w) => (double[2] y) {
      y = Loop(n, "", x) <body = step (int64 i, bool ci, v) => (bool co, o) { co = Identity(ci)  o = Exp(w) }> }"""
    for trips in (0, 2):
        check_gradients(model, {"n": np.array(trips), "x": normal(2), "w": normal(2)}, gradsRequired=["x"])


@pytest.mark.parametrize(
    "layout",
    [
        "",
        ", scan_input_directions=[1,0]",
        ", scan_output_directions=[1], scan_output_axes=[-1]",
        ", scan_input_axes=[1,-2], scan_input_directions=[0,1], scan_output_axes=[1]",
    ],
)
def test_scan_axes_and_directions(layout):
    model = f"""g (double[3] h0, double[T,T] xs, double[T,T] zs, double[3] w) => (h, ys) {{
      h, ys = Scan(h0, xs, zs) <num_scan_inputs=2{layout}, body = step (hi, x, z) => (ho, y) {{
        a = Mul(hi, w)  b = Add(a, x)  ho = Tanh(b)  y = Mul(ho, z) }}> }}"""
    check_gradients(model, {"h0": normal(3), "xs": normal(3, 3), "zs": normal(3, 3).T.copy(), "w": normal(3) + 1})


def test_if_within_loop_within_scan_within_function():
    model = """g (double[2] x, double[3,2] xs, double[2] w) => (double[2] y) {
      t = local.F(x, xs, w)  y = local.F(t, xs, w) }
    <domain: "local", opset_import: ["" : 18]>
    F (x, xs, w) => (y) {
      n = Constant<value_int=3>()  one = Constant<value_int=1>()
      y = Scan(x, xs) <num_scan_inputs=1, body = outer (double[2] h, double[2] s) => (double[2] o) {
        o = Loop(n, "", h) <body = inner (int64 i, bool ci, v) => (bool co, r) {
          co = Identity(ci)  odd = Equal(i, one)
          r = If(odd) <then_branch = yes () => (a) { m = Mul(v, w)  a = Sin(m) },
                       else_branch = no () => (b) { m = Add(v, s)  b = Tanh(m) }> }> }> }"""
    reply = check_gradients(model, {"x": normal(2), "xs": normal(3, 2), "w": normal(2) + 1})
    assert set(reply["calledGraphsGradInfo"]) == {"F", "outer", "inner", "yes", "no"}


NOISE = "r = RandomUniformLike<low=1.0, high=2.0>(x)  k = Sqrt(r)"
DRAWS = {
    "main": f"{NOISE}  y = Mul(x, k)",
    "function": "t = local.Noisy(x)  y = local.Noisy(t)",
    "branch": f"""y = If(c) <then_branch = yes () => (a) {{ {NOISE}  a = Mul(x, k) }},
                            else_branch = no () => (b) {{ b = Neg(x) }}>""",
    "body": f"""y = Loop(n, "", x) <body = step (int64 i, bool ci, v) => (bool co, o) {{
                  co = Identity(ci)  {NOISE}  o = Mul(v, k) }}>""",
    "nested": """y = Loop(n, "", x) <body = step (int64 i, bool ci, v) => (bool co, o) { co = Identity(ci)
                  o = If(c) <then_branch = yes () => (a) { a = local.Noisy(v) },
                             else_branch = no () => (b) { b = Neg(v) }> }>""",
    "scan": f"""y, z = Scan(x, steps) <num_scan_inputs=1, scan_output_axes=[1], body = step (v, s) => (o, p) {{
                  {NOISE}  o = Mul(v, k)  p = Neg(v) }}>""",
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("place", DRAWS)
@pytest.mark.parametrize("taken", [True, False])
def test_a_random_draw_is_saved_not_repeated(place, strategy, taken):
    """Each model multiplies x by noise, so the gradient of the same run is y / x."""
    model = f"""g (float[N] x, bool c) => (float[N] y) <int64 n = {{3}}, int64[2] steps = {{0, 0}}> {{ {DRAWS[place]} }}
    <domain: "local", opset_import: ["" : 18]> Noisy (x) => (y) {{ {NOISE}  y = Mul(x, k) }}"""
    x = np.arange(1, 6, dtype=np.float32)
    reply = autodiff(model, stitchStrategy=strategy)
    outputs, gradients = run_pair(reply, {"x": x, "c": np.array(taken)}, {"y": np.ones_like(x)})
    assert_close(gradients, {"x": outputs["y"] / x}, 1e-5)


def test_a_body_can_be_the_graph_to_differentiate():
    reply = autodiff(RECURRENCE, fwdGraphId="step")
    assert [entry["fwdId"] for entry in reply["bwdGraphInfo"]["expectedOutputs"]] == ["hi", "w", "b"]
    with pytest.raises(Refused, match="cannot take more outputs"):
        autodiff(RECURRENCE, fwdGraphId="step", stitchStrategy="AddFwdOutputs")
