"""What the tables cannot show of the indexing, sampling and loss rules: awkward points, size and threads."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support.gradients import autodiff, check_gradients, parse, run_pair

rng = np.random.default_rng(0)


def gradients(model, feeds, seed, **settings):
    reply = autodiff(model, gradsProvided=["y"], gradsRequired=["x"])
    return run_pair(reply, feeds, {"y": np.asarray(seed, feeds["x"].dtype)}, **settings)[1]["x"]


def by_reference(model, feeds, names):
    """Gradients at opset 29, which ONNX Runtime does not load."""
    joint = autodiff(parse(model, 29), gradsRequired=names, include=["jointGraph"])["jointGraph"]
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(joint).run([f"Gradient___{name}" for name in names], feeds)


def operators(graph):
    return [node.op_type for node in graph.graph.node]


@pytest.mark.parametrize(("op", "index_shape"), [("Gather", (4096,)), ("GatherND", (4096, 1))])
def test_repeated_rows_add_up_on_two_threads(op, index_shape):
    model = f"g (float[200, 384] x, int64{list(index_shape)} i) => (float[4096, 384] y) {{ y = {op}(x, i) }}"
    feeds = {"x": np.zeros((200, 384), np.float32), "i": rng.integers(-3, 3, index_shape)}
    counts = np.bincount(feeds["i"].ravel() % 200, minlength=200)
    for _ in range(3):
        assert (gradients(model, feeds, np.ones((4096, 384)), threads=2) == counts[:, None]).all()


@pytest.mark.parametrize("rows", [2, 200])
def test_half_precision_embedding_counts_past_2048(rows):
    model = f"g (float16[{rows}, 4] x, int64[n] i) => (float16[n, 4] y) {{ y = Gather(x, i) }}"
    feeds = {"x": np.zeros((rows, 4), np.float16), "i": np.ones(3000, np.int64)}
    assert gradients(model, feeds, np.ones((3000, 4)))[1].tolist() == [3000] * 4


def test_gather_by_indices_of_unknown_rank():
    model = "g (float[5, 2] x, int64[] i) => (float[] y) { y = Gather(x, i) }"
    check_gradients(model, {"x": rng.normal(size=(5, 2)).astype(np.float32), "i": np.array([[1, -4], [0, 3]])})


def test_slices_side_by_side_are_joined():
    model = """g (float[n, 5] x) => (float[n, 2] a, float[n, 2] b, float[n] c)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}, int64 last = {-1}>
        { a = Slice(x, zero, two, one)  b = Slice(x, two, four, one)  c = Gather<axis = 1>(x, last) }"""
    emitted = operators(check_gradients(model, {"x": rng.normal(size=(3, 5)).astype(np.float32)})["bwdGraph"])
    assert "Concat" in emitted
    assert not {"Add", "Pad", "ScatterElements"} & set(emitted)


@pytest.mark.parametrize("attributes", ["reverse = 0", "reverse = 1", "exclusive = 1", "exclusive = 1, reverse = 1"])
def test_running_product_with_zeros(attributes):
    model = f"g (double[3, 4] x) => (double[3, 4] y) <int64 axis = {{1}}> {{ y = CumProd<{attributes}>(x, axis) }}"
    check_gradients(parse(model, 26), {"x": np.array([[2.0, 0, 3, 4], [0, 2, 0, 3], [2, 3, 4, 0]])})


def test_scattered_product_with_zeros():
    model = """g (double[3] x, double[6] u) => (double[3] y) <int64[6] i = {0, 0, 1, 1, 1, 2}>
        { y = ScatterElements<reduction = "mul">(x, i, u) }"""
    check_gradients(model, {"x": np.array([2.0, 3, 0]), "u": np.array([0.0, 5, 0, 0, 7, 4])})


def test_scattered_maxima_that_tie_share_the_gradient():
    model = """g (float[3] x) => (float[1] y) <float[1] start = {1}, int64[3] i = {0, 0, 0}>
        { y = ScatterElements<reduction = "max">(start, i, x) }"""
    assert gradients(model, {"x": np.float32([1, 0, 1])}, [3]).tolist() == [1, 0, 1]


def test_equal_elements_share_the_gradient_of_unique():
    model = "g (float[3] x) => (float[n] y) { y = Unique(x) }"
    assert gradients(model, {"x": np.float32([5, 2, 5])}, [1, 4]).tolist() == [2, 1, 2]


@pytest.mark.parametrize("declared", ["4, 4", "n, n"])
@pytest.mark.parametrize("rank", [4, 3, 2, 0])
def test_determinant_of_any_rank_gives_the_cofactors(declared, rank):
    x = (rng.integers(-3, 4, (4, rank)) @ rng.integers(-3, 4, (rank, 4))).astype(np.float32)
    minors = [[np.delete(np.delete(x, i, 0), j, 1) for j in range(4)] for i in range(4)]
    cofactors = np.linalg.det(np.array(minors, float)) * (-1) ** np.add.outer(range(4), range(4))
    actual = gradients(f"g (float[{declared}] x) => (float y) {{ y = Det(x) }}", {"x": x}, 1)
    np.testing.assert_allclose(actual, cofactors, rtol=1e-4, atol=5e-3)


def test_determinant_of_a_large_matrix():
    x = np.linalg.qr(rng.normal(size=(96, 96)))[0].astype(np.float32)
    actual = gradients("g (float[96, 96] x) => (float y) { y = Det(x) }", {"x": x}, 1)
    np.testing.assert_allclose(actual, np.linalg.det(x) * x, atol=1e-4)


def test_scattered_mean_counts_the_element_that_was_there():
    model = """g (float[2] x, float[3] u) => (float[2] y) <int64[3] i = {0, -2, 1}>
        { y = ScatterElements<reduction = "mean">(x, i, u) }"""
    feeds = {"x": np.zeros(2, np.float32), "u": np.zeros(3, np.float32), "Gradient___y": np.float32([3, 8])}
    assert [gradient.tolist() for gradient in by_reference(model, feeds, ["x", "u"])] == [[1, 4], [1, 1, 4]]


def test_running_log_sum_exp_over_a_wide_range():
    model = "g (double[6] x) => (double[6] y) { y = LogCumSumExp(x) }"
    x, g = np.array([-np.inf, -900, -899, 0, 800, 799]), np.array([0, 1, -2, 0, 3, -1.5])
    (actual,) = by_reference(model, {"x": x, "Gradient___y": g}, ["x"])
    y = np.logaddexp.accumulate(x)
    expected = [sum(g[j] * np.exp(x[i] - y[j]) for j in range(max(i, 1), 6)) for i in range(6)]
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_a_batch_of_ignored_labels_has_no_gradient():
    model = "g (float[2, 3] x, int64[2] t) => (float y) { y = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, t) }"
    assert not gradients(model, {"x": np.ones((2, 3), np.float32), "t": np.array([-100, -100])}, 1).any()


def test_half_precision_loss_counts_past_65504_labels():
    model = "g (float16[n, 2] x, int64[n] t) => (float16 y) { y = SoftmaxCrossEntropyLoss<ignore_index = 9>(x, t) }"
    feeds = {"x": np.zeros((70_000, 2), np.float16), "t": np.zeros(70_000, np.int64)}
    np.testing.assert_allclose(gradients(model, feeds, 1024)[0], np.array([-512, 512]) / 70_000, rtol=2e-3)


@pytest.mark.parametrize("length", ["n", "200000"])
def test_a_long_signal_is_resized_without_its_matrix(length):
    model = f"""g (float[1, 1, {length}] x) => (float[1, 1, m] y) <float[3] scales = {{1, 1, 2}}>
        {{ y = Resize<mode = "linear">(x, "", scales) }}"""
    assert (gradients(model, {"x": np.zeros((1, 1, 200_000), np.float32)}, np.ones((1, 1, 400_000))) == 2).all()


def test_resize_keeps_symbolic_sizes():
    """Two doublings of one image add up without a run-time reduction, and nearest doubling is one pooling."""
    model = """g (float[n, 2, h, w] x) => (float[n, 2, a, b] y) <float[4] twice = {1, 1, 2, 2}> {
        near = Resize(x, "", twice)
        smooth = Resize<mode = "linear">(x, "", twice)
        y = Add(near, smooth)
    }"""
    emitted = operators(check_gradients(model, {"x": rng.normal(size=(1, 2, 2, 3)).astype(np.float32)})["bwdGraph"])
    assert "AveragePool" in emitted
    assert "ReduceSum" not in emitted


@pytest.mark.parametrize(
    ("op", "regions"), [("RoiAlign", "rois, images"), ("MaxRoiPool<pooled_shape = [2, 2]>", "rois")]
)
def test_no_regions_give_a_zero_gradient(op, regions):
    width, bins = (4, 1) if op == "RoiAlign" else (5, 2)
    model = f"""g (float[1, 2, 3, 3] x, float[r, {width}] rois, int64[r] images) => (float[r, 2, a, b] y)
        {{ y = {op}(x, {regions}) }}"""
    feeds = {
        "x": np.ones((1, 2, 3, 3), np.float32),
        "rois": np.zeros((0, width), np.float32),
        "images": np.zeros(0, np.int64),
    }
    assert gradients(model, feeds, np.zeros((0, 2, bins, bins))).tolist() == np.zeros((1, 2, 3, 3)).tolist()
