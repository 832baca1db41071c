"""Convolutions and pooling in random geometries, and at the points that a table of cases cannot reach."""

import random

import numpy as np
import pytest
from onnx import helper

from engine.errors import GradstitchError
from tests.support.gradients import autodiff, random_seeds, run, run_pair, session


def one_node(op, arrays, *, dynamic=(), opset=19, **attributes):
    """`dynamic` lists the axes of `x` whose sizes are not declared; None leaves its rank out too."""
    shapes = {name: array.shape for name, array in arrays.items()}
    shapes["x"] = None if dynamic is None else [f"d{i}" if i in dynamic else n for i, n in enumerate(shapes["x"])]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shapes[name])
        for name, array in arrays.items()
    ]
    node = helper.make_node(op, list(arrays), ["y"], **attributes)
    graph = helper.make_graph([node], op, inputs, [helper.make_empty_tensor_value_info("y")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def gradients_of(model, arrays, seed=None, **options):
    seeds = random_seeds(run(model, arrays)) if seed is None else {"y": seed}
    return run_pair(autodiff(model, gradsRequired=list(arrays), **options), arrays, seeds)[1], seeds["y"]


def random_geometry(op, draw):
    rank = draw.choice([1, 2, 2, 3])
    kernel, strides = (draw.choices([1, 2, 3, 4], k=rank) for _ in range(2))
    attributes, dilations = {"strides": strides}, [1] * rank
    if draw.random() < 0.3:
        attributes["auto_pad"] = draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        dilations = draw.choices([1, 1, 2], k=rank)
        attributes |= {"dilations": dilations, "pads": [draw.randrange(taps) for taps in kernel * 2]}
    sizes = [(taps - 1) * dilation + draw.randint(1, 5) for taps, dilation in zip(kernel, dilations)]
    groups, inputs, outputs = draw.choice([(1, 2, 3), (1, 8, 2), (1, 8, 256), (3, 1, 1), (2, 1, 2), (2, 3, 2)])
    shapes = {"x": (draw.randint(1, 3), groups * inputs, *sizes)}
    if op == "AveragePool":
        attributes |= {"kernel_shape": kernel, "ceil_mode": draw.randrange(2), "count_include_pad": draw.randrange(2)}
    elif op == "Conv":
        attributes["group"], shapes["w"] = groups, (groups * outputs, inputs, *kernel)
    else:
        attributes["group"], shapes["w"] = groups, (groups * inputs, min(outputs, 8), *kernel)
        attributes["output_padding"] = [draw.randrange(stride) for stride in strides]
    return shapes, attributes


def check_transpose(op, shapes, attributes, dynamic, **options):
    """They are linear in each input, so <gradient, d> must equal <seed, operator(d)>."""
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    model = one_node(op, arrays, dynamic=dynamic, **attributes)
    gradients, seed = gradients_of(model, arrays, **options)
    for name, shape in shapes.items():
        direction = rng.standard_normal(shape, np.float32)
        terms = seed * session(model).run(None, arrays | {name: direction})[0]
        expected = pytest.approx(terms.sum(dtype=float), abs=1e-4 * (1 + float(np.linalg.norm(terms))))
        assert gradients[name].shape == shape
        assert np.sum(gradients[name] * direction, dtype=float) == expected, (name, shapes, attributes, dynamic)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "AveragePool"])
def test_gradient_is_the_transpose_of_the_operator_in_any_geometry(op):
    draw = random.Random(op)
    for _ in range(80):
        check_transpose(op, *random_geometry(op, draw), draw.choice([(), (0,), (0,), (0, 2, 3, 4), None]))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "AveragePool"])
def test_the_forms_for_fixed_sizes_are_too(op):
    draw = random.Random(f"static {op}")
    for _ in range(60):
        shapes, attributes = random_geometry(op, draw)
        if draw.random() < 0.5:  # Equal strides have forms of their own.
            attributes["strides"] = [max(attributes["strides"])] * len(attributes["strides"])
        check_transpose(op, shapes, attributes, (), target="static")


