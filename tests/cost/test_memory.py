"""The peak against a plain simulation of an allocator that hands dead buffers on."""

import random

import pytest

from engine.cost.arena import arena_bytes
from engine.cost.memory import Buffer, lives, peak_of, resident_peak
from engine.ir.graph import Graph, Node
from engine.stitch.budget.timeline import Timeline
from tests.cost.test_budgeted import budgeted, least
from tests.support.gradients import autodiff


def random_nodes(rng, prefix, count, readable):
    nodes, readable = [], list(readable)
    for i in range(count):
        op = rng.choice(["Add", "Add", "Add", "Reshape"])
        inputs = (rng.choice(readable[-3:]), rng.choice(readable))
        nodes.append(Node(op, inputs, (f"{prefix}{i}",)))
        readable.append(f"{prefix}{i}")
    return nodes


def random_buffers(rng, nodes):
    return {node.outputs[0]: Buffer(*rng.choice([(10, 1), (10, 2), (70, 3), (0, 4)])) for node in nodes}


def simulated(nodes, buffers, outputs):
    root = {}
    for node in nodes:
        [name] = node.outputs
        root[name] = root.get(node.inputs[0]) if node.op == "Reshape" and name not in outputs else name
    last = {root.get(name): step for step, node in enumerate(nodes) for name in (*node.outputs, *node.inputs)}
    blocks, free, block_of = [], [], {}
    for step, node in enumerate(nodes):
        [name] = node.outputs
        if root[name] == name:
            fitting = [block for block in free if block["buffer"] == buffers[name] and name not in outputs]
            if fitting:
                free = [block for block in free if block is not fitting[-1]]
            else:
                blocks.append({"buffer": buffers[name], "first": step})
            block_of[name] = (fitting or blocks)[-1]
            block_of[name]["last"] = len(nodes) if name in outputs else last[name]
        free += [block for held, block in block_of.items() if last[held] == step and held not in outputs]
    return max(sum(b["buffer"].size for b in blocks if b["first"] <= at <= b["last"]) for at in range(len(nodes)))


@pytest.mark.parametrize("seed", range(25))
def test_peak_is_the_simulated_one(seed):
    rng = random.Random(seed)
    nodes = random_nodes(rng, "t", 30, ["x"])
    buffers, outputs = random_buffers(rng, nodes), {"t29", f"t{rng.randrange(29)}"}
    assert peak_of(lives(nodes, buffers, outputs, {})) == simulated(nodes, buffers, outputs)


@pytest.mark.parametrize("seed", range(25))
def test_a_timeline_knows_the_peak_of_its_schedule(seed):
    rng = random.Random(seed)
    forward = random_nodes(rng, "f", 15, ["x"])
    taken = [node.outputs[0] for node in forward]
    backward = random_nodes(rng, "b", 25, [*taken, "g"])
    buffers = random_buffers(rng, forward + backward)
    timeline = Timeline(Graph("", "function", [*taken, "g"], ["b24"], backward, {}), buffers, {})
    schedule, present = timeline.schedule(forward), {"x", "g"}
    for node in schedule:
        assert present.issuperset(node.inputs)
        present.update(node.outputs)
    assert peak_of(timeline.lives(forward)) == simulated(schedule, buffers, {"b24"})


MIB = 2**20


@pytest.mark.parametrize(
    ("buffers", "touched", "regions"),
    [
        ([(0, 0, 3), (1, 1, 3)], 3, 4),
        ([(0, 0, 3), (1, 1, 5)], 3 + 5, 4 + 8),
        ([(0, 0, 7), (1, 1, 2), (1, 1, 2), (2, 2, 8)], 8, 8),
        ([(0, 1, 5), (1, 1, 3)], 5 + 3, 8 + 8),
    ],
    ids=["reused", "too large for the last region", "freed neighbours are joined", "no split for a small rest"],
)
def test_the_arena_is_played_by_the_runtimes_rules(buffers, touched, regions):
    found = arena_bytes([(first, last, size * MIB) for first, last, size in buffers])
    assert found == touched * MIB + regions * MIB // 32


def test_gaps_count_in_the_report_and_in_a_budget():
    """Each tensor is larger than all before it, so none finds room where they were."""
    layers = " ".join(f"p{i} = Pad(t{i}, more)  t{i + 1} = Sin(p{i})" for i in range(6))
    model = f"main (float[n, 1] t0) => (float[n, 7] t6) <int64[4] more = {{0, 0, 0, 1}}> {{ {layers} }}"
    small, large = (autodiff(model, dims={"n": n}, include=["report"])["report"]["peakBytes"] for n in (16, MIB))
    assert large > 1.15 * small * MIB / 16
    lowest = least(model, "peakBytes", dims={"n": MIB})
    assert budgeted(model, {"peakBytes": lowest}, dims={"n": MIB})["report"]["peakBytes"] == lowest


def test_space_outside_the_arena_comes_on_top_of_its_peak():
    nodes = [Node("Sin", ("x",), ("a",)), Node("ReduceSum", ("a",), ("b",)), Node("ScatterElements", ("b",), ("c",))]
    buffers = {"a": Buffer(100), "b": Buffer(1, 1), "c": Buffer(1, 2)}
    peaks = [resident_peak(lives(nodes, buffers, {"c"}, {node: 50}), False) for node in (nodes[0], nodes[2])]
    assert peaks == [100 + 50, 101 + 50]


def test_a_kernels_patches_count():
    """The gradient is a ConvTranspose, which holds nine values for each of the image's."""
    model = """main (float[1, 4, 32, 32] x, float[4, 4, 3, 3] w) => (float[1, 4, 32, 32] y) {
        y = Conv <pads = [1, 1, 1, 1]> (x, w) }"""
    reply = autodiff(model, gradsRequired=["x"], include=["bwdGraph", "report"])
    assert "ConvTranspose" in {node.op_type for node in reply["bwdGraph"].graph.node}
    assert reply["report"]["peakBytes"] == (1 + 9) * 4 * 32 * 32 * 4  # With the provided gradient.
