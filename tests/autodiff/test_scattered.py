"""Reading a tensor or a sequence piece by piece: the gradient is right, and its whole is built only once."""

import numpy as np
import onnx
import pytest

from engine.errors import Refused
from engine.formats import encode
from tests.derivatives.running import derivative, differences, results, second_differences, slopes
from tests.support.gradients import assert_close, autodiff, check_gradients, parse, run_pair

RNG = np.random.default_rng(0)


def looping(reads, x="double[T,2,3]", before="", shape="2,3", dtype="double"):
    return f"""g (int64 n, int64[K] order, {x} x, {dtype}[{shape}] h) => ({dtype}[{shape}] y)
      <bool yes = {{1}}, int64 one = {{1}}, int64[1] first = {{0}}> {{
      {before}
      y = Loop(n, yes, h) <body = b (int64 i, bool c, {dtype}[{shape}] s) => (bool d, {dtype}[{shape}] t) {{
        d = Identity(c)  at = Gather(order, i)  {reads}  m = Mul(s, r)  t = Sin(m) }}> }}"""


def sliced(end, start="Identity(u)"):
    return f"""three = Constant<value_int=3>()  u = Unsqueeze(at, first)  start = {start}  {end}
      e = Slice(x, start, end, first)  squares = Mul(e, e)  r = ReduceSum<keepdims=0>(squares, first)"""


PAIRS = "b = Shape<end=1>(x)  u = Unsqueeze(one, first)  size = Concat<axis=0>(b, u)  j = Expand(at, size)"
SPLIT = "q = SplitToSequence<keepdims=0>(x)"
LOOPS = {
    "rows": (looping("r = Gather(x, at)"), (5, 2, 3)),
    "columns": (looping("r = Gather<axis=1>(x, at)", "double[2,T,3]"), (2, 5, 3)),
    "open sizes": (looping("r = Gather<axis=-1>(x, at)", "double[B,3,T]", shape="B,3"), (2, 3, 5)),
    "two reads": (looping("j = Sub(at, one)  a = Gather(x, at)  e = Gather(x, j)  r = Mul(a, e)"), (5, 2, 3)),
    "GatherND": (looping("j = Unsqueeze(at, first)  r = GatherND(x, j)"), (5, 2, 3)),
    "GatherND of a batch": (
        looping(f"{PAIRS}  r = GatherND<batch_dims=1>(x, j)", "double[B,T,3]", shape="B,3"),
        (2, 5, 3),
    ),
    "GatherElements": (
        looping(
            "row = Constant<value_ints=[1,2,3]>()  j = Expand(at, row)  e = GatherElements(x, j)  r = Squeeze(e, first)"
        ),
        (5, 2, 3),
    ),
    "Slice": (looping(sliced("end = Add(start, one)")), (5, 2, 3)),
    "windows that cross either end": (looping(sliced("end = Add(start, three)")), (5, 2, 3)),
    "windows longer than the tensor": (looping(sliced("end = Add(three, start)")), (2, 2, 3)),
    "windows of nothing": (looping(sliced("end = Add(start, three)")), (0, 2, 3)),
    "chunks": (looping(sliced("next = Add(u, one)  end = Mul(next, three)", "Mul(u, three)")), (11, 2, 3)),
    "chunks that stop at the end": (
        looping(sliced("size = Shape<end=1>(x)  stop = Add(start, three)  end = Min(stop, size)")),
        (5, 2, 3),
    ),
    "a Slice along two axes": (
        looping(
            "u = Unsqueeze(at, first)  start = Concat<axis=0>(first, u)  span = Constant<value_ints=[2,1]>()"
            "  end = Add(start, span)  e = Slice(x, start, end)  axis = Constant<value_ints=[1]>()"
            "  r = ReduceSum<keepdims=0>(e, axis)",
            "double[3,T,3]",
        ),
        (3, 5, 3),
    ),
    "sequence": (looping("r = SequenceAt(q, at)", before=SPLIT), (5, 2, 3)),
    "two elements": (
        looping("a = SequenceAt(q, at)  e = SequenceAt(q, one)  r = Mul(a, e)", before=SPLIT),
        (5, 2, 3),
    ),
}


