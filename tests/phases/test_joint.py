"""The phases of a joint graph give what the uncut graph gives."""

from functools import partial
from pathlib import Path
from zlib import crc32

import numpy as np
import onnx
import pytest

from engine.errors import Refused
from tests.models.samples import Sample
from tests.phases.models import bert, llama
from tests.phases.running import Phases, assert_same, least_of, sizes_of
from tests.support.gradients import autodiff, parse, run

MODELS = Path(__file__).parents[1] / "models"
EXPORTS = sorted((MODELS / "exports").glob("*.onnx"))
SHIPPED = ["fused_bert", "genai_llama_fp32_tied_past", "genai_llama_int4_prompt", "merged_gpt2_cached"]
STRATEGIES = ["SafeAddFwdOutputs", "RecomputeMinimal", "Budgeted"]
DIMS = {"batch": 2, "sequence": 8}


def check(model, feeds, seeds, choose_limit, **options):
    """Returns the reply. `seeds` are by position."""
    compile_with = partial(autodiff, model, dims=sizes_of(model, feeds), include=["jointGraph", "report"], **options)
    limit = choose_limit(least_of(compile_with))
    reply = compile_with(phases={"maxBytes": limit})
    plan, joint = reply["phases"], reply["jointGraph"]
    feeds = feeds | dict(zip(plan["inputs"][-len(seeds) :], seeds))
    feeds = {name: value.astype(plan["buffers"][name]["type"]) for name, value in feeds.items()}
    assert_same(Phases(reply, model, limit)(feeds), run(joint, feeds))
    assert reply["report"]["phases"]["peakBytes"] <= limit
    return reply


@pytest.mark.parametrize("path", EXPORTS + [MODELS / "shipped" / f"{x}.onnx" for x in SHIPPED], ids=lambda x: x.stem)
def test_any_limit_gives_the_uncut_results(path):
    sample, rng = Sample.load(path.with_suffix(".npz")), np.random.default_rng(crc32(path.stem.encode()))
    options = {"gradsProvided": list(sample.seeds), "gradsRequired": list(sample.gradients)}
    options |= {"stitchStrategy": str(rng.choice(STRATEGIES))}
    if path in EXPORTS:
        options["target"] = str(rng.choice(["onnx", "onnx", "onnxruntime", "static", "ipu"]))
    check(onnx.load(path), sample.inputs, sample.seeds.values(), lambda x: int(x * 8 ** rng.random() ** 2), **options)


def test_the_least_limit_is_met_and_one_byte_less_is_not():
    model, ids = llama(2), np.arange(16).reshape(2, 8)
    reply = check(model, {"input_ids": ids}, [np.ones((2, 8, 50))], lambda least: least)
    least = reply["report"]["phases"]["peakBytes"]
    with pytest.raises(Refused) as refusal:
        autodiff(model, dims=DIMS, phases={"maxBytes": least - 1})
    assert (refusal.value.code, refusal.value.facts) == ("budget_unmet", {"least": {"maxBytes": least}})


def test_a_graph_that_fits_is_one_phase():
    assert len(autodiff(llama(2), dims=DIMS, phases={"maxBytes": 10**9})["phases"]["steps"]) == 1


@pytest.mark.parametrize("family", [llama, bert])
@pytest.mark.parametrize(("limit", "most"), [(50_000, 14), (200_000, 8), (400_000, 8)])
def test_layers_share_their_graphs(family, limit, most):
    plan = autodiff(family(32, vocabulary=20), dims=DIMS, phases={"maxBytes": limit}, include=[])["phases"]
    assert len(plan["graphs"]) <= most < len(plan["steps"])


@pytest.mark.parametrize("family", [llama, bert])
def test_a_backward_phase_recomputes_its_layer_from_one_checkpoint(family):
    model, feeds = family(8, vocabulary=32), {"input_ids": np.arange(16).reshape(2, 8)}
    saving, recomputing = (
        check(model, feeds, [np.ones((2, 8, 32))], lambda _: 150_000, stitchStrategy=strategy)["report"]["phases"]
        for strategy in ("SafeAddFwdOutputs", "RecomputeMinimal")
    )
    checkpoint = 2 * 8 * 32 * 4
    assert recomputing["bufferBytes"] < 8 * 2 * checkpoint < saving["bufferBytes"] / 4
    assert recomputing["readBytes"] < saving["readBytes"]


