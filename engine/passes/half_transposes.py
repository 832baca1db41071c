"""Keeps ONNX Runtime from a crash as it loads a 16-bit product whose operand was time-major.

Its optimizer swaps a Transpose of the first axis with the Cast that follows, to fuse it into the MatMul. If the
operands' ranks then forbid that, it crashes. On a CPU it adds such a Cast to every float16 product itself.
"""

from engine.build.editor import Editor, rewrite
from engine.build.value import Value, named, typed
from engine.ir.definitions import COPYING
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.ir.types import HALVES


def shield_half_transposes(model: Model, root: Graph) -> Graph:
    if HALVES.isdisjoint(model.inference.dtypes):
        return root
    exposed = {graph: _exposed(graph) for graph in root.family()}
    at_risk = {
        node: names
        for graph, names in exposed.items()
        for node in graph.nodes
        if node.op == "MatMul" and not names.isdisjoint(node.inputs) and _ranks_differ(node, graph)
    }

    def behind_a_view(editor: Editor, node: Node) -> Value:
        operands = [x for x in map(named, node.inputs) if x.name in at_risk[node]]
        views = {x.name: typed(x.type.plain, "Reshape", x, [0] * x.rank).name for x in operands}
        return editor.keep_unnamed(node.rewired(views))

    return rewrite(model, root, lambda node, _: node in at_risk, behind_a_view) if at_risk else root


def _exposed(graph: Graph) -> set[str]:
    """The results of such Transposes, also cast or transposed again, that have had 16 bits."""
    was_half: dict[str, bool] = {}
    for node in graph.nodes:
        moves_first = node.op == "Transpose" and len(perm := node.attributes.get("perm", ())) > 2 and perm[0] != 0
        if moves_first or ((node.op in COPYING or node.op == "Transpose") and node.inputs[0] in was_half):
            name = node.outputs[0]
            was_half[name] = was_half.get(node.inputs[0], False) or graph.types[name].dtype in HALVES
    return {name for name, is_half in was_half.items() if is_half and graph.types[name].shape}


def _ranks_differ(node: Node, graph: Graph) -> bool:
    return len({len(static_type.shape or ()) for static_type in graph.types_of(node.inputs)}) > 1
