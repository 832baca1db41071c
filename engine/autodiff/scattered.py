"""Gradients that are zero but for a few slices, as that of a Gather or a SequenceAt is.

Adding up many of them costs their number times the size of the whole. Scattering all the slices at once does not.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from engine.build.builder import number_attributes
from engine.ir.backward import Backward
from engine.ir.definitions import COPYING, RESHAPING
from engine.ir.dims import Dim, atoms, of_atom, product
from engine.ir.graph import Node, types_at
from engine.ir.types import INT64, Type
from engine.ops.indexing.adjoints import is_few
from engine.ops.sequences import is_unstacking


class Scatter(NamedTuple):
    """The tensors of a ScatterElements that adds to zeros."""

    zeros: str
    indices: str
    updates: str
    axis: int


def scatter_of(gradient: str, producers: Mapping[str, Node], types: Mapping[str, Type]) -> Scatter | None:
    """The scatter that gives `gradient`, but for its shape and element type.

    That of a sequence sets whole rows of its elements stacked.
    """
    whole = types[gradient]
    node = _source(gradient, producers, bool(whole.container))
    if node is None or not _adds_to_zeros(node, producers, types) or not (shape := types[node.inputs[2]].shape):
        return None
    zeros, indices, updates = node.inputs
    axis = node.attributes.get("axis", 0) % len(shape)
    if whole.container and (axis or shape[1:] != whole.shape or types[indices].dtype != INT64):
        return None
    return Scatter(zeros, indices, updates, axis) if types[zeros].shape else None


def _source(name: str, producers: Mapping[str, Node], is_sequence: bool) -> Node | None:
    node = producers.get(name)
    while node and (node.op in COPYING or (is_unstacking(node) if is_sequence else node.op in RESHAPING)):
        node = producers.get(node.inputs[0])
    return node


def scatters_of(gradient: str, producers: Mapping[str, Node], types: Mapping[str, Type]) -> list[Scatter]:
    """The scatters that add up to `gradient`. Empty if it is anything else."""
    found, pending = [], [gradient]
    while pending:
        node = _source(name := pending.pop(), producers, bool(types[name].container))
        if scatter := scatter_of(name, producers, types):
            found.append(scatter)
        elif node and node.op == "Add" and not types[name].container and len({*types_at(types, node.inputs)}) == 1:
            pending += node.inputs
        else:
            return []
    return found


def is_sparse(scatter: Scatter, types: Mapping[str, Type]) -> bool:
    """Keeping many slices for later would cost memory and save no time."""
    part, whole = (types[name].shape or () for name in (scatter.updates, scatter.zeros))
    return is_few(part[scatter.axis], whole[scatter.axis])


def picked_slices(backward: Backward, captured: Iterable[str], steady: Iterable[str]) -> dict[str, list[Scatter]]:
    """Those of a body's `captured` tensors whose gradients are worth stacking, with the scatters that make each.

    The `steady` inputs have the same shape in every iteration.
    """
    graph = backward.graph
    producers, gradients = graph.producers(), dict(zip(backward.outputs, graph.outputs))
    sizes = {size for static_type in backward.forward.types_of(steady) for size in static_type.shape or ()}

    def is_steady(size: Dim) -> bool:
        return all(of_atom(atom) in sizes or (atom.args and all(map(is_steady, atom.args))) for atom in atoms(size))

    def suits(scatter: Scatter, is_sequence: bool) -> bool:
        whole, indices, part = (graph.types[name].shape or () for name in scatter[:3])
        needed = part if is_sequence else (*whole, *part)
        return indices == part and all(map(is_steady, needed)) and is_sparse(scatter, graph.types)

    def compact(scatter: Scatter) -> Scatter:
        """Indices that are the same for a whole slice are stacked once. tract cannot stack an Expand at all."""
        node, part = producers.get(scatter.indices), graph.types[scatter.updates].shape or ()
        if node and node.op == "Expand" and (shape := graph.types[node.inputs[0]].shape) is not None:
            along = (part[scatter.axis], *[1] * (len(part) - 1 - scatter.axis))
            if shape == along or product(shape) == part[scatter.axis] == 1:
                return scatter._replace(indices=node.inputs[0])
        return scatter

    found = {name: scatters_of(gradients[name], producers, graph.types) for name in captured}
    return {
        name: list(map(compact, scatters))
        for name, scatters in found.items()
        if scatters and all(suits(scatter, bool(backward.forward.types[name].container)) for scatter in scatters)
    }


def _adds_to_zeros(node: Node, producers: Mapping[str, Node], types: Mapping[str, Type]) -> bool:
    if node.op != "ScatterElements" or node.attributes.get("reduction") != "add":
        return False
    into, zero = producers.get(node.inputs[0]), number_attributes(Type(types[node.inputs[0]].dtype, (1,), (0,)))
    return into is not None and into.op == "ConstantOfShape" and into.attributes is zero
