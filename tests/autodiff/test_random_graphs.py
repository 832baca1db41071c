"""Random graphs under every strategy and random stitches: the contract holds, and the gradients are right."""

import random

import numpy as np
import pytest

from tests.support.gradients import (
    STRATEGIES,
    assert_close,
    assert_valid,
    autodiff,
    finite_differences,
    parse,
    random_seeds,
    run,
    run_pair,
    stitch,
)

SHAPES = {"full": ("N,3", (2, 3)), "row": ("3", (3,)), "column": ("N,1", (2, 1)), "loose": ("M,K", (1, 3))}


class Generator:
    """Writes a graph in ONNX's text syntax. Every tensor broadcasts against `x0`, which has the full shape."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0
        self.functions = {}

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def nodes(self, visible, count, depth):
        """Returns the text of `count` nodes, and appends their outputs to `visible`."""
        kinds = [self.unary, self.unary, self.binary, self.binary, self.mean]
        kinds += [self.call, self.branch, self.loop] * (depth < 2)
        lines = []
        for _ in range(count):
            outputs, text = self.random.choice(kinds)(visible, depth)
            lines.append(f"{', '.join(outputs)} = {text}")
            visible += outputs
        return "\n".join(lines)

    def pick(self, visible):
        return self.random.choice(visible[-4:] if self.random.random() < 0.6 else visible)

    def block(self, visible, outputs, depth):
        """Nodes and the names of their results, some of which may be dead ends or passed straight through."""
        visible, results = list(visible), [self.name() for _ in range(outputs)]
        text = self.nodes(visible, self.random.randint(1, 3), depth + 1)
        return "\n".join([text, *(f"{name} = Identity({self.pick(visible)})" for name in results)]), results

    def unary(self, visible, depth):
        return [self.name()], f"{self.random.choice(['Sin', 'Tanh', 'Sigmoid', 'Neg'])}({self.pick(visible)})"

    def binary(self, visible, depth):
        return [self.name()], f"{self.random.choice(['Add', 'Sub', 'Mul'])}({self.pick(visible)}, {self.pick(visible)})"

    def mean(self, visible, depth):
        return [self.name()], f"ReduceMean({self.pick(visible)})"

    def call(self, visible, depth):
        if not self.functions or self.random.random() < 0.5:
            text, results = self.block(["a", "b"], 2, depth)
            header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
            name = f"F{self.name()}"
            self.functions[name] = f"{header} {name} (c, n, a, b) => ({', '.join(results)}) {{ {text} }}"
        callee = self.random.choice(list(self.functions))
        return [self.name(), self.name()], f"local.{callee}(c, n, {self.pick(visible)}, {self.pick(visible)})"

    def branch(self, visible, depth):
        blocks = [self.block(visible, 2, depth) for _ in range(2)]
        yes, no = (f"{self.name()} () => ({', '.join(results)}) {{ {text} }}" for text, results in blocks)
        return [self.name(), self.name()], f"If(c) <then_branch = {yes}, else_branch = {no}>"

    def loop(self, visible, depth):
        index, going, goes_on, *carried = (self.name() for _ in range(5))
        text, results = self.block(visible + carried, 2, depth)
        signature = f"(int64 {index}, bool {going}, {', '.join(carried)}) => (bool {goes_on}, {', '.join(results)})"
        body = f"{self.name()} {signature} {{ {goes_on} = Identity({going})\n{text} }}"
        return [self.name(), self.name()], f'Loop(n, "", {self.pick(visible)}, {self.pick(visible)}) <body = {body}>'


def random_problem(seed):
    generator, rng = Generator(seed), np.random.default_rng(seed)
    choose = generator.random
    kinds = ["full", *choose.choices(list(SHAPES), k=2)]
    feeds = {f"x{i}": rng.normal(size=SHAPES[kind][1]) for i, kind in enumerate(kinds)}
    inputs = ", ".join(f"double[{SHAPES[kind][0]}] {name}" for name, kind in zip(feeds, kinds))
    visible = list(feeds)
    text = generator.nodes(visible, choose.randint(3, 7), 0)
    outputs = list(dict.fromkeys([visible[-1], *choose.sample(visible, 2)]))
    graph = f"g (bool c, int64 n, {inputs}) => ({', '.join(outputs)}) {{ {text} }}"
    options = {
        "gradsProvided": choose.sample(outputs, choose.randint(1, len(outputs))),
        "gradsRequired": choose.sample(list(feeds), choose.randint(1, 3)),
        "allowUnused": True,
    }
    feeds |= {"c": np.array(choose.random() < 0.5), "n": np.array(choose.randint(0, 3))}
    return parse("\n".join([graph, *generator.functions.values()])), feeds, options, choose


def stitched_at_random(model, options, choose):
    reply = autodiff(model, stitchStrategy="Unstitched", **options)
    for strategy in choose.sample(STRATEGIES, 2):
        forward = reply["fwdGraph"].graph
        inputs, outputs = ({entry.name for entry in side} for side in (forward.input, forward.output))
        refused = {"AddFwdOutputs": outputs, "SafeAddFwdOutputs": inputs & outputs}.get(strategy, inputs)
        entries = enumerate(reply["bwdGraphInfo"]["expectedInputs"])
        accepted = [i for i, entry in entries if entry["type"] == "Fwd" and entry["fwdId"] not in refused]
        reply = stitch(reply, stitchStrategy=strategy, stitchIndices=choose.sample(accepted, len(accepted) // 2))
    return stitch(reply, stitchStrategy=choose.choice(STRATEGIES))


def assert_contract(model, reply, options):
    forward, info = reply["fwdGraph"].graph, reply["bwdGraphInfo"]
    provided = [{"fwdId": name, "type": "FwdGrad"} for name in options["gradsProvided"]]
    assert info["expectedInputs"][: len(provided)] == provided
    assert info["expectedOutputs"] == [{"fwdId": name, "type": "FwdGrad"} for name in options["gradsRequired"]]
    assert [entry.name for entry in forward.input] == [entry.name for entry in model.graph.input]
    assert [entry.name for entry in forward.output[: len(model.graph.output)]] == [e.name for e in model.graph.output]
    obtainable = {entry.name for entry in (*forward.input, *forward.output)}
    assert all(e["type"] == "Fwd" and e["fwdId"] in obtainable for e in info["expectedInputs"][len(provided) :])
    assert_valid(reply["fwdGraph"])
    assert_valid(reply["bwdGraph"])


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed):
    model, feeds, options, choose = random_problem(seed)
    outputs = run(model, feeds, optimize=False)
    seeds = random_seeds(outputs, options["gradsProvided"])
    expected = finite_differences(model, feeds, seeds, options["gradsRequired"])
    replies = [autodiff(model, stitchStrategy=strategy, **options) for strategy in STRATEGIES]
    for reply in (*replies, stitched_at_random(model, options, choose)):
        assert_contract(model, reply, options)
        stitched, gradients = run_pair(reply, feeds, seeds)
        assert_close(stitched, outputs, 1e-12)
        assert_close(gradients, expected, 1e-6)
