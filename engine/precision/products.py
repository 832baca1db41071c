"""Brings out the plain products that packed and fused operators hold."""

from collections.abc import Callable, Container

from engine.build.editor import Editor, editing
from engine.build.value import Results, as_list
from engine.errors import CannotDifferentiate
from engine.ir.definitions import BILINEAR, DEFINITIONS, PROJECTING, ROUNDING
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.ir.types import FLOATS

Spared = Container[str]
"""The operators and graphs whose gradient the user gives. They stay as they are."""


def may_change(node: Node, spared: Spared) -> bool:
    return not node.detached and node.op not in spared and node.op not in ROUNDING


def with_plain_products(model: Model, graph: Graph, spared: Spared, is_wanted: Callable[[str], bool]) -> Graph:
    """Decomposes each such operator whose matrix `is_wanted`. One that rounds its input itself is left."""

    def applies(node: Node) -> bool:
        if node.op not in PROJECTING or node.op in BILINEAR or not DEFINITIONS[node.op].decomposition:
            return False
        return may_change(node, spared) and graph.types[node.inputs[0]].dtype in FLOATS and is_wanted(node.inputs[1])

    if not any(map(applies, graph.nodes)):
        return graph
    with editing(model, graph) as editor:
        for node in graph.nodes:
            if applies(node) and (results := _decomposed(editor, node)):
                editor.replace(node, results)
            else:
                editor.keep(node)
        return editor.finish()


def _decomposed(editor: Editor, node: Node) -> Results | None:
    """None unless it gives every output."""
    try:
        results = DEFINITIONS[node.op].decompose(node, *editor.inputs_of(node))
    except CannotDifferentiate:
        return None
    listed = [*as_list(results), *[None] * len(node.outputs)]
    return listed if all(value or not name for name, value in zip(node.outputs, listed)) else None
