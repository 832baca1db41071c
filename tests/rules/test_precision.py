"""Every case in the other float types, against its float32 gradient, which test_rules.py has checked."""

from functools import cache

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnx.reference import ReferenceEvaluator

from engine.ir.upgrade import changed_between
from tests.support.cases import Case, all_cases, fixed, floats
from tests.support.gradients import assert_close, assert_valid, autodiff, random_seeds, run, run_pair, session

CASES = all_cases()


def build(case, dtype):
    return case.build("static" if "dynamic" in (*case.skips, *case.refuses) else "dynamic", dtype)


def differentiate(case, model, **options):
    return autodiff(model, gradsRequired=case.differentiated, allowUnused=True, **case.options, **options)


@cache
def single_precision(name):
    return differentiate(CASES[name], build(CASES[name], np.float32)[0])


def assert_like_single_precision(name, gradients, feeds, seeds, tolerance):
    narrowed = build(CASES[name], np.float32)[1]
    narrowed = {key: value.astype(narrowed[key].dtype) for key, value in feeds.items()}
    reply = single_precision(name)
    outputs = run(reply["fwdGraph"], narrowed)
    _, expected = run_pair(reply, narrowed, {key: seed.astype(outputs[key].dtype) for key, seed in seeds.items()})
    assert {key: value.dtype for key, value in gradients.items()} == {key: feeds[key].dtype for key in expected}
    assert_close(gradients, expected, tolerance)


def runs(model, feeds):
    try:
        session(model, optimize=False).run(None, {key: value.copy() for key, value in feeds.items()})
    except Exception:  # The runtime's errors have no common base.
        return False
    return True


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-4), (np.float16, 1e-2)], ids=["float64", "float16"])
def test_the_gradient_runs_and_is_right_wherever_the_model_runs(name, dtype, tolerance):
    model, feeds = build(CASES[name], dtype)
    if not runs(model, feeds):
        pytest.skip("ONNX Runtime has no kernel for the model itself")
    reply = differentiate(CASES[name], model)
    assert_valid(reply["bwdGraph"])
    seeds = random_seeds(run(model, feeds))
    assert_like_single_precision(name, run_pair(reply, feeds, seeds)[1], feeds, seeds, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_bfloat16_gradients_use_only_operators_that_take_it(name):
    """ONNX Runtime runs next to nothing in bfloat16, so the checker's type constraints stand in."""
    model, _ = CASES[name].build("static", bfloat16)
    if CASES[name].opset >= 18 and CASES[name].op not in changed_between(CASES[name].opset, 22):
        model.opset_import[0].version = max(CASES[name].opset, 22)  # Most operators took bfloat16 on only then.
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        pytest.skip("the operator takes no bfloat16 at this opset")
    if "::" in CASES[name].op:
        pytest.skip("ONNX does not define it")
    reply = differentiate(CASES[name], model)
    assert_valid(reply["fwdGraph"])
    assert_valid(reply["bwdGraph"])


def large(*shape):
    return floats(*shape, low=300, high=900)


LONG = 3000
STRAINED = {
    "a broadcast summed": Case("Add", floats(LONG, 2), floats(2)),
    "a mean": Case("ReduceMean", floats(LONG * 30)),
    "one row gathered often": Case("Gather", floats(2, 2), fixed([0] * LONG, np.int64)),
    "layer norm": Case("LayerNormalization", large(2, 8), floats(8), floats(8)),
    "batch norm": Case("BatchNormalization", floats(LONG, 2), floats(2), floats(2), floats(2), large(2)),
    "instance norm": Case("InstanceNormalization", large(1, 2, 8), floats(2), floats(2)),
    "group norm": Case("GroupNormalization", large(1, 2, 8), floats(2), floats(2), num_groups=1, opset=21),
    "unit vectors": Case("LpNormalization", large(2, 8)),
}


@pytest.mark.parametrize("case", STRAINED.values(), ids=STRAINED)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16], ids=["float16", "bfloat16"])
def test_sums_and_squares_neither_overflow_nor_drift(case, dtype):
    """On the reference evaluator, which really computes in half precision: ONNX Runtime's CPU kernels widen."""
    gradients, rounded = [], case.build("static", dtype)[1]
    for precision in (dtype, np.float32):
        model, _ = case.build("static", precision)
        model.opset_import[0].version = 22
        joint = differentiate(case, model, include=["jointGraph"])["jointGraph"]
        shape = [dim.dim_value for dim in joint.graph.input[-1].type.tensor_type.shape.dim]
        seed = np.random.default_rng(0).uniform(500, 700, shape) / (1 if shape[:1] != [LONG] else 600)
        feeds = {key: x.astype(precision) for key, x in (rounded | {"Gradient___y0": seed.astype(dtype)}).items()}
        with np.errstate(all="ignore"):
            gradients.append(ReferenceEvaluator(joint).run([f"Gradient___{x}" for x in case.differentiated], feeds))
    for half, single in zip(*gradients, strict=True):
        np.testing.assert_allclose(half.astype(np.float32), single, atol=0.02 * np.abs(single).max(), equal_nan=False)
