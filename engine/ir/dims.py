"""Symbolic sizes: integer polynomials over atoms.

Equal expressions are the same object, so `a == b` means that two sizes are *proved* equal.
Sizes that compare unequal may still turn out equal at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import count
from operator import attrgetter, mul
from typing import TypeAlias, cast
from weakref import WeakValueDictionary
from zlib import crc32

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"

# An expression past these bounds becomes an opaque atom, so that no graph can make one explode.
MAX_FACTORS = 48
MAX_DEPTH = 40

_serials = count()
_by_serial = attrgetter("serial")


class Atom:
    """A size that is no polynomial of others: a free one, or `function` of `args`."""

    __slots__ = ("args", "depth", "function", "name", "natural", "serial")

    def __init__(
        self,
        name: str,
        natural: bool = True,
        function: Callable[..., Dim] | None = None,
        args: tuple[Dim, ...] = (),
    ) -> None:
        self.name = name
        self.natural = natural
        self.function = function
        self.args = args
        self.serial = next(_serials)
        self.depth: int = 1 + max((atom.depth for arg in args for atom in atoms(arg)), default=0)


class Sym:
    """A size known only at run time."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._sums: dict[Dim, Dim] = {0: self}
        self._products: dict[Dim, Dim] = {1: self}

    @cached_property
    def atom(self) -> Atom | None:
        """The atom that this size is, if it is nothing more."""
        (factors, coefficient), *rest = self.terms
        return factors[0] if not rest and coefficient == 1 and len(factors) == 1 else None

    @cached_property
    def name(self) -> str:
        """The expression as text; empty if it holds a size that has no name."""
        if alone := self.atom:
            return alone.name
        if not all(atom.name for atom in atoms(self)):
            return ""
        products = (
            "*".join([str(coefficient)] * (coefficient != 1 or not factors) + [atom.name for atom in factors])
            for factors, coefficient in self.terms
        )
        return "+".join(products).replace("+-", "-")

    def __repr__(self) -> str:
        return self.name or "?"

    def __add__(self, other: Dim) -> Dim:
        if other not in self._sums:
            self._sums[other] = _polynomial([*self.terms, *terms(other)])
        return self._sums[other]

    def __mul__(self, other: Dim) -> Dim:
        if other not in self._products:
            expanded = _polynomial(
                (tuple(sorted(left + right, key=_by_serial)), a * b)
                for left, a in self.terms
                for right, b in terms(other)
            )
            if isinstance(other, Sym) and isinstance(expanded, Sym) and expanded.atom:
                # Too long to multiply out. As a product it can still be computed at run time.
                expanded = _apply(mul, is_natural(self) and is_natural(other), *_in_order((self, other)))
            self._products[other] = expanded
        return self._products[other]

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return divide(other, self)


Dim: TypeAlias = int | Sym

_polynomials: WeakValueDictionary[Terms, Sym] = WeakValueDictionary()
_applications: WeakValueDictionary[tuple[object, ...], Sym] = WeakValueDictionary()


def terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Sym) else (((), dim),)


def atoms(dim: Dim) -> list[Atom]:
    return [atom for factors, _ in terms(dim) for atom in factors]


def of_atom(atom: Atom) -> Sym:
    alone = (((atom,), 1),)
    return _polynomials.setdefault(alone, Sym(alone))


def symbol(name: str = "") -> Sym:
    """A new size, proved equal to no other."""
    return of_atom(Atom(name))


