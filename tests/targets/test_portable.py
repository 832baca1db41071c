"""What the default target does for other runtimes costs ONNX Runtime nothing needless, and hides no error."""

import numpy as np
import pytest

from tests.runtimes.traps import TRAPS
from tests.support.gradients import assert_close, autodiff, finite_differences, parse, random_seeds, run


def count(op_type, model):
    return sum(node.op_type == op_type for node in model.graph.node)


def feeds_of(trap):
    rng = np.random.default_rng(0)
    return {name: rng.uniform(0.1, 1, shape).astype(np.float32) for name, shape in TRAPS[trap][1].items()}


@pytest.mark.parametrize("rows", [5, 7, 12])
@pytest.mark.parametrize(("trap", "row"), [("merged_rows", (2,)), ("merged_planes", (3, 2))])
def test_a_seed_of_the_wrong_length_is_not_cut_to_fit(trap, row, rows):
    joint = autodiff(TRAPS[trap][0], include=["jointGraph"])["jointGraph"]
    assert run(joint, feeds_of(trap) | {"Gradient___y": np.ones((6, *row), np.float32)})
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(joint, feeds_of(trap) | {"Gradient___y": np.ones((rows, *row), np.float32)})


def test_saved_tensors_are_copied_only_where_tract_needs_it():
    text = TRAPS["merged_planes"][0]
    assert count("Slice", autodiff(text)["bwdGraph"])
    assert not count("Slice", autodiff(text, target="onnxruntime")["bwdGraph"])
    assert not count("Slice", autodiff(text.replace("n,m,3", "?,?,3"))["bwdGraph"])
    assert not count("Slice", autodiff(TRAPS["merged_rows"][0])["bwdGraph"])


@pytest.mark.parametrize("sign", [1, -1])
def test_one_if_serves_both_passes_on_either_branch(sign):
    model, feeds = parse(TRAPS["branch_among_nodes"][0]), feeds_of("branch_among_nodes")
    feeds["x"] *= sign
    seeds = random_seeds(outputs := run(model, feeds))
    joint = autodiff(model, gradsRequired=list(feeds), include=["jointGraph"])["jointGraph"]
    assert count("If", joint) == 1
    results = run(joint, feeds | {f"Gradient___{name}": seed for name, seed in seeds.items()})
    expected = finite_differences(model, feeds, seeds, feeds)
    assert_close(results, outputs | {f"Gradient___{name}": value for name, value in expected.items()}, 3e-3)


def test_a_layer_is_not_copied_into_both_branches():
    text = TRAPS["branch_among_nodes"][0].replace("y = Mul(s, k)", "m = MatMul(s, w) y = Tanh(m)")
    assert count("If", autodiff(text, include=["jointGraph"])["jointGraph"]) == 2
