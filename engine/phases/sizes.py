"""A graph at fixed sizes. Its arithmetic on shapes becomes constants, so that none of it crosses a cut."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from onnx import TensorProto

from engine.build.builder import constant_attributes
from engine.cost.profile import profile
from engine.cost.sizes import Dimensions, Sizer, size_in_bytes
from engine.ir.attributes import Attributes, make_attributes
from engine.ir.dims import Atom, Dim, Sym, atoms, of_atom, substitute
from engine.ir.graph import Graph, Node, live_nodes, without_identities
from engine.ir.inline import Inlined
from engine.ir.model import Model
from engine.ir.types import BOOL, INT32, INT64, Type, map_sizes


@dataclass
class Sized:
    graph: Graph
    """It calls no function. A size that depends on data stays symbolic, and every other is a number."""
    constants: dict[str, Node]
    """The graph's Constant nodes, which are not among its nodes: each phase copies those that it reads."""
    bytes: dict[str, int]
    """Of each tensor. Where the size depends on data, an estimate."""
    scratch: Mapping[tuple[str, ...], int]
    """The peak inside each node that has branches or a body, by its outputs."""


def at_fixed_sizes(model: Model, graph: Graph, forward: Graph, dims: Mapping[str, int]) -> Sized:
    """`graph` has grown out of `forward`, whose run settles the sizes of its further inputs: seeds and targets."""
    dimensions = Dimensions(forward, dims)
    dimensions.require("Phases need")
    flat, bound = Inlined(graph).graph, dict(dimensions.bound)
    sizer = Sizer(model.inference, bound)
    if not all(map(sizer.knows, flat.types_of(flat.inputs))):
        first = Inlined(forward).graph
        for name, found in _certain_types(first, sizer.types_in(first, {}), sizer.guessed, bound).items():
            pairs = zip(first.types[name].shape or (), found.shape or ())
            bound |= {size: number for size, number in pairs if isinstance(size, Sym) and isinstance(number, int)}
    estimate = profile(flat, sizer)
    types = _certain_types(flat, estimate.types, sizer.guessed, bound)
    nodes, constants = _without_constants(flat, types)
    initializers = {name: tensor for name, tensor in flat.initializers.items() if name not in constants}
    size_of = cache(size_in_bytes)
    return Sized(
        replace(flat, nodes=nodes, types=types, initializers=initializers),
        constants,
        {name: size_of(static_type) for name, static_type in estimate.types.items()},
        {node.outputs: peak for node, peak in estimate.scratch.items()},
    )


def _with_sizes(static_type: Type, bound: dict[Sym, Dim]) -> Type:
    return map_sizes(static_type, lambda size: substitute(size, bound, of_atom))


def _atoms_in(static_type: Type) -> set[Atom]:
    sizes = (*(static_type.shape or ()), *(static_type.value or ()))
    return {atom for size in sizes if isinstance(size, Sym) for atom in atoms(size)}


def _certain_types(
    graph: Graph, estimates: Mapping[str, Type], guessed: Container[str], bound: dict[Sym, Dim]
) -> dict[str, Type]:
    """The estimated types, less whatever follows from a guess."""
    types, doubted, unknown = dict(estimates), set[str](), set[Atom]()

    def doubt(name: str) -> None:
        if (certain := _with_sizes(graph.types[name], bound)) != types[name] or certain.container:
            types[name] = certain
            doubted.add(name)
            unknown.update(_atoms_in(certain))

    for name in graph.inputs:
        doubt(name)
    for node in graph.nodes:
        is_suspect = node.graphs or not doubted.isdisjoint(node.inputs)
        for name in node.outputs:
            if name and (is_suspect or name in guessed or (unknown and unknown & _atoms_in(graph.types[name]))):
                doubt(name)
    return types


def _without_constants(graph: Graph, types: Mapping[str, Type]) -> tuple[list[Node], dict[str, Node]]:
    """The nodes that are still needed, in which equal constants have one name, and those constants."""
    outputs, attributes_of = set(graph.outputs), cache(constant_attributes)
    values = {
        name: make_attributes(value=tensor)
        for name, tensor in graph.initializers.items()
        if types[name].constant is not None and name not in outputs and name not in graph.passed
    }
    nodes = []
    for node in graph.nodes:
        name = node.outputs[0]
        if node.op == "Constant" and name not in outputs:
            values[name] = node.attributes
        elif len(node.outputs) == 1 and name not in outputs and _is_known(types[name]) and not _waits(node, types):
            values[name] = attributes_of(types[name])
        else:
            nodes.append(node)
    firsts: dict[Hashable, str] = {}
    same = {name: firsts.setdefault(_content(types[name], value), name) for name, value in values.items()}
    nodes, sources = without_identities(live_nodes(nodes, graph.outputs)[0], outputs)
    same |= {name: same.get(source, source) for name, source in sources.items()}
    same = {name: first for name, first in same.items() if name != first}
    nodes = [node if same.keys().isdisjoint(node.inputs) else node.rewired(same) for node in nodes]
    return nodes, {name: Node("Constant", (), (name,), values[name]) for name in firsts.values()}


def _is_known(static_type: Type) -> bool:
    return static_type.dtype in (INT64, INT32, BOOL) and not static_type.container and bool(static_type.constant)


def _waits(node: Node, types: Mapping[str, Type]) -> bool:
    """A barrier's shape is known, but it is there to be waited for."""
    return node.op == "Concat" and types[node.inputs[-1]].shape == (0,)


def _content(static_type: Type, value: Attributes) -> Hashable:
    if static_type.constant is not None:
        return static_type.plain, repr(static_type.constant)  # As text, zeros of either sign differ.
    if isinstance(tensor := value.get("value"), TensorProto) and tensor.raw_data:
        return static_type, tensor.raw_data
    return value