def feeds(trips, shape):
    order = np.array([0, 3, -1, 3, 4])
    return {"n": np.array(trips), "order": order, "x": RNG.normal(size=shape), "h": RNG.normal(size=(2, 3))}


def in_loops(graph, inside=False):
    for node in graph.node:
        yield from [node.op_type] * inside
        for attribute in node.attribute:
            yield from in_loops(attribute.g, inside=True)


@pytest.mark.parametrize("trips", [0, 5])
@pytest.mark.parametrize("case", LOOPS)
def test_a_loop_scatters_once_after_its_last_trip(case, trips):
    model, shape = LOOPS[case]
    reply = check_gradients(model, feeds(trips, shape), ["SafeAddFwdOutputs", "RecomputeMinimal"])
    assert "ScatterElements" in [node.op_type for node in reply["bwdGraph"].graph.node]
    assert not {"ScatterElements", "SequenceInsert", "Loop"}.intersection(in_loops(reply["bwdGraph"].graph))


def test_a_tensor_that_is_also_read_whole_is_summed():
    reads = "a = Gather(x, at)  e = ReduceSum<keepdims=0>(x, first)  r = Mul(a, e)"
    check_gradients(looping(reads), feeds(5, (5, 2, 3)), ["SafeAddFwdOutputs"])


HANDING_ON = """g (int64 n, int64[K] order, double[T,2,3] x, double[2,3] h) => (double[2,3] y, double[T,2,3] same) {
  y, same = Loop(n, "", h, x) <body = b (int64 i, bool c, double[2,3] s, double[T,2,3] u)
    => (bool d, double[2,3] t, double[T,2,3] v) {
    d = Identity(c)  v = Identity(u)  at = Gather(order, i)  r = Gather(READ, at)  m = Mul(s, r)  t = Sin(m) }> }"""


@pytest.mark.parametrize("trips", [0, 5])
@pytest.mark.parametrize("read", "uvx")
def test_a_tensor_that_is_only_handed_on_is_as_good_as_captured(read, trips):
    reply = check_gradients(HANDING_ON.replace("READ", read), feeds(trips, (5, 2, 3)))
    assert "ScatterElements" not in in_loops(reply["bwdGraph"].graph)
    [loop] = [node for node in reply["fwdGraph"].graph.node if node.op_type == "Loop"]
    assert len(loop.output) <= 4  # Only the state and the iteration number are recorded.


@pytest.mark.parametrize("hands_gradient_on", [False, True])
def test_the_entry_of_such_a_body_can_be_posted_back(hands_gradient_on, monkeypatch):
    """Release 0.1 wrote entries that hand the tensor's gradient on from trip to trip."""
    with monkeypatch.context() as patched:
        for module in ("vjp", "loops") * hands_gradient_on:
            patched.setattr(f"engine.autodiff.{module}.invariants", lambda *_: [])
        reply = autodiff(HANDING_ON.replace("READ", "u"))
    entries = {
        key: entry | {"bwdGraph": encode(entry["bwdGraph"], "onnx")}
        for key, entry in reply["calledGraphsGradInfo"].items()
    }
    given = feeds(5, (5, 2, 3))
    check_gradients(
        reply["fwdGraph"], given, ["SafeAddFwdOutputs"], gradsProvided=["y", "same"], calledGraphsGradInfo=entries
    )


def test_half_precision():
    given = feeds(5, (5, 2, 3))
    halves = given | {name: given[name].astype(np.float16) for name in "xh"}
    _, expected = run_pair(autodiff(LOOPS["rows"][0]), given, {"y": np.ones((2, 3))})
    reply = autodiff(looping("r = Gather(x, at)", "float16[T,2,3]", dtype="float16"))
    _, gradients = run_pair(reply, halves, {"y": np.ones((2, 3), np.float16)})
    assert gradients["x"].dtype == np.float16
    assert_close(gradients, expected, 1e-2)


def test_a_scan_that_looks_up_a_batch_of_rows_in_a_table():
    model = """g (int64[T,B] ids, double[1024,1] table, double[B,1] h) => (double[B,1] y) {
      y = Scan(h, ids) <num_scan_inputs=1, body = b (double[B,1] s, int64[B] at) => (double[B,1] t) {
        r = Gather(table, at)  m = Mul(s, r)  t = Sin(m) }> }"""
    given = {"ids": np.array([[1, 7], [7, 7], [-1, 0]]), "table": RNG.normal(size=(1024, 1)), "h": np.ones((2, 1))}
    reply = check_gradients(model, given, ["SafeAddFwdOutputs"])
    assert "ScatterElements" not in in_loops(reply["bwdGraph"].graph)
    [scan] = [node for node in reply["bwdGraph"].graph.node if node.op_type == "Scan"]
    assert "table" not in scan.input  # As a state, it would be copied in each trip.


