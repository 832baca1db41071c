"""A quick slice of the matrix. `python -m benchmarks.runtimes` runs all of it."""

from functools import cache

import numpy as np
import pytest

from tests.derivatives.running import derivative, slopes
from tests.runtimes.matrix import FORMS, NOT_JUDGED, RIGHT, Trial
from tests.runtimes.runtime import RunFailed, Runtime, is_installed
from tests.runtimes.subjects import all_subjects, trap
from tests.support.gradients import parse

SUBJECTS = all_subjects()
TRAPS = [name for name in SUBJECTS if name.startswith("trap/")]
ON_TRACT = [
    f"rule/{case}"
    for case in """algebra/STFT-1/weights elementwise/Softmax-3/dynamic layout/Range-1/static sampling/Resize-1/dynamic
    sampling/Resize-7/dynamic sampling/Resize-23/dynamic selections/TopK-1/run-time windows/GlobalMaxPool-1/dynamic
    quantization/com.microsoft::MatMulNBits-1/weights layout/Range-1/rankless""".split()
]
ON_MNN = [
    "trap/empty_weight",
    "trap/saved_after_a_shuffle",
    "trap/merged_planes",
    "trap/grouped_upsampling",
    *(f"rule/conv/Conv-{number}/weights" for number in (6, 18, 21)),
    "rule/selections/ReverseSequence-1/run-time",
    "rule/sampling/RoiAlign-1/run-time",
]
SLICE = {
    ("onnx", "openvino"): [*TRAPS, "export/t5_dynamo", "export/merged_gpt2_cached", "numerics/top_zero"],
    ("onnx", "tract"): [*TRAPS, "export/bert_dynamo", "export/convnext_dynamo", *ON_TRACT],
    ("onnx", "web"): ["trap/stem", "trap/scan", "export/llama_lora_op18", "numerics/resize_tf_half_pixel_linear"],
    ("static", "mnn"): ["trap/stem", "trap/square_matmul", "trap/batch_normalization", "export/resnet_dynamo", *ON_MNN],
    ("static", "tract"): ["trap/one_pixel"],
    ("static", "openvino"): ["rule/attention/Attention-6/run-time", "trap/signal_to_image"],
    ("onnxruntime", "onnxruntime"): [*TRAPS, *(f"export/{name}_dynamo" for name in ("bert", "resnet", "convnext"))],
}
UNFIT = {
    ("openvino", "trap/scan_with_lookup"),
    ("tract", "trap/compress"),
    ("tract", "trap/loop"),
    ("openvino", "trap/square_in_function"),
    ("tract", "trap/square_in_function"),
}
"""The runtime cannot run the forward model."""


@pytest.fixture(scope="module")
def runtimes():
    started = []

    @cache
    def runtime(name):
        if not is_installed(name):
            pytest.skip(f"{name} is not installed")
        started.append(Runtime(name))
        return started[-1]

    yield runtime
    for each in started:
        each.close()


@pytest.mark.parametrize(
    ("target", "name", "subject"), [(*row, subject) for row, subjects in SLICE.items() for subject in subjects]
)
def test_the_gradient_is_right_in_every_form(runtimes, target, name, subject):
    runtime, trial = runtimes(name), Trial(SUBJECTS[subject](), target)
    assert trial.forward_is_right(runtime) == ((name, subject) not in UNFIT)
    for form in FORMS[1:2] if subject.startswith("export/") else FORMS:
        verdict = trial.verdict(runtime, form)
        assert verdict in (RIGHT, NOT_JUDGED), f"{form}: {verdict}"


def test_tract_takes_a_recomputed_batch_normalization(runtimes):
    subject = SUBJECTS["trap/batch_normalization"]()
    subject.options = {"stitchStrategy": "RecomputeMinimal"}
    for form in FORMS:
        assert Trial(subject, "onnx").verdict(runtimes("tract"), form) == RIGHT


@pytest.mark.parametrize(
    "nodes",
    [
        'h = RNN<hidden_size=2, direction="reverse">(x, w, w) y = Squeeze(h, one)',
        "a = Slice(x, one, end) b = Slice(x, zero, last) y = Mul(a, b)",
        'r = Transpose<perm=[1,2,0]>(x) u = Unsqueeze(r, last) y = Resize<mode="linear">(u, , scales)',
    ],
)
def test_tract_takes_forward_mode_along_an_open_length(runtimes, nodes):
    model = parse(
        f"""g (float[t,3,2] x) => (float[] y) <float[1,2,2] w={{1,2,-1,0}}, float[4] scales={{1,1,2,2}},
            int64[1] zero={{0}}, int64[1] one={{1}}, int64[1] last={{-1}}, int64[1] end={{{2**63 - 1}}}>
            {{ {nodes} }}"""
    )
    x, direction = np.random.default_rng(0).uniform(-1, 1, (2, 4, 3, 2)).astype(np.float32)
    reply = derivative(model, "jvp", wrt=["x"])
    outputs = runtimes("tract")(reply["graph"], {"x": x, reply["tangents"][0]["input"]: direction})
    expected = slopes(model, {"x": x}, {"x": direction})["y"]
    np.testing.assert_allclose(outputs[reply["results"][0]["output"]], expected, atol=2e-3)


def test_a_wrong_gradient_is_noticed(runtimes):
    subject = SUBJECTS["trap/square_gemm"]()
    subject.sample.gradients["w"] *= 1.05
    for form in FORMS:
        assert Trial(subject, "onnx").verdict(runtimes("onnxruntime"), form).startswith("wrong: w is off")


def test_a_runtime_goes_on_after_a_refusal_and_after_a_crash(runtimes):
    runtime = runtimes("onnxruntime")
    with pytest.raises(RunFailed, match="Nonsense"):
        runtime(parse("g () => (float y) { y = Nonsense() }"), {})
    runtime.process.kill()
    runtime.process.wait()
    assert runtime(parse("g () => (float y) { y = Constant<value_float=2.0>() }"), {}) == {"y": 2}


@pytest.mark.parametrize(
    ("node", "shapes"),
    [
        ("y = MatMul(x, z)", {"x": (2, 1, 2, 3), "z": (2, 3, 2)}),
        ("y = MatMul(x, z)", {"x": (3,), "z": (3,)}),
        ("less = Less(x, z) y = Where(less, x, z)", {"x": (6, 1), "z": (5,)}),
        ("less = Less(x, z) y = Where(less, x, z)", {"x": (5, 4), "z": (5, 1)}),
    ],
)
def test_static_mends_what_mnn_gets_wrong_in_any_graph(runtimes, node, shapes):
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    trial = Trial(trap(f"g ({inputs}) => (float[] y) {{ {node} }}", shapes), "static")
    trial.forward_is_right = lambda runtime: True
    assert trial.verdict(runtimes("mnn"), "joint") == RIGHT
