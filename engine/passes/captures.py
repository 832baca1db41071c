"""Changes how a branch or a body reads tensors from outside, where a runtime fails on the plain way."""

from collections.abc import Container
from dataclasses import replace
from functools import partial

from engine.build.editor import Editor, rewrite
from engine.build.value import Operator, Value, named, op
from engine.ir.definitions import DEQUANTIZING, PICKING
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.ir.types import FLOATS


def carry_scan_captures(model: Model, root: Graph) -> Graph:
    """Hand a Scan's body what it reads from outside as states that never change.

    A Scan of the model's own is changed only if it reads what we made an input, such as a fed weight. Otherwise its
    body must stay as `calledGraphsGradInfo` describes it.
    """

    def applies(node: Node, graph: Graph) -> bool:
        if node.op != "Scan" or not (captured := node.inputs[len(node.own_inputs) :]):
            return False
        if node.proto is not None and set(captured).difference(own_inputs).isdisjoint(graph.inputs):
            return False
        return not any(static_type.container for static_type in graph.types_of(captured))

    if not root.called():
        return root
    own_inputs = model.posted_inputs
    return root if _captures_data(model.main, own_inputs) else rewrite(model, root, applies, _carried)


def _captures_data(main: Graph, own_inputs: set[str]) -> bool:
    """OpenVINO then refuses the model itself, and a state would only be copied in each trip for nothing."""
    scans = [node for node in main.nodes if node.op == "Scan" and node.proto is not None]
    captured = {name for node in scans for name in node.inputs[len(node.own_inputs) :]}
    data = set(own_inputs)
    for node in main.nodes if captured else ():
        if not data.isdisjoint(node.inputs):
            data.update(node.outputs)
    return not data.isdisjoint(captured)


def _carried(editor: Editor, node: Node) -> list[Value]:
    body = (node.graphs or {})["body"]
    captured = body.captured_inputs
    body = replace(body, inputs=captured + body.declared_inputs, outputs=captured + body.outputs, captures=0)
    inputs = (*node.inputs[len(node.own_inputs) :], *node.own_inputs)
    types = editor.graph.types_of((*inputs[: len(captured)], *node.outputs))
    scan = editor.append(Node("Scan", inputs, (), node.attributes, {"body": body}, recomputed=node.recomputed), types)
    return [named(name) for name in scan.outputs[len(captured) :]]


def capture_no_outputs(model: Model, root: Graph) -> Graph:
    """Where a branch or body that we added reads an output of the graph, it reads a copy."""

    def applies(node: Node, graph: Graph) -> bool:
        return graph is root and node.proto is None and not outputs.isdisjoint(node.inputs[len(node.own_inputs) :])

    outputs = set(root.outputs)
    return rewrite(model, root, applies, partial(_with_copies, outputs, op.Identity))


def capture_nothing_dequantized(model: Model, root: Graph) -> Graph:
    """ONNX Runtime moves a DequantizeLinear past reshapes and slices, and crashes if a branch or body reads those.

    So it reads a Sum of one term, which no optimizer drops.
    """
    if not root.called():
        return root
    dequantized, moved = set[str](), set[str]()
    for graph in root.family():
        for node in graph.nodes:
            if node.op in DEQUANTIZING:
                dequantized.update(node.outputs)
            elif node.op in PICKING and (node.inputs[0] in dequantized or node.inputs[0] in moved):
                moved.update(name for name in node.outputs if graph.types[name].dtype in FLOATS)

    def applies(node: Node, graph: Graph) -> bool:
        return bool(node.graphs) and not moved.isdisjoint(node.inputs[len(node.own_inputs) :])

    return rewrite(model, root, applies, partial(_with_copies, moved, op.Sum)) if moved else root


def _with_copies(names: Container[str], copy: Operator, editor: Editor, node: Node) -> list[Value]:
    own = node.own_inputs
    inputs = (*own, *(copy(named(name)).name if name in names else name for name in node.inputs[len(own) :]))
    changed = editor.append(replace(node, inputs=inputs, outputs=()), editor.graph.types_of(node.outputs))
    return list(map(named, changed.outputs))
