"""Gives two kinds of output a node of their own, which spells out their shape.

OpenVINO takes an empty Constant for a scalar. MNN fuses a product, a bias and an activation, and moves a Reshape behind
an activation. It then garbles a result among them that is both read and an output.
"""

from engine.build.editor import editing
from engine.build.tensors import full
from engine.build.value import named, op
from engine.ir.definitions import ELEMENTWISE
from engine.ir.graph import Graph, inputs_of
from engine.ir.model import Model
from engine.passes.specialize.dialect import sizes


def shaped_outputs(model: Model, graph: Graph) -> Graph:
    read_outputs, sums = set(graph.outputs).intersection(inputs_of(graph.nodes)), dict[str, str]()
    with editing(model, graph) as editor:
        for node in graph.nodes:
            node = node if sums.keys().isdisjoint(node.inputs) else node.rewired(sums)
            result = graph.types[name := node.outputs[0]]
            if node.op == "Identity" and 0 in sizes(result):
                editor.replace(node, full(sizes(result), 0, result.dtype))
            elif name in read_outputs and (node.op in ("Gemm", "MatMul", "Reshape") or node.op in ELEMENTWISE):
                sums[name] = editor.emit(node.op, node.inputs, node.attributes, 1, [result]).outputs[0]
                editor.replace(node, op.Reshape(named(sums[name]), sizes(result)))
            else:
                editor.keep(node)
        return editor.finish()
