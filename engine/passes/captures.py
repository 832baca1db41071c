"""Changes how a branch or a body reads tensors from outside, where OpenVINO refuses the plain way."""

from dataclasses import replace

from engine.build.editor import Editor, rewrite
from engine.build.value import Value, named, op
from engine.ir.graph import Graph, Node
from engine.ir.model import Model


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

    def with_copies(editor: Editor, node: Node) -> list[Value]:
        inputs = tuple(op.Identity(named(name)).name if name in outputs else name for name in node.inputs)
        copy = editor.append(replace(node, inputs=inputs, outputs=()), editor.graph.types_of(node.outputs))
        return list(map(named, copy.outputs))

    outputs = set(root.outputs)
    return rewrite(model, root, applies, with_copies)
