import shutil
import subprocess
from collections import defaultdict
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

from tests.support.gradients import autodiff, parse

DENSE = "g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { h = MatMul(x, w)  y = Sin(h) }"
EXPORTS = Path(__file__).parents[1] / "models" / "exports"
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def boxes(svg):
    """Each kind's labels, in one of our pictures or in one that Graphviz drew."""
    found = defaultdict(set)
    for group in ElementTree.fromstring(svg).findall(".//{*}g[@class]"):
        if (kind := group.get("class").removeprefix("node ")) not in ("graph", "cluster", "edge"):
            found[kind].add(group.findtext("{*}text"))
    return found


@pytest.fixture(params=["svg", pytest.param("dot", marks=needs_graphviz)])
def drawn(request):
    def draw(model, **options):
        text = autodiff(model, include=[request.param], **options)[request.param]
        if request.param == "dot":
            text = subprocess.run(["dot", "-Tsvg"], input=text.encode(), capture_output=True, check=True).stdout
        return boxes(text)

    return draw


def test_saved_recomputed_and_gradient_are_told_apart(drawn):
    saving, recomputing = drawn(DENSE), drawn(DENSE, stitchStrategy="RecomputeMinimal")
    assert (saving["saved"], saving["recomputed"]) == ({"h"}, set())
    assert (recomputing["saved"], recomputing["recomputed"]) == (set(), {"MatMul"})
    assert (saving["gradient"], saving["weight"]) == ({"∇ x", "∇ w", "∇ y"}, {"w"})


def test_names_stay_text(drawn):
    model = parse(DENSE)
    model.graph.name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = '"];<b>&lt;\\N\0\n\\'
    assert drawn(model)["saved"] == {'"];<b>&lt;\\N\ufffd\ufffd\\'}


def test_a_large_graph_collapses_along_its_modules(drawn):
    found = drawn(onnx.load(EXPORTS / "bert_torchscript.onnx"))
    assert 4 < len(found["forward"]) <= 16 and any("layer.1" in label for label in found["forward"])
    assert len(found["forward"] & found["backward"]) > 4


def test_a_long_chain_without_names_collapses_too(drawn):
    nodes = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(500))
    found = drawn(f"g (float[2] t0) => (float[2] t500) {{ {nodes} }}")
    assert len(found["forward"]) == 8 and "nodes 1 to 63" in found["forward"] & found["backward"]


def test_a_graph_without_nodes(drawn):
    assert drawn("g (float[2] x) => (float[2] x) {}")["gradient"] == {"∇ x"}


@pytest.mark.parametrize("model", [parse(DENSE), onnx.load(EXPORTS / "gpt2_dynamo.onnx")], ids=["full", "collapsed"])
def test_no_two_boxes_overlap(model):
    panels = ElementTree.fromstring(autodiff(model, include=["svg"])["svg"]).findall("{*}g/{*}g")
    assert len(panels) == 2
    for panel in panels:
        places = [
            (*map(float, box.get("transform")[len("translate(") : -1].split()), float(box.find("{*}rect").get("width")))
            for box in panel.findall("{*}g")
        ]
        assert all(a[1] != b[1] or abs(a[0] - b[0]) > (a[2] + b[2]) / 2 for a, b in combinations(places, 2))
