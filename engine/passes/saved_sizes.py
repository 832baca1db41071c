"""Has a backward graph read sizes from the shapes of its inputs, and never from their values.

tract can neither give a size as an output nor reshape to one that is fed, and other runtimes too infer shapes
only from shapes. A size that no input has travels as the shape of an empty tensor. Each has its own, since
runtimes multiply out the sizes even of an empty tensor, and a few of them overflow.
"""

from dataclasses import replace

from engine.build.builder import Builder
from engine.build.tensors import full, reshape
from engine.build.value import vector
from engine.errors import CannotDifferentiate
from engine.ir.backward import Backward, Connection
from engine.ir.dims import Atom, Dim, Sym, atoms, is_named, of_atom
from engine.ir.graph import Graph, Node, outputs_of
from engine.ir.model import Model
from engine.ir.pair import Pair
from engine.ir.types import FLOAT, INT64, Type


def pass_sizes_as_shapes(pair: Pair) -> Pair:
    model, backward = pair.model, pair.backward
    forward, graph = backward.forward, backward.graph
    saved = set(forward.outputs).difference(pair.own_outputs) if forward is model.main else set()
    if not (saved := {name for name in saved if forward.types[name].value and _holds_sizes(forward.types[name])}):
        return pair
    entries = dict(zip(graph.inputs, backward.inputs))
    lists = {name: entry.fwd_id for name, entry in entries.items() if entry.fwd_id in saved}
    if not lists:
        return pair
    entries = {name: entry for name, entry in entries.items() if name not in lists}
    types = {name: forward.types[entry.fwd_id] for name, entry in entries.items()}
    # After a Loop that made no trip, a tensor with a size that has no name may have lost its other sizes too.
    reliable = {x: x.plain for x in set(types.values()) if all(map(is_named, x.shape or ()))}
    types = {name: plain for name, static_type in types.items() if (plain := reliable.get(static_type))}
    given = {size for static_type in reliable for size in static_type.shape or ()}
    wanted = [size for fwd_id in lists.values() for size in forward.types[fwd_id].value or () if size not in given]
    parts = dict.fromkeys(of_atom(atom) for size in wanted for atom in _parts(size))
    missing = [size for size in parts if size not in given]

    passed = set(lists.values())
    outputs = [name for name in forward.outputs if name not in passed]
    forward = replace(forward, outputs=outputs)
    graph = replace(graph, types=dict(graph.types))
    try:
        for carrier in _add_carriers(model, forward, missing) if missing else ():
            entries[carrier] = Connection(carrier, is_gradient=False)
            types[carrier] = graph.types[carrier] = forward.types[carrier]
        _compute(model, graph, types, {name: forward.types[fwd_id] for name, fwd_id in lists.items()})
    except CannotDifferentiate:  # Some size occurs only within an expression.
        return pair
    graph.inputs = list(entries)
    backward = Backward(forward, graph, list(entries.values()), backward.outputs)
    return replace(pair, model=model.with_main(forward), backward=backward)


def _holds_sizes(static_type: Type) -> bool:
    if static_type.dtype != INT64 or static_type.container or not static_type.value or None in static_type.value:
        return False
    return all(atom.natural for size in static_type.value for atom in _parts(size))


def _parts(size: Dim) -> list[Atom]:
    """What to work a size out from. A part that may be negative cannot be a length, so its own parts are taken."""
    return [
        part
        for atom in atoms(size)
        for part in ([atom] if atom.natural or not atom.args else [x for arg in atom.args for x in _parts(arg)])
    ]


def _add_carriers(model: Model, forward: Graph, sizes: list[Sym]) -> list[str]:
    with Builder(model, replace(forward, outputs=[])).active() as builder:
        empties = {model.new_name("sizes"): full([size, 0], 0, FLOAT) for size in sizes}
    forward.outputs += empties
    copies = [Node("Identity", (x.name,), (name,)) for name, x in empties.items()]
    forward.nodes = [*forward.nodes, *builder.nodes, *copies]
    forward.types = builder.types
    forward.types |= {name: Type(FLOAT, (size, 0)) for name, size in zip(empties, sizes)}
    return list(empties)


def _compute(model: Model, graph: Graph, inputs: dict[str, Type], lists: dict[str, Type]) -> None:
    """Start `graph` with nodes that make each of `lists` from the shapes of `inputs`."""
    with Builder(model, Graph(graph.id, "main", [], [], [], inputs)).active() as builder:
        made = {
            name: reshape(vector(static_type.value or ()), static_type.shape or ())
            for name, static_type in lists.items()
        }
    graph.nodes = [*builder.nodes, *(Node("Identity", (x.name,), (name,)) for name, x in made.items()), *graph.nodes]
    graph.types |= {name: builder.types[name] for name in outputs_of(builder.nodes)}
