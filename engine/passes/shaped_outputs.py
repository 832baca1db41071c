"""Gives some outputs a node of their own, which spells out their shape.

OpenVINO takes an empty Constant for a scalar. MNN fuses a product, a bias and an activation, and moves a Reshape behind
an activation. It then garbles a result among them that is both read and an output. A grouped Conv that takes in its
bias loses the name of the sum.
"""

from engine.build.editor import editing
from engine.build.tensors import full
from engine.build.value import named, op
from engine.ir.definitions import ELEMENTWISE
from engine.ir.graph import Graph, inputs_of, nodes_with, outputs_of
from engine.ir.model import Model
from engine.passes.specialize.dialect import sizes


def shaped_outputs(model: Model, graph: Graph) -> Graph:
    at_risk, sums = _fused_outputs(graph), dict[str, str]()
    with editing(model, graph) as editor:
        for node in graph.nodes:
            node = node if sums.keys().isdisjoint(node.inputs) else node.rewired(sums)
            result = graph.types[name := node.outputs[0]]
            if node.op == "Identity" and 0 in sizes(result):
                editor.replace(node, full(sizes(result), 0, result.dtype))
            elif name in at_risk:
                sums[name] = editor.emit(node.op, node.inputs, node.attributes, 1, [result]).outputs[0]
                editor.replace(node, op.Reshape(named(sums[name]), sizes(result)))
            else:
                editor.keep(node)
        return editor.finish()


def _fused_outputs(graph: Graph) -> set[str]:
    read = set(inputs_of(graph.nodes)).intersection(
        outputs_of(nodes_with({"Gemm", "MatMul", "Reshape", *ELEMENTWISE}, graph.nodes))
    )
    grouped = {node.outputs[0] for node in nodes_with({"Conv"}, graph.nodes) if node.attributes.get("group", 1) > 1}
    biased = outputs_of(node for node in nodes_with({"Add"}, graph.nodes) if node.inputs[0] in grouped)
    return read.union(biased).intersection(graph.outputs)
