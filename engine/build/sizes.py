"""Symbolic sizes as run-time tensors.

Each size is read once, from the shape of the first tensor that has it, and all else is arithmetic. So
a rule that needs a tensor's shape never causes the tensor to be saved.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain
from operator import mul
from typing import cast

from engine.build.builder import Builder
from engine.errors import CannotDifferentiate
from engine.ir.attributes import shared_attributes
from engine.ir.dims import Atom, Dim, Sym, atoms, broadcast, divide, is_named, maximum, minimum, of_atom
from engine.ir.graph import outputs_of
from engine.ir.types import INT64, Type

Source = tuple[str, int, bool]
"""A tensor, a position, and whether that is a position in its shape rather than among its elements."""

OPERATORS: dict[object, str] = {mul: "Mul", divide: "Div", minimum: "Min", maximum: "Max"}


def size_vector(builder: Builder, dims: tuple[Dim, ...]) -> str:
    if (name := builder.vectors.get(dims)) is None:
        if Sym not in map(type, dims):
            name = builder.constant(Type(INT64, (len(dims),), dims))
        elif builder.parent and all(_is_known(builder.parent, dim) for dim in dims):
            name = size_vector(builder.parent, dims)
        else:
            name = _symbolic(builder, cast(Sym, dims[0])) if len(dims) == 1 else _joined(builder, dims)
            builder.types[name] = Type(INT64, (len(dims),), dims)
        builder.vectors[dims] = name
    return name


def _joined(builder: Builder, dims: tuple[Dim, ...]) -> str:
    runs: list[tuple[Dim, ...]] = []
    for dim in dims:
        if runs and isinstance(dim, int) and isinstance(runs[-1][0], int):
            runs[-1] += (dim,)
        else:
            runs.append((dim,))
    parts = tuple(size_vector(builder, run) for run in runs)
    return builder.emit("Concat", parts, shared_attributes(axis=0), 1, [Type(INT64, (len(dims),), dims)]).outputs[0]


def _symbolic(builder: Builder, size: Sym) -> str:
    def apply(op: str, *operands: str) -> str:
        return builder.emit(op, operands).outputs[0]

    def one(dim: Dim) -> str:
        return size_vector(builder, (dim,))

    computable = size.atom is None and all((of_atom(atom),) in builder.vectors for atom in atoms(size))
    if not computable and (source := _source(builder, size)):
        name, position, of_shape = source
        if of_shape:
            return apply("Gather", builder.helper("Shape", (name,)).outputs[0], one(position))
        return apply("Gather", apply("Reshape", name, one(-1)), one(position))
    if (atom := size.atom) is None:
        products = []
        for factors, coefficient in size.terms:
            operands = [one(of_atom(factor)) for factor in factors]
            operands += [one(coefficient)] if coefficient != 1 or not factors else []
            products.append(reduce(lambda a, b: apply("Mul", a, b), operands))
        return reduce(lambda a, b: apply("Add", a, b), products)
    if atom.function is broadcast:
        return reduce(lambda a, b: apply("Where", apply("Equal", a, one(1)), b, a), map(one, atom.args))
    if atom.function is None:
        raise CannotDifferentiate("one of its sizes cannot be worked out")
    return apply(OPERATORS[atom.function], *map(one, atom.args))


def _is_known(builder: Builder, dim: Dim) -> bool:
    def is_known(atom: Atom) -> bool:
        return bool(_source(builder, of_atom(atom)) or (atom.args and all(_is_known(builder, a) for a in atom.args)))

    if isinstance(dim, int) or (builder.parent and _is_known(builder.parent, dim)):
        return True
    return bool(_source(builder, dim)) or all(map(is_known, atoms(dim)))


class _Index:
    """Where sizes can be read, found out no further than is asked."""

    def __init__(self, builder: Builder) -> None:
        self.sources: dict[Sym, Source] = {}
        self.types_seen: set[Type] = set()
        self.nodes_seen = 0
        given: Iterable[tuple[str, Type]] = [(name, builder.types[name]) for name in builder.inputs]
        if not builder.parent:
            # A Loop that made no trip does not know its other sizes either, so unnamed sizes are the last resort.
            named = [(name, static_type) for name, static_type in given if all(map(is_named, static_type.shape or ()))]
            given = chain(named, builder.forward.types.copy().items(), given)
        self.pending: Iterator[tuple[str, Type]] = iter(given)

    def find(self, size: Sym, tensors: Iterable[tuple[str, Type]]) -> Source | None:
        for name, static_type in tensors if size not in self.sources else ():
            if static_type not in self.types_seen and not static_type.container:
                self.types_seen.add(static_type)
                for of_shape, items in ((True, static_type.shape), (False, static_type.value)):
                    for position, item in enumerate(items or ()):
                        if isinstance(item, Sym):
                            self.sources.setdefault(item, (name, position, of_shape))
                if size in self.sources:
                    break
        return self.sources.get(size)


def _source(builder: Builder, size: Sym) -> Source | None:
    index = builder.shared(_Index, lambda: _Index(builder))

    def new_tensors() -> Iterator[tuple[str, Type]]:
        nodes, index.nodes_seen = builder.nodes[index.nodes_seen :], len(builder.nodes)
        return iter([(name, builder.types[name]) for name in outputs_of(nodes)])

    if found := index.find(size, index.pending):
        return found
    index.pending = new_tensors()
    return index.find(size, index.pending)
