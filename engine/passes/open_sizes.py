"""Puts open sizes in the forms that tract can follow.

It takes no input with a size that has no name, reads no product of two names, and has no Flatten for two.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import mul

from engine.build.builder import Builder, current
from engine.build.editor import Editor, rewrite
from engine.build.tensors import full, narrow
from engine.build.value import Value, named, op, vector
from engine.errors import CannotDifferentiate
from engine.ir.dims import Atom, Dim, Sym, atoms, divide, is_named, maximum, of_atom, substitute, symbol, terms
from engine.ir.graph import Graph, Node, nodes_with, outputs_of
from engine.ir.model import Model
from engine.ir.types import FLOAT, Type, map_sizes


def reshape_for_flatten(model: Model, root: Graph) -> Graph:
    """The model's own Flatten nodes stay as they are."""

    def has_several(node: Node) -> bool:
        return sum(isinstance(size, Sym) for size in root.types[node.inputs[0]].shape or ()) > 1

    def reshaped(editor: Editor, node: Node) -> Value:
        return op.Reshape(named(node.inputs[0]), root.types[node.outputs[0]].shape, allowzero=1)

    if not (chosen := set(filter(has_several, nodes_with({"Flatten"}, root.nodes)))):
        return root
    own = {node.output[0] for node in model.source.graph.node if node.op_type == "Flatten"}
    return rewrite(model, root, lambda node, _: node in chosen and node.outputs[0] not in own, reshaped)


def explain_input_sizes(model: Model, graph: Graph, lacking: Collection[str]) -> Graph:
    """Tell tract each size of an input that it cannot read: how it follows from others, or else by a name.

    That is wasted on a model that it refuses anyway, such as one with an operator that it is `lacking`.
    """
    distinct = dict.fromkeys(graph.types_of(graph.inputs))
    unread = dict.fromkeys(size for x in distinct for size in _open_sizes(x) if not _is_readable(size))
    if not unread or _is_beyond_tract(model, lacking):
        return graph
    names = {size: symbol(model.new_name("size")) for size in unread}
    renamed = {x: map_sizes(x, lambda size: names.get(size, size)) for x in distinct if names.keys() & _open_sizes(x)}
    declared = {name: renamed[graph.types[name]] for name in graph.inputs if graph.types[name] in renamed}
    start = next((at for at, node in enumerate(graph.nodes) if not declared.keys().isdisjoint(node.inputs)), 0)
    earlier = {name: graph.types[name] for name in (*graph.inputs, *outputs_of(graph.nodes[:start]))}
    # A backward graph knows a size that depends on data only from the inputs that have it.
    given: dict[Sym, Dim] = {size: name for size, name in names.items() if graph.kind != "main" and _is_free(size)}
    cuts: dict[str, str] = {}
    with Builder(model, Graph(graph.id, "main", [], [], [], earlier | declared)).active() as builder:
        meanings: dict[Dim, Dim] = {name: substitute(size, given, of_atom) for size, name in names.items()}
        meanings = {name: size for name, size in meanings.items() if size != name and _can_be_computed(size)}
        for x in map(named, list(declared)):
            known = {axis: meanings[size] for axis, size in enumerate(x.shape) if size in meanings}
            if x.rank == 2 and x.dtype == FLOAT and all(map(is_named, known.values())):
                declared[x.name] = _hinted(x, known, graph.types[x.name])
            elif known:
                cuts[x.name] = _cut(x, known).name
    later = graph.nodes[start:]
    if cuts:
        later = [node if cuts.keys().isdisjoint(node.inputs) else node.rewired(cuts) for node in later]
    types = graph.types | (builder.types | declared)
    return replace(graph, nodes=[*graph.nodes[:start], *builder.nodes, *later], types=types)


def _hinted(x: Value, known: dict[int, Dim], original: Type) -> Type:
    """tract infers a size from a product that sums over it, even an empty one that nothing reads. It costs no copy."""
    shape = list(x.shape)
    for axis, size in known.items():
        empty = current().shared((_hinted, size), partial(full, (0, size), 0, FLOAT))
        op.Gemm(empty, x, transB=axis)
        shape[axis] = (original.shape or ())[axis]
    return Type(FLOAT, tuple(shape))


def _cut(x: Value, known: dict[int, Dim]) -> Value:
    """A Slice that takes all. An input that is too long comes out too short, so that it still causes an error."""
    for axis, size in known.items():
        x = narrow(x, axis, 2 * maximum(x.shape[axis] - size, 0), size)
    return x


def _can_be_computed(size: Dim) -> bool:
    with suppress(CannotDifferentiate):
        return bool(vector([size]))
    return False


def _is_free(size: Sym) -> bool:
    return size.atom is not None and size.atom.function is None


def _open_sizes(static_type: Type) -> list[Sym]:
    return [] if static_type.container else [size for size in static_type.shape or () if isinstance(size, Sym)]


def _is_readable(size: Dim) -> bool:
    def is_readable(atom: Atom) -> bool:
        multiplies = atom.function is mul or (atom.function is divide and isinstance(atom.args[1], Sym))
        return bool(atom.name) and not multiplies and all(map(_is_readable, atom.args))

    return all(len(factors) < 2 for factors, _ in terms(size)) and all(map(is_readable, atoms(size)))


def _is_beyond_tract(model: Model, lacking: Collection[str]) -> bool:
    """It refuses a model with unread sizes of its own too, and one with an Expand to fed sizes."""
    posted = {model.main.types[name] for name in model.posted_inputs if name in model.main.types}
    if not all(_is_readable(size) for static_type in posted for size in _open_sizes(static_type)):
        return True
    ops = {"Expand", *lacking}
    return any(
        node.op in lacking or None in (graph.types[node.inputs[1]].value or [None])
        for graph in model.main.family()
        for node in nodes_with(ops, graph.nodes)
    )