def _polynomial(summands: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: dict[Monomial, int] = {}
    for factors, coefficient in summands:
        totals[factors] = totals.get(factors, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if not any(factors for factors, _ in kept):
        return totals.get((), 0)
    if sum(len(factors) for factors, _ in kept) > MAX_FACTORS or any(abs(c) >> 63 for _, c in kept):
        return of_atom(Atom("", natural=False))
    kept.sort(key=lambda term: (-len(term[0]), [atom.serial for atom in term[0]]))
    return _polynomials.setdefault(tuple(kept), Sym(tuple(kept)))


def _apply(function: Callable[..., Dim], natural: bool, *args: Dim) -> Sym:
    key = (function, *args)
    if (size := _applications.get(key)) is None:
        name = _spelled(function, args)
        if "?" in name:
            name = ""
        elif len(name) > 80:
            name = f"{function.__name__}_{crc32(name.encode()):08x}{crc32(name[::-1].encode()):08x}"
        atom = Atom(name, natural, function, args)
        size = _applications[key] = of_atom(atom if atom.depth <= MAX_DEPTH else Atom(name, natural))
    return size


def _spelled(function: Callable[..., Dim], args: tuple[Dim, ...]) -> str:
    """tract computes with the names of sizes, and these are the spellings that it parses."""
    if function is divide and isinstance(args[1], int):
        return f"(({args[0]})/{args[1]})"
    return f"{function.__name__.removesuffix('imum')}({','.join(map(str, args))})"


def is_named(dim: Dim | None) -> bool:
    return isinstance(dim, int) or bool(dim and dim.name)


def is_natural(dim: Dim) -> bool:
    """Whether `dim` is proved not to be negative."""
    if isinstance(dim, int):
        return dim >= 0
    return all(c > 0 and all(atom.natural for atom in factors) for factors, c in dim.terms)


def product(dims: Iterable[Dim]) -> Dim:
    """The numbers are multiplied apart, as each product with a symbol makes a new expression."""
    number = 1
    symbolic: Dim = 1
    for dim in dims:
        if isinstance(dim, Sym):
            symbolic = dim * symbolic
        else:
            number *= dim
    return symbolic * number


def divide(a: Dim, b: Dim) -> Dim:
    """Integer division toward zero, as ONNX's Div."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if (a < 0) == (b < 0) else -(-a // b)
    if b == 1:
        return a
    if a == b:
        return 1
    (divisor, scale), *rest = terms(b)
    if not rest and all(
        coefficient % scale == 0 and all(factors.count(atom) >= divisor.count(atom) for atom in divisor)
        for factors, coefficient in terms(a)
    ):
        return _polynomial((_without(factors, divisor), c // scale) for factors, c in terms(a))
    return _apply(divide, is_natural(a) and is_natural(b), a, b)


def _without(factors: Monomial, divisor: Monomial) -> Monomial:
    left = list(factors)
    for atom in divisor:
        left.remove(atom)
    return tuple(left)


def _arguments(dim: Dim, function: Callable[..., Dim]) -> tuple[Dim, ...]:
    """What `dim` is `function` of; nothing if it is something else."""
    atom = dim.atom if isinstance(dim, Sym) else None
    return atom.args if atom and atom.function is function else ()


def _in_order(dims: Iterable[Dim]) -> list[Dim]:
    return sorted(dims, key=lambda dim: [([atom.serial for atom in factors], c) for factors, c in terms(dim)])


def _at_most(a: Dim, b: Dim) -> bool:
    return is_natural(b - a) or b in _arguments(a, minimum) or a in _arguments(b, maximum)


def minimum(a: Dim, b: Dim) -> Dim:
    if _at_most(a, b):
        return a
    return b if _at_most(b, a) else _apply(minimum, is_natural(a) and is_natural(b), *_in_order((a, b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if _at_most(a, b):
        return b
    return a if _at_most(b, a) else _apply(maximum, is_natural(a) or is_natural(b), *_in_order((a, b)))


def broadcast(*dims: Dim) -> Dim:
    """The size that `dims` broadcast to. Two different symbols give a third: either may be 1."""
    members = {member for dim in dims for member in _arguments(dim, broadcast) or (dim,)} - {1}
    if static := [dim for dim in members if isinstance(dim, int)]:
        if len(static) > 1:
            raise ValueError(f"sizes {min(static)} and {max(static)} do not broadcast")
        return static[0]
    kept = _in_order(dim for dim in members if not _yields_to(dim, members))
    return 1 if not kept else kept[0] if len(kept) == 1 else _apply(broadcast, True, *kept)


def _yields_to(dim: Dim, others: set[Dim]) -> bool:
    """`min(n, 512)` and `max(n, 1)` never stretch `n`: they equal it, or are 1, or the model fails."""
    match _arguments(dim, minimum), _arguments(dim, maximum):
        case ((int(limit), size), _) if limit > 0:
            return size in others
        case (_, (1, size)):
            return size in others
    return False


def may_stretch(dim: Dim, size: Dim) -> bool:
    """Whether `dim`, which broadcasts to `size`, may be 1 where that is not. `min(n, 512)` is 1 only if `n` is."""
    match _arguments(dim, minimum):
        case (int(limit), other) if limit > 1 and other == size:
            return False
    return isinstance(dim, Sym) and dim != size


def substitute(dim: Dim, bound: dict[Sym, Dim], free: Callable[[Atom], Dim]) -> Dim:
    """`dim` with the `bound` sizes put in, and `free` asked once for each other atom. Adds to `bound`."""
    if isinstance(dim, int):
        return dim
    if dim not in bound:
        if (atom := dim.atom) is None:
            bound[dim] = sum(
                product(substitute(of_atom(atom), bound, free) for atom in factors) * coefficient
                for factors, coefficient in dim.terms
            )
        elif atom.function:
            bound[dim] = atom.function(*(substitute(arg, bound, free) for arg in atom.args))
        else:
            bound[dim] = free(atom)
    return bound[dim]


def if_large(dim: Dim) -> int:
    """What `dim` is if every free size is large: enough to order sizes by, where a wrong guess costs only time."""
    try:
        return dim if isinstance(dim, int) else cast(int, substitute(dim, {}, lambda _: 2**20))
    except (ZeroDivisionError, ValueError):  # It divides by a difference of sizes, or broadcasts a size and a multiple.
        return 2**20
