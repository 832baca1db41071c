"""Puts numbers to symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import ceil, prod
from typing import Any

from onnx.shape_inference import InferenceError

from engine.errors import Refused, quoted
from engine.formats.tensors import ELEMENT_BITS
from engine.ir.definitions import DEFINITIONS
from engine.ir.dims import Atom, Dim, Sym, substitute
from engine.ir.graph import Graph, Node, nodes_with, ops_of, types_at
from engine.ir.inference import Inference
from engine.ir.types import ABSENT, INT32, INT64, Type, is_small, map_sizes

ASSUMED_BATCH = 8
ASSUMED_SIZE = 128
ASSUMED_BITS = 32
ASSUMED_TRIPS = 16
"""For a Loop whose trip count is known only at run time; the length of a sequence too."""
_MOST_TRIPS = 2**31 - 2
"""A count above this is an exporter's way to say that the condition decides."""


def label_of(dim: Sym, tensor: str, axis: int) -> str:
    """What `dims` calls an open dimension of an input."""
    return dim.name or f"{tensor}:{axis}"


class Dimensions:
    """The sizes of a graph's open input dimensions: those given, and for the rest `preferred` or assumed ones.

    If `rough`, the nodes are not searched for what such a size must be for the graph to run.
    """

    def __init__(
        self, graph: Graph, given: Mapping[str, int], preferred: Mapping[str, int] | None = None, *, rough: bool = False
    ) -> None:
        chosen = {**(preferred or {}), **given}
        free: dict[Dim, str] = {}
        self.named: dict[str, int] = {}
        self.assumed: list[str] = []
        self.bound: dict[Sym, Dim] = {}
        firsts: dict[Type, str] = {}
        for name in graph.inputs:
            firsts.setdefault(graph.types[name], name)
        for static_type, name in firsts.items():
            for axis, dim in enumerate(static_type.shape or ()):
                if isinstance(dim, Sym) and dim not in self.bound:
                    label = label_of(dim, name, axis)
                    if label not in chosen and (number := _number(dim, dict(self.bound))) is not None:
                        self.bound[dim] = number  # As a target's does, it follows from the sizes before it.
                        continue
                    if label not in given and label not in self.named:
                        self.assumed.append(label)
                        free[dim] = label
                    size = chosen.get(label, ASSUMED_SIZE if axis else ASSUMED_BATCH)
                    self.bound[dim] = self.named.setdefault(label, size)
        self.unknown = [name for name in given if name not in self.named]
        for dim, tied in _ties(graph) if free and not rough else ():
            if isinstance(dim, Sym) and dim in free and (number := _number(tied, dict(self.bound))) is not None:
                self.bound[dim] = self.named[free[dim]] = number

    def require(self, purpose: str) -> None:
        """For a use that no assumed size will do for."""
        if missing := self.assumed:
            detail = f"{purpose} the size of each input dimension. Give {quoted(missing, most=30)} in dims."
            raise Refused("missing_dims", detail, dims=[name[:120] for name in missing[:100]])


def _ties(root: Graph) -> Iterator[tuple[Dim, Dim]]:
    cases = dict.fromkeys(
        (node.op, node.attributes, types_at(graph.types, node.inputs), types_at(graph.types, node.outputs))
        for graph in root.family()
        for node in nodes_with({op for op in set(ops_of(graph.nodes)) if DEFINITIONS[op].ties}, graph.nodes)
        if graph.types[node.outputs[0]].value is None  # Arithmetic on sizes has no open size of its own.
    )
    for op, attributes, inputs, outputs in cases:
        definition: Any = DEFINITIONS[op]
        yield from definition.ties(attributes, every_input(op, inputs), outputs)


def every_input(op: str, types: Sequence[Type]) -> list[Type | None]:
    """With None for each one that is omitted."""
    return [None if static_type is ABSENT else static_type for static_type in types] + [None] * (
        len(DEFINITIONS[op].inputs) - len(types)
    )


def _number(size: Dim, bound: dict[Sym, Dim]) -> Any:
    """None if the size has no number yet."""

    def unbound(_: Atom) -> Dim:
        raise _Unbound

    try:
        return substitute(size, bound, unbound)
    except (_Unbound, ValueError, ArithmeticError):
        return None


class RoughBytes(dict[Type, int]):
    """The bytes of a tensor of each type. It is quicker than a `Sizer`, and assumes any size that is not `bound`."""

    def __init__(self, bound: Mapping[Sym, Dim]) -> None:
        self._bound = dict(bound)

    def __missing__(self, static_type: Type) -> int:
        self[static_type] = size = (
            0 if static_type.container else size_in_bytes(map_sizes(static_type.plain, self._number))
        )
        return size

    def _number(self, size: Sym) -> Dim:
        try:
            return substitute(size, self._bound, lambda _: ASSUMED_BATCH)
        except (ValueError, ArithmeticError):
            return ASSUMED_BATCH


class _Unbound(Exception):
    pass