def test_max_pool_with_fixed_sizes_sends_each_gradient_to_the_runtimes_own_index():
    draw, rng = random.Random(0), np.random.default_rng(0)
    for _ in range(60):
        shapes, attributes = random_geometry("AveragePool", draw)
        attributes = {name: x for name, x in attributes.items() if name not in ("count_include_pad", "auto_pad")}
        attributes["dilations"] = [1] * len(attributes["strides"]) if any(attributes.get("pads", ())) else None
        arrays = {"x": rng.integers(3, size=shapes["x"]).astype(np.float32)}  # With many ties.
        model = one_node("MaxPool", arrays, **attributes)
        gradients, seed = gradients_of(model, arrays, target="static")
        model.graph.node[0].output.append("at")
        model.graph.output.add(name="at")
        expected = np.bincount(run(model, arrays)["at"].ravel(), seed.ravel(), arrays["x"].size)
        np.testing.assert_allclose(gradients["x"].ravel(), expected, atol=1e-5, err_msg=str(attributes))


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "static"])
@pytest.mark.parametrize(
    ("channels", "filters", "groups"), [(16, 24, 1), (8, 256, 1), (16, 32, 2), (16, 16, 4), (16, 16, 16)]
)
def test_layers_of_the_usual_kinds(channels, filters, groups, target):
    """Most forms are for these: many channels, and padding that keeps the size or adds to it."""
    draw = random.Random(f"{channels} {filters} {groups}")
    for sizes in [(1, 1), (4, 3), (7, 7), (16, 16), (8, 64), (9,), (4, 8, 8)]:
        for taps, stride in [(1, 1), (1, 2), (3, 1), (3, 2)]:
            dilations = draw.choices([1, 1, 2], k=len(sizes))
            pads = [taps // 2 * dilation + (draw.random() < 0.1) for dilation in dilations * 2]
            attributes = {"group": groups, "strides": [stride] * len(sizes), "dilations": dilations, "pads": pads}
            shapes = {"x": (2, channels, *sizes), "w": (filters, channels // groups, *[taps] * len(sizes))}
            dynamic = () if target == "static" else draw.choice([(), (0,), (0,), (0, 2, 3, 4)])
            check_transpose("Conv", shapes, attributes, dynamic, target=target)


@pytest.mark.parametrize(("op", "attributes"), [("MaxPool", {"kernel_shape": [4]}), ("GlobalMaxPool", {})])
def test_the_first_of_tied_maxima_takes_the_gradient(op, attributes):
    arrays = {"x": np.array([[[1, 5, 5, 0], [-np.inf] * 4]], np.float32)}
    gradients, _ = gradients_of(one_node(op, arrays, **attributes), arrays, np.array([[[2], [3]]], np.float32))
    assert gradients["x"].tolist() == [[[0, 2, 0, 0], [3, 0, 0, 0]]]


@pytest.mark.parametrize("p", [1, 2, 3])
def test_a_window_of_zeros_has_gradient_zero(p):
    arrays = {"x": np.array([[[0, 0, 0, -2]]], np.float32)}
    model = one_node("LpPool", arrays, kernel_shape=[2], strides=[2], p=p)
    gradients, _ = gradients_of(model, arrays, np.ones((1, 1, 2), np.float32))
    np.testing.assert_allclose(gradients["x"], [[[0, 0, 0, -1]]], rtol=1e-5)


def test_windows_that_runtimes_place_differently_are_refused():
    arrays = {"x": np.ones((1, 1, 7), np.float32)}
    model = one_node("AveragePool", arrays, kernel_shape=[2], strides=[4], dilations=[2], auto_pad="SAME_UPPER")
    with pytest.raises(GradstitchError, match="give pads instead"):
        autodiff(model, gradsRequired=["x"])


def test_half_precision_sums_do_not_overflow_on_the_way():
    arrays = {"x": np.full((2, 2, 400), 200, np.float16), "w": np.zeros((2, 2, 1), np.float16)}
    arrays["x"][1] = -199
    gradients, _ = gradients_of(one_node("Conv", arrays), arrays, np.ones((2, 2, 400), np.float16))
    assert gradients["w"].ravel().tolist() == [400] * 4


@pytest.mark.parametrize("target", ["onnx", "static"])
@pytest.mark.parametrize(
    ("weights", "groups"), [((3, 8, 1, 1), 1), ((16, 8, 3, 3), 1), ((8, 1, 3, 3), 8), ((4, 4, 3, 3), 2)]
)
def test_an_empty_batch_gives_zero_weight_gradients(weights, groups, target):
    arrays = {"x": np.ones((0, 8, 4, 4), np.float32), "w": np.ones(weights, np.float32)}
    gradients, _ = gradients_of(
        one_node("Conv", arrays, dynamic=(0,), group=groups), arrays, target=target, dims={"d0": 0}
    )
    assert gradients["x"].shape == (0, 8, 4, 4)
    np.testing.assert_array_equal(gradients["w"], np.zeros(weights))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"strides": [0, 1]}, "strides must be 2 numbers, none below 1"),
        ({"pads": [1, 1]}, "pads must be 4 numbers"),
        ({"group": 2}, "3 channels cannot form 2 groups"),
        ({"dilations": [9, 9]}, "a window of 19 does not fit in a size of 4"),
        ({"kernel_shape": [2, 3]}, "sizes 2 and 3 must be equal"),
        ({"auto_pad": "SAME"}, "auto_pad must be"),
    ],
)
def test_an_impossible_geometry_is_refused_with_its_cause(attributes, cause):
    arrays = {"x": np.ones((1, 2, 4, 4), np.float32), "w": np.ones((3, 2, 3, 3), np.float32)}
    with pytest.raises(GradstitchError, match=cause):
        autodiff(one_node("Conv", arrays, **attributes))


def test_an_average_with_no_defined_divisor_is_refused():
    arrays = {"x": np.ones((1, 1, 2), np.float32)}
    model = one_node("AveragePool", arrays, kernel_shape=[3], strides=[2], count_include_pad=1)
    with pytest.raises(GradstitchError, match="larger than its padded input"):
        autodiff(model)
