"""Every case of tests/rules/cases in forward mode, and batched."""

import numpy as np
import onnx
import pytest

from engine.errors import Refused
from tests.derivatives.running import batched, derivative, results, slopes
from tests.rules.test_kernels import COUNTS, build, specified
from tests.support.cases import VARIANTS, all_cases
from tests.support.gradients import assert_close, autodiff, random_seeds, run, session

CASES = all_cases()


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_matches_finite_differences(name):
    case = CASES[name]
    model, feeds = case.build("static")
    direction = random_seeds(feeds, case.differentiated)
    expected = slopes(model, feeds, direction)
    options = {"of": list(expected), "wrt": case.differentiated, "allowUnused": True, **case.options}
    for variant in (variant for variant in VARIANTS if variant not in case.skips):
        print(variant)
        model, feeds = case.build(variant)
        if variant in case.refuses:
            with pytest.raises(Refused, match="cannot be differentiated"):
                derivative(model, "jvp", **options)
        else:
            actual = results(derivative(model, "jvp", **options), feeds, direction)
            assert_close(dict(zip(expected, actual)), expected, 2 * case.tolerance)


def assert_like_its_members(model, feeds, names):
    """The second member has the elements of `names` in reverse."""
    members = [feeds, feeds | {name: np.array(np.flip(feeds[name])) for name in names}]
    runner = session(model, optimize=False)
    # BatchNormalization changes its statistics in place.
    outputs = [runner.run(None, {name: x.copy() for name, x in member.items()}) for member in members]
    actual = run(batched(model, names), feeds | {name: np.stack([each[name] for each in members]) for name in names})
    assert_close(dict(enumerate(actual.values())), dict(enumerate(map(np.stack, zip(*outputs)))), 1e-4)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_an_operator_and_its_gradient_can_be_batched(case):
    """In all inputs, as for `perSample`; in some, as with shared weights; and in the seeds, as for a Jacobian."""
    options = {"gradsRequired": case.differentiated, "allowUnused": True, "include": ["jointGraph"], **case.options}
    for variant in [variant for variant in ("static", "dynamic") if variant not in {*case.skips, *case.refuses}]:
        model, feeds = case.build(variant)
        joint, seeds = autodiff(model, **options)["jointGraph"], random_seeds(run(model, feeds))
        declared = joint.graph.input[len(feeds) :]
        seeds = {x.name: seeds[x.name.removeprefix("Gradient___")] for x in declared}
        if not all(x.type.tensor_type.HasField("shape") for x in declared):
            assert (case.op, variant) == ("Squeeze", "dynamic")  # Results of unknown rank cannot be stacked.
            continue
        first, *others = case.differentiated
        choices = [[first, *seeds], others] if variant == "static" else [[*seeds], [first, *others, *seeds]]
        for names in filter(None, choices):
            print(variant, names)
            assert_like_its_members(joint, feeds | seeds, names)


@pytest.mark.parametrize("family", COUNTS)
@pytest.mark.parametrize("seed", range(2))
def test_a_fused_or_classical_operator(family, seed):
    """Against the kernel's slope, then batched: in its tangents, and for the second node in its inputs too."""
    case, model, feeds = build(family, seed)
    direction = random_seeds(feeds, case.differentiated)
    expected = slopes(model, feeds, direction, getattr(case, "step", 2e-3))
    reply = derivative(model, "jvp", of=list(expected), wrt=case.differentiated, allowUnused=True)
    actual = dict(zip(expected, results(reply, feeds, direction)))
    assert_close(specified(case, actual), specified(case, expected), 1e-2)

    graph, tangents = reply["graph"], {entry["input"]: direction[entry["wrt"]] for entry in reply["tangents"]}
    # What a kernel leaves unspecified cannot be compared, and text cannot be subtracted.
    compared = [y for y in graph.graph.output if y.name in expected and y.name not in case.specified]
    compared += graph.graph.output[len(model.graph.output) :]
    graph = onnx.helper.make_model(
        onnx.helper.make_graph(graph.graph.node, "g", graph.graph.input, compared, graph.graph.initializer),
        opset_imports=graph.opset_import,
        ir_version=graph.ir_version,
    )
    assert_like_its_members(graph, feeds | tangents, [*tangents, *case.differentiated * seed])