@pytest.mark.parametrize("split", [SPLIT, "q = SplitToSequence(x, lengths)"], ids=["alike", "ragged"])
def test_reading_every_element_builds_one_sequence(split):
    places = [0, 1, 2, -1, 1]
    reads = "  ".join(
        f"p{i} = Constant<value_int={at}>()  e{i} = SequenceAt(q, p{i})  s{i} = Sin(e{i})"
        f"  t{i} = ReduceSum<keepdims=0>(s{i})"
        for i, at in enumerate(places)
    )
    model = f"""g (double[4,2] x) => (double y) <int64[3] lengths = {{1, 2, 1}}> {{
      {split}  {reads}  y = Sum(t0, t1, t2, t3, t4) }}"""
    reply = check_gradients(parse(model), {"x": RNG.normal(size=(4, 2))})
    built = [node for node in reply["bwdGraph"].graph.node if node.op_type in ("Loop", "ScatterElements")]
    assert len(built) == 1


@pytest.mark.parametrize("trips", [0, 5])
@pytest.mark.parametrize("lengths", [[1, 2, 0, 3, 2], [0, 0, 0, 8, 0]], ids=["padded", "too uneven to pad"])
@pytest.mark.parametrize("other", ["Identity(u)", "SequenceAt(q, one)"])
def test_a_loop_over_a_ragged_sequence(other, lengths, trips):
    before = f"lengths = Constant<value_ints={lengths}>()  q = SplitToSequence(x, lengths)"
    reads = f"u = SequenceAt(q, at)  v = {other}  e = Concat<axis=0>(u, v)  r = ReduceSum<keepdims=0>(e, first)"
    model, given = looping(reads, before=before), feeds(trips, (8, 2, 3))
    reply = check_gradients(model, given, ["SafeAddFwdOutputs", "RecomputeMinimal"])
    [choice] = [node for node in reply["bwdGraph"].graph.node if node.op_type == "If"]
    padding, summing = (onnx.helper.get_node_attr_value(choice, name) for name in ("then_branch", "else_branch"))
    assert not {"SequenceInsert", "ScatterElements"}.intersection(in_loops(padding))
    assert "Loop" not in in_loops(summing)
    direction = {"x": given["x"]}
    [tangent] = results(derivative(model, "jvp", wrt=["x"]), given, direction)
    assert_close({"y": tangent}, slopes(parse(model), given, direction, 1e-6), 1e-5)


@pytest.mark.parametrize("target", ["onnx", "static"])
def test_a_loop_over_chunks_of_which_the_last_is_short(target):
    reads = "u = SequenceAt(q, i)  r = ReduceSum<keepdims=0>(u, first)"
    model = looping(reads, before="n = Constant<value_int=3>()  q = SplitToSequence(x, n)")
    model, given = parse(model.replace("int64 n, ", "")), feeds(3, (8, 2, 3))
    del given["n"]
    [jacobian] = results(derivative(model, "jacobian", wrt=["x"], target=target, dims={"T": 8, "K": 5}), given)
    assert_close({"x": jacobian}, {"x": differences(model, given, "y", "x")}, 1e-6)


def test_a_scan_over_a_ragged_sequence():
    model = """g (double[2,T] x, int64[K] lengths, double[2,1] h) => (double[2,1] y)
      <int64[1] one = {1}, int64[4] order = {1, -1, 0, 1}> {
      q = SplitToSequence<axis=1>(x, lengths)
      y = Scan(h, order) <num_scan_inputs=1, body = b (double[2,1] s, int64 at) => (double[2,1] t) {
        e = SequenceAt(q, at)  z = Sin(e)  r = ReduceSum(z, one)  m = Mul(r, s)  t = Sin(m) }> }"""
    check_gradients(model, {"x": RNG.normal(size=(2, 6)), "lengths": np.array([1, 3, 2]), "h": np.ones((2, 1))})
    with pytest.raises(Refused, match="carry the gradient of a sequence"):
        autodiff(model.replace("SequenceAt(q, at)", "ConcatFromSequence<axis=1>(q)"))


