"""Makes one If of a model's If and its gradient's: tract gives every If the same name, and so refuses a second."""

from engine.build.builder import current
from engine.build.control import if_else, inline
from engine.build.editor import editing
from engine.build.value import Value, named
from engine.ir.definitions import LAYER
from engine.ir.dims import is_named
from engine.ir.graph import Graph, Node, inputs_of, live_nodes, nodes_with, outputs_of
from engine.ir.model import Model


def merge_branches(model: Model, root: Graph) -> Graph:
    """What lies between the two goes into both branches, so it may be a loss but no layer with weights."""
    match nodes_with({"If"}, root.nodes):
        case [first, second] if first.proto and not second.proto and first.inputs[0] == second.inputs[0]:
            pass
        case _:
            return root
    if any(x.container or x.shape is None or not all(map(is_named, x.shape)) for x in root.types_of(first.outputs)):
        return root  # tract refuses branches whose sizes differ.
    start, end = root.nodes.index(first), root.nodes.index(second)
    before, dependent, made = root.nodes[:start], list[Node](), set(first.outputs)
    for node in root.nodes[start + 1 : end]:
        if made.isdisjoint(node.inputs):
            before.append(node)
        else:
            dependent.append(node)
            made.update(filter(None, node.outputs))
    between = live_nodes(dependent, second.inputs)[0]
    if nodes_with(LAYER, between):
        return root
    merged, inside = [first, *between, second], set(between)
    after = [*(node for node in dependent if node not in inside), *root.nodes[end + 1 :]]
    read = {*inputs_of(after), *root.outputs}
    results = Node("If", (), tuple(name for name in outputs_of(merged) if name and name in read))

    def branch(attribute: str) -> list[Value]:
        names: dict[str, str] = {}
        for node in merged:
            if node in (first, second):
                called = (node.graphs or {})[attribute]
                outputs = inline(called, [named(names.get(x, x)) for x in node.captured_by(called).values()])
                names |= {name: x.name for name, x in zip(node.outputs, outputs) if name}
            else:
                copy = node.renamed(names)
                copy.outputs = ()
                names |= zip(node.outputs, current().append(copy, root.types_of(node.outputs)).outputs)
        return [named(names[name]) for name in results.outputs]

    with editing(model, root) as editor:
        editor.keep(*before)
        editor.replace(
            results, if_else(named(first.inputs[0]), lambda: branch("then_branch"), lambda: branch("else_branch"))
        )
        editor.keep(*after)
        return editor.finish()