def test_a_sparse_weight_is_built_in():
    model = parse("g (float[n,4] x) => (float[n,4] y) { a = Sin (x)  b = Mul (a, w)  y = Tanh (b) }")
    values, places = (
        onnx.numpy_helper.from_array(np.float32([2, 3]), "w"),
        onnx.numpy_helper.from_array(np.int64([0, 2])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [4]))
    check(model, {"x": np.ones((3, 4))}, [np.ones((3, 4))], lambda least: least)


def test_no_bytes_of_weights_are_needed_or_returned():
    model = llama(3, 2048, 8192, 16, 32000, data="absent.bin", absent=True)
    plan = autodiff(model, dims=DIMS, phases={"maxBytes": 900_000_000}, include=[])["phases"]
    assert plan["weights"] == [tensor.name for tensor in model.graph.initializer]
    assert not any(graph.graph.initializer for graph in plan["graphs"].values())


def test_every_size_must_be_given():
    with pytest.raises(Refused) as refusal:
        autodiff(llama(1), dims={"batch": 2}, phases={"maxBytes": 10**6})
    assert (refusal.value.code, refusal.value.facts) == ("missing_dims", {"dims": ["sequence"]})


AWKWARD = {
    "sizes that depend on data": """g (float[n,40] x) => (float[m,40] y) <float[40] w = {W}, int64[1] one = {1}> {
        zero = Constant <value_float = 0.0> ()  total = ReduceSum <keepdims = 0> (x, one)  keep = Greater (total, zero)
        rows = Compress <axis = 0> (x, keep)  a = Mul (rows, w)  b = Tanh (a)  s = Shape (b)
        flat = Flatten <axis = 0> (b)  c = Sin (flat)  d = Reshape (c, s)  y = Mul (d, b) }""",
    "a loop and a branch": """g (float[n,40] x) => (float[n,40] y)
        <float[40] w = {W}, int64 trips = {3}, bool go = {1}> {
        a = Tanh (x)
        b = Loop (trips, go, a) <body = body (int64 i, bool c, float[n,40] h) => (bool d, float[n,40] k) {
            d = Identity (c)  m = Mul (h, w)  k = Sin (m) }>
        top = ReduceMax <keepdims = 0> (b)  zero = Constant <value_float = 0.0> ()  up = Greater (top, zero)
        y = If (up) <then_branch = t () => (float[n,40] p) { p = Mul (b, a) },
                     else_branch = e () => (float[n,40] q) { q = Cos (b) }> }""",
    "functions": """g (float[n,40] x) => (float[n,40] y) <float[40] w = {W}> {
        a = local.f (x, w)  b = local.f (a, w)  y = local.f (b, w) }
        <domain: "local", opset_import: ["" : 18]> f (p, q) => (r) { m = Mul (p, q)  r = Tanh (m) }""",
    "a seed whose size is computed": """g (float[n,40] x) => (float[k,40] y) <float[40] w = {W}> {
        s = Constant <value_ints = [0]> ()  e = Constant <value_ints = [1000]> ()  by = Constant <value_ints = [2]> ()
        a = Mul (x, w)  b = Slice (a, s, e, s, by)  c = Concat <axis = 0> (b, a)  y = Tanh (c) }""",
}


@pytest.mark.parametrize(("name", "rows"), list(zip(AWKWARD, [3, 5, 5, 8])))
def test_awkward_graphs(name, rows):
    model = parse(AWKWARD[name].replace("{W}", str(set(np.linspace(0.5, 1.5, 40).tolist()))))
    x = np.random.default_rng(0).random((5, 40)) * [[1], [-1], [1], [-1], [1]]
    reply = check(model, {"x": x}, [np.ones((rows, 40))], lambda least: least)
    assert len(reply["phases"]["steps"]) > 1


ROLLED = """g (float[B,T] x) => (float[B,?] y) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1}> {
  length = Shape <start = 1> (x)  cut = Mod(back, length)
  head = Slice(x, zero, cut, one)  tail = Slice(x, cut, length, one)
  rolled = Concat <axis = 1> (tail, head)  s = Sin(rolled)  y = Mul(s, x) }"""


def test_a_seed_whose_size_only_numbers_settle():
    compiled = partial(autodiff, ROLLED, dims={"B": 3, "T": 4}, include=["jointGraph", "report"])
    x, limit = np.linspace(0, 2, 12, dtype=np.float32).reshape(3, 4), least_of(compiled)
    phases = Phases(compiled(phases={"maxBytes": limit}), parse(ROLLED), limit)
    expected = np.sin(np.roll(x, 1, 1)) + np.roll(np.cos(np.roll(x, 1, 1)) * x, -1, 1)
    np.testing.assert_allclose(phases({"x": x, "Gradient___y": np.ones_like(x)})["Gradient___x"], expected, atol=1e-6)