class Sizer:
    """Gives every tensor a shape of plain numbers. What depends on data is guessed, and listed in `guessed`.

    A sequence that a Loop gives is taken to have an element for each trip, and has that length as its `value`.
    """

    def __init__(self, inference: Inference, bound: Mapping[Sym, Dim], guessed: dict[str, None] | None = None) -> None:
        self.guessed = {} if guessed is None else guessed
        self.inference = inference
        self._bound = dict(bound)
        self._settled: dict[Type, Type] = {}
        self._branches: dict[Node, list[list[Type]]] = {}

    def nested(self) -> Sizer:
        """For a branch or body, whose sizes hold only within it."""
        return Sizer(self.inference, self._bound, self.guessed)

    def knows(self, declared: Type) -> bool:
        """Whether it has a number for each size."""
        return None not in (self._with_numbers(declared).shape or ())

    def types_in(self, graph: Graph, given: Mapping[str, Type]) -> dict[str, Type]:
        """`given` are the types of some of the inputs, as numbers."""
        for name, static_type in given.items():
            self._bind(graph.types[name], static_type)
        types = {"": graph.types[""], **given}
        for name in (*graph.inputs, *graph.initializers, *graph.passed):
            if name not in types:
                types[name] = self._guess(name, graph.types[name], types[""])
        declared, settled = graph.types, self._settled
        for node in graph.nodes:
            for name in node.outputs:
                if name:
                    types[name] = settled.get(declared[name]) or self._output(node, name, declared[name], types)
        return types

    def _output(self, node: Node, name: str, declared: Type, types: Mapping[str, Type]) -> Type:
        if node.op == "SequenceLength" and (length := types[node.inputs[0]].value):
            return Type(INT64, (), length)
        if node.op == "Loop" and declared.container == "sequence":
            inputs = tuple([types[x] for x in node.inputs])
            element = self._guess(name, declared.plain, max(inputs, key=elements))
            return element._replace(value=(self.trips(node, inputs),))
        static_type = self._with_numbers(declared)
        # Shape arithmetic that could not be followed with symbols often can be with numbers.
        may_be_a_shape = (
            static_type.dtype in (INT64, INT32) and is_small(static_type.shape) and static_type.constant is None
        )
        if static_type.is_sized and not may_be_a_shape:
            self._settled[declared] = static_type
            return static_type
        inputs = tuple([types[x] for x in node.inputs])
        if inferred := self._infer(node, inputs):
            result = inferred[node.outputs.index(name)]
            if result.is_sized:
                self._bind(declared, result)
                return result
        if node.op == "If":
            results = [outputs[node.outputs.index(name)] for outputs in self._branch_results(node, inputs)]
            self._bind(declared, larger := max(results, key=elements))
            return larger.plain
        if node.op == "Loop" and static_type.shape and static_type.shape[0] is None and not static_type.container:
            body = (node.graphs or {})["body"]
            if node.outputs.index(name) >= len(body.declared_inputs) - 2:
                self._bind(declared, static_type._replace(shape=(self.trips(node, inputs), *static_type.shape[1:])))
        return self._guess(name, declared, max(inputs, key=elements, default=types[""]))

    def _branch_results(self, node: Node, inputs: Sequence[Type]) -> list[list[Type]]:
        if node not in self._branches:
            self._branches[node] = []
            for branch in (node.graphs or {}).values():
                given = dict(zip(branch.captured_inputs, [inputs[at] for at in node.capture_positions(branch)]))
                types = self.nested().types_in(branch, given)
                self._branches[node].append([types[name] for name in branch.outputs])
        return self._branches[node]

    def trips(self, node: Node, inputs: Sequence[Type]) -> int:
        """How often the node runs its body."""
        if node.op == "Scan":
            scanned: Any = inputs[len(node.own_inputs) - node.attributes["num_scan_inputs"]].shape
            axis = (node.attributes.get("scan_input_axes") or (0,))[0]
            return int(scanned[axis % len(scanned)]) if scanned else 1
        if node.op == "Loop" and (count := inputs[0].constant) and count[0] <= _MOST_TRIPS:
            return max(0, int(count[0]))
        self.guessed[node.label] = None
        return ASSUMED_TRIPS

    def _infer(self, node: Node, inputs: tuple[Type, ...]) -> Sequence[Type]:
        inputs = tuple([x.plain if x.container else x for x in inputs])
        try:
            return () if node.graphs else self.inference((node.op, node.attributes, inputs, len(node.outputs)))
        except (ValueError, LookupError, ArithmeticError, InferenceError):
            return ()  # Assumed or guessed sizes need not fit the model.

    def _guess(self, name: str, declared: Type, like: Type) -> Type:
        """The open sizes are chosen so that the tensor is as large as `like`."""
        static_type = self._with_numbers(declared)
        if static_type.is_sized:
            return static_type
        self.guessed[name] = None
        shape = (like.shape or ()) if static_type.shape is None else static_type.shape
        if None in shape:
            first = ceil(elements(like) / max(1, prod(dim for dim in shape if isinstance(dim, int))))
            shape = tuple(
                (first if at == shape.index(None) else 1) if dim is None else dim for at, dim in enumerate(shape)
            )
        static_type = Type(static_type.dtype, shape, None, static_type.container)
        self._bind(declared, static_type)
        return static_type

    def _bind(self, declared: Type, static_type: Type) -> None:
        for ours, theirs in ((declared.shape, static_type.shape), (declared.value, static_type.value)):
            if ours and theirs and len(ours) == len(theirs):
                self._bound.update((a, b) for a, b in zip(ours, theirs) if isinstance(a, Sym) and isinstance(b, int))

    def _with_numbers(self, declared: Type) -> Type:
        """With None for each size that has no number yet."""
        return map_sizes(declared, lambda size: _number(size, self._bound))


def elements(static_type: Type) -> int:
    """For a type with numbers. An omitted input has none."""
    shape: Any = static_type.shape
    return 0 if shape is None else max(0, prod(shape))


def size_in_bytes(static_type: Type) -> int:
    count = elements(static_type)
    if static_type.container.endswith("sequence"):
        count *= (static_type.value or (ASSUMED_TRIPS,))[0]
    return (count * (ELEMENT_BITS[static_type.dtype] or ASSUMED_BITS) + 7) // 8 if count else 0
