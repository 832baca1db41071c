"""Puts open sizes in the forms that tract can follow.

It takes no input with a size that has no name, reads no product of two names, and has no Flatten that makes one.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from operator import mul

from engine.build.editor import Editor, editing, rewrite
from engine.build.tensors import narrow, shape_of
from engine.build.value import Value, named, op
from engine.errors import CannotDifferentiate
from engine.ir.dims import Atom, Dim, Sym, atoms, divide, maximum, of_atom, substitute, symbol, terms
from engine.ir.graph import Graph, Node, nodes_with
from engine.ir.model import Model
from engine.ir.types import Type, map_sizes


def reshape_for_flatten(model: Model, root: Graph) -> Graph:
    """The model's own Flatten nodes stay as they are."""

    def multiplies(node: Node) -> bool:
        shape, axis = root.types[node.inputs[0]].shape or (), node.attributes.get("axis", 1)
        return any(sum(isinstance(size, Sym) for size in side) > 1 for side in (shape[:axis], shape[axis:]))

    def reshaped(editor: Editor, node: Node) -> Value:
        return op.Reshape(named(node.inputs[0]), root.types[node.outputs[0]].shape, allowzero=1)

    if not (chosen := set(filter(multiplies, nodes_with({"Flatten"}, root.nodes)))):
        return root
    own = {node.output[0] for node in model.source.graph.node if node.op_type == "Flatten"}
    return rewrite(model, root, lambda node, _: node in chosen and node.outputs[0] not in own, reshaped)


def name_input_sizes(model: Model, graph: Graph) -> Graph:
    """Each size of an input that tract could not read gets a name of its own.

    If the graph knows that size from elsewhere too, a Slice that takes all tells tract that the two are equal.
    """
    distinct = dict.fromkeys(graph.types_of(graph.inputs))
    unread = dict.fromkeys(size for x in distinct for size in _open_sizes(x) if not _is_readable(size))
    if not unread or _is_beyond_tract(model):
        return graph
    names: dict[Sym, Dim] = {}
    meanings: dict[Dim, Dim] = {}
    if graph.kind != "main":  # A backward graph knows a size that depends on data only from the inputs that have it.
        names = {size: symbol(model.new_name("size")) for size in unread if size.atom and not size.atom.function}
    given = dict(names)
    for size in unread:
        names[size] = substitute(size, given, of_atom)
        if not _is_readable(meaning := names[size]):
            names[size] = name = symbol(model.new_name("size"))
            meanings[name] = meaning
    inputs = [name for name in graph.inputs if not unread.keys().isdisjoint(_open_sizes(graph.types[name]))]
    declared = {x: map_sizes(graph.types[x], lambda size: names.get(size, size)) for x in inputs}
    inferable = set(inputs).difference(graph.outputs, *(_uninferred(graph, node, unread) for node in graph.nodes))

    with editing(model, replace(graph, types=graph.types | declared)) as editor:
        cuts, copies, pending = dict[str, Value](), dict[str, str](), set(inputs)
        for node in graph.nodes:
            for x in [x for x in dict.fromkeys(node.inputs) if x in pending]:
                pending.remove(x)
                if (cut := _cut(named(x), meanings)).name != x:
                    cuts[x] = cut
                    if x in inferable:
                        declared[x] = graph.types[x]
                    else:
                        copies[x] = cut.name
            if _is_whole_shape(node) and node.inputs[0] in cuts:
                editor.replace(node, shape_of(cuts[node.inputs[0]]))
            else:
                editor.keep(node if copies.keys().isdisjoint(node.inputs) else node.rewired(copies))
        result = editor.finish()
    return replace(result, types=result.types | declared)


def _open_sizes(static_type: Type) -> list[Sym]:
    return [] if static_type.container else [size for size in static_type.shape or () if isinstance(size, Sym)]


def _is_readable(size: Dim) -> bool:
    def is_readable(atom: Atom) -> bool:
        multiplies = atom.function is mul or (atom.function is divide and isinstance(atom.args[1], Sym))
        return bool(atom.name) and not multiplies and all(map(_is_readable, atom.args))

    return all(len(factors) < 2 for factors, _ in terms(size)) and all(map(is_readable, atoms(size)))


def _is_beyond_tract(model: Model) -> bool:
    """It refuses such a model itself, so a copy would be wasted."""
    posted = [model.main.types[name] for name in model.posted_inputs if name in model.main.types]
    if not all(_is_readable(size) for static_type in posted for size in _open_sizes(static_type)):
        return True
    return any(nodes_with({"Loop", "Unique", "Compress"}, graph.nodes) for graph in model.main.family())


def _is_whole_shape(node: Node) -> bool:
    return node.op == "Shape" and not node.attributes


def _uninferred(graph: Graph, node: Node, unread: Container[Dim]) -> Sequence[str]:
    """The inputs that need a Slice. A Gemm's does not if its unread size is summed: tract infers it from the other."""
    if node.op != "Gemm":
        return () if _is_whole_shape(node) else node.inputs
    kept_axes = node.attributes.get("transA", 0), 1 - node.attributes.get("transB", 0)
    shapes = [x.shape or (1, 1) for x in graph.types_of(node.inputs)]
    return [*(x for x, shape, axis in zip(node.inputs, shapes, kept_axes) if shape[axis] in unread), *node.inputs[2:]]


def _cut(x: Value, meanings: dict[Dim, Dim]) -> Value:
    for axis, name in enumerate(x.shape):
        if (size := meanings.get(name)) is not None:
            try:  # An input that is too long comes out too short, so that it still causes an error.
                x = narrow(x, axis, 2 * maximum(name - size, 0), size)
            except CannotDifferentiate:  # Nothing else gives the size, so its name will do.
                del meanings[name]
    return x
