"""Budgets and the order of nodes in a joint graph and in a training step."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from engine.errors import Refused
from schemas.budget import Report
from tests.cost.models import transformer
from tests.cost.test_budgeted import CONTROL, DROPOUT, NESTED, budgeted, least, random_graph
from tests.support.gradients import assert_close, assert_valid, autodiff, parse, run
from tests.training.runs import ADAMW, compile_step, first_state

SIZES = {"batch": 4, "length": 64}
SAVING = {"stitchStrategy": "SafeAddFwdOutputs"}
RECOMPUTING = {"stitchStrategy": "RecomputeMinimal"}
JOINT = ["jointGraph", "report"]


def dense_layers(count, width):
    body = " ".join(f"m{i} = MatMul(t{i}, w{i})  t{i + 1} = Tanh(m{i})" for i in range(count))
    model = parse(f"main (float[batch, {width}] t0) => (float[batch, {width}] t{count}) {{ {body} }}")
    weights = np.random.default_rng(0).standard_normal((count, width, width), np.float32) * width**-0.5
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{i}") for i, w in enumerate(weights))
    return model


def optimized(model, folder):
    settings = ort.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(folder / "optimized.onnx"), 3
    ort.InferenceSession(model.SerializeToString(), settings)
    return onnx.load(settings.optimized_model_filepath).graph


@pytest.mark.parametrize(
    "model",
    [random_graph(6, 8), random_graph(7, 40), NESTED, CONTROL, DROPOUT],
    ids=["small", "large", "calls", "control flow", "dropout"],
)
def test_each_point_of_a_joint_graphs_curve_is_its_real_figure(model):
    options = {"dims": {"n": 16}, "gradsProvided": ["y"]}
    for point in autodiff(model, include=["jointGraph", "curve"], **options)["report"]["curve"][::3]:
        assert budgeted(model, point["budget"], JOINT, **options)["report"]["peakBytes"] == point["peakBytes"]
    lowest = least(model, "peakBytes", include=JOINT, **options)
    assert budgeted(model, {"peakBytes": lowest}, JOINT, **options)["report"]["peakBytes"] == lowest


def test_a_step_in_a_quarter_of_the_peak_trains_alike():
    model, options = transformer(12, 16), {"dims": SIZES, "include": ["report"]}
    default = compile_step(model, ["*"], **options)
    limit = Report.model_validate(default["report"]).peak_bytes // 4
    tight = compile_step(model, ["*"], stitchStrategy="Budgeted", budget={"peakBytes": limit}, **options)
    assert tight["report"]["peakBytes"] <= limit
    assert_valid(tight["stepGraph"])
    x = np.random.default_rng(0).standard_normal((2, 5, 16), np.float32)
    feeds = first_state(default) | {"x": x, default["targetInput"]: -x}
    assert_close(run(tight["stepGraph"], feeds), run(default["stepGraph"], feeds), 1e-4)


def test_a_steps_budget_counts_the_optimizers_work():
    """The weights are far larger than the activations, which are all that the stitcher sees."""

    def step(limit, **options):
        budget = {"stitchStrategy": "Budgeted", "budget": {"peakBytes": limit}, "dims": {"batch": 16}}
        return compile_step(dense_layers(6, 256), ["*"], optimizer=ADAMW, **budget, **options)

    with pytest.raises(Refused, match="peakBytes 200000 cannot be met") as refusal:
        step(200_000)
    lowest = refusal.value.facts["least"]["peakBytes"]
    assert lowest > 2 * 256 * 256 * 4
    assert step(lowest, include=["report"])["report"]["peakBytes"] == lowest
    tightest = step(lowest)
    assert "report" not in tightest
    assert "enable_mem_pattern" in tightest["warnings"][-1]


def test_a_steps_budget_holds_under_the_runtimes_memory_pattern():
    model, options = dense_layers(40, 16), {"dims": {"batch": 512}, "include": ["report"]}
    limit = compile_step(model, ["*"], **options)["report"]["peakBytes"]
    reply = compile_step(model, ["*"], stitchStrategy="Budgeted", budget={"peakBytes": limit}, **options)
    assert 0.8 * limit < reply["report"]["repeatedPeakBytes"] <= limit
    assert reply["warnings"] == []


def test_a_step_does_not_save_a_gate_beside_its_input():
    model = parse("""main (float[8, 4] x, float[4, 4] w, float[4, 4] v) => (float[8, 4] y) {
        a = MatMul(x, w)  b = MatMul(x, v)  s = Sigmoid(a)  gate = Mul(a, s)  y = Mul(gate, b)
    }""")
    frugal, plain = (compile_step(model, ["w", "v"], include=["report"], **more) for more in ({}, SAVING))
    saved = [{entry["fwdId"] for entry in reply["report"]["saved"]} for reply in (frugal, plain)]
    assert saved[1] - saved[0] == {"gate"}
    x = np.random.default_rng(0).standard_normal((8, 4), np.float32)
    feeds = first_state(plain) | {"x": x, "w": x[:4], "v": x[4:], plain["targetInput"]: -x}
    assert_close(run(frugal["stepGraph"], feeds), run(plain["stepGraph"], feeds), 1e-6)


def test_gradients_are_all_alive_together_only_under_clipping():
    def gradients_in_the_peak(optimizer):
        reply = compile_step(dense_layers(24, 256), ["*"], optimizer=optimizer, dims={"batch": 1}, include=["report"])
        return reply["report"]["peakBytes"] / (256 * 256 * 4)

    assert gradients_in_the_peak(ADAMW) < 6
    assert gradients_in_the_peak(ADAMW | {"maxGradNorm": 1}) > 24


def test_the_runtime_keeps_one_copy_of_a_frozen_weight(tmp_path):
    """Its optimized model shows what it has folded, and which products have a constant that it will pack."""
    graph = optimized(compile_step(dense_layers(4, 256), ["w0"])["stepGraph"], tmp_path)
    matrices = {tensor.name for tensor in graph.initializer if tensor.dims == [256, 256]}
    assert matrices == {"w1", "w2", "w3"}
    assert {node.op_type for node in graph.node if matrices.intersection(node.input)} == {"Reshape"}


def test_an_update_in_place_holds_no_forward_result():
    """It waits for the forward product too, which the backward pass does not depend on if it recomputes."""
    model, options = transformer(6, 128), {"dims": {"batch": 8, "length": 128}, "include": ["report"]}
    saving, again = (compile_step(model, ["*"], **options, **more) for more in (SAVING, RECOMPUTING))
    assert all(entry["inPlace"] for entry in again["state"] if entry["input"].startswith("up"))
    assert again["report"]["peakBytes"] < 1.1 * saving["report"]["peakBytes"]


def test_a_later_product_reads_a_scaled_tensor_itself(tmp_path):
    """ONNX Runtime would fuse the scale into each product, and hold the unscaled tensor beside the saved one."""
    layer = "u{0} = Tanh(t{0})  s{0} = Mul(u{0}, half)  t{1} = MatMul(s{0}, w)"
    layers = " ".join(layer.format(i, i + 1) for i in range(12))
    model = parse(f"""main (float[n, 8, 8] t0, float[n, 8, 8] w) => (float[n, 8, 8] t12) <float half = {{0.5}}> {{
        {layers} }}""")
    joint = autodiff(model, dims={"n": 10**4}, gradsRequired=["w"], include=["jointGraph"])["jointGraph"]
    nodes = optimized(joint, tmp_path).node
    transposed = [node for node in nodes if any(a.name == "transA" and a.i for a in node.attribute)]
    assert len(transposed) == 12
    assert len([node for node in transposed if node.input[0].startswith("u")]) <= 1
