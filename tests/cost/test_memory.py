"""The peak against a plain simulation of an allocator that hands dead buffers on."""

import random

import pytest

from engine.cost.memory import Buffer, peak
from engine.ir.graph import Graph, Node
from engine.stitch.budget.timeline import Timeline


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
    assert peak(nodes, buffers, outputs, {}) == simulated(nodes, buffers, outputs)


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
    assert timeline.peak(forward) == simulated(schedule, buffers, {"b24"})