def test_a_slice_of_any_length_is_summed():
    check_gradients(looping(sliced("end = Mul(start, three)")), feeds(5, (5, 2, 3)), ["SafeAddFwdOutputs"])


def summed_slice(end):
    return f"a# = Unsqueeze(at#, first)  b# = Add(a#, {end})  r# = Slice(x, a#, b#, first)"


READS = {
    "Gather": "r# = Gather(x, at#)",
    "Slice": summed_slice("one"),
    "windows": summed_slice("twenty"),
    "two axes": "a# = Mul(at#, corner)  b# = Add(a#, one)  r# = Slice(x, a#, b#)",
    "GatherND": "a# = Unsqueeze(at#, first)  r# = GatherND(x, a#)",
    "GatherElements": "a# = Expand(at#, row)  r# = GatherElements(x, a#)",
    "SequenceAt": "r# = SequenceAt(even, at#)",
    "uneven elements": "r# = SequenceAt(uneven, at#)",
}
PLACES = [*range(20), 3, -1, -4]


def unrolled(read, rows, fed):
    """One read for each of `PLACES`, which are constants or else `fed`."""
    position = "i# = Constant<value_int=#>()  at# = Gather(order, i#)" if fed else "at# = Constant<value_int=@>()"
    step = f"{position}  {READS[read]}  s# = Sin(r#)  t# = ReduceSum<keepdims=0>(s#)"
    steps = "  ".join(step.replace("#", str(i)).replace("@", str(at)) for i, at in enumerate(PLACES))
    return parse(f"""g (double[{rows},2] x, int64[K] order, int64[L] lengths) => (double y)
      <int64[1] first = {{0}}, int64[1] one = {{1}}, int64[1] twenty = {{20}}, int64[2] row = {{1, 2}},
       int64[2] corner = {{1, 0}}> {{
      even = SplitToSequence(x)  uneven = SplitToSequence(x, lengths)  {steps}
      y = Sum({", ".join(f"t{i}" for i in range(len(PLACES)))}) }}""")


@pytest.mark.parametrize(("rows", "fed"), [("T", False), ("T", True), (140, False)])
@pytest.mark.parametrize("read", READS)
def test_an_unrolled_recurrence_builds_few_tensors_of_its_inputs_size(read, rows, fed):
    size = 140 if rows == 140 else 22
    lengths = np.array([2, 0, *[1] * 19, size - 21])
    given = {"x": RNG.normal(size=(size, 2)), "order": np.array(PLACES), "lengths": lengths}
    graph = check_gradients(unrolled(read, rows, fed), given, ["SafeAddFwdOutputs"])["bwdGraph"].graph
    producers, terms, pending = {node.output[0]: node for node in graph.node}, 0, [graph.output[0].name]
    while pending:
        node = producers[pending.pop()]
        assert node.op_type != "SequenceInsert"
        if node.op_type in ("Add", "Identity", "ConcatFromSequence"):
            pending += node.input
        else:
            terms += 1
    assert terms <= 4


@pytest.mark.parametrize("read", ["Gather", "SequenceAt"])
def test_reads_are_scattered_at_once_in_a_graph_too_large_to_merge_equal_nodes(read, monkeypatch):
    monkeypatch.setattr("engine.build.builder.MOST_MERGEABLE", 10)
    given = {"x": RNG.normal(size=(22, 2)), "order": np.array(PLACES), "lengths": np.ones(22, np.int64)}
    graph = check_gradients(unrolled(read, "T", fed=True), given, ["SafeAddFwdOutputs"])["bwdGraph"].graph
    assert [node.op_type for node in graph.node].count("ScatterElements") == 1


@pytest.mark.parametrize("case", ["Slice", "chunks", "GatherND of a batch"])
def test_second_derivatives_through_a_loop(case):
    model, shape = LOOPS[case]
    given = feeds(5, shape)
    [hessian] = results(derivative(model, "hessian", wrt=["x"]), given)
    assert_close({"x": hessian}, {"x": second_differences(parse(model), given, "y", "x", "x")}, 1e-4)
