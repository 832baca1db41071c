"""Formulas to recognise in a forward graph, for functions that exporters write out in many nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import isclose
from typing import Any, NamedTuple, TypeVar

from engine.build.value import Value
from engine.ir.graph import Node
from engine.ir.types import BFLOAT16, FLOAT16, Type

COMMUTATIVE = frozenset({"Add", "Mul"})
PRECISION = {FLOAT16: 1e-3, BFLOAT16: 8e-3}
"""How closely a constant must match. In other types, as closely as a float allows."""


@dataclass(frozen=True)
class Pattern:
    """An operator applied to patterns and numbers or, with no operator, any tensor."""

    op: str = ""
    operands: tuple[Pattern | float, ...] = ()
    name: str = ""
    """The argument under which the rule receives the tensor. Every use of a name must be the same tensor."""
    constant: bool = False

    def named(self, name: str) -> Pattern:
        return replace(self, name=name)

    def __add__(self, other: Pattern | float) -> Pattern:
        return Pattern("Add", (self, other))

    def __sub__(self, other: Pattern | float) -> Pattern:
        return Pattern("Sub", (self, other))

    def __mul__(self, other: Pattern | float) -> Pattern:
        return Pattern("Mul", (self, other))

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return Pattern("Div", (self, other))


def apply(op: str, *operands: Pattern | float) -> Pattern:
    return Pattern(op, operands)


class Composite(NamedTuple):
    pattern: Pattern
    gradient: Callable[..., Value | None]


COMPOSITES: dict[str, list[Composite]] = {}
"""By the operator that gives the result."""

F = TypeVar("F", bound=Callable[..., Any])


def composite(*patterns: Pattern) -> Callable[[F], F]:
    """Register `function(g, y, x, **other named tensors)`: the gradient of `x`, where `y` fits a pattern in `x`.

    It returns None to leave the nodes to their own rules after all.
    """

    def register(function: F) -> F:
        for pattern in patterns:
            COMPOSITES.setdefault(pattern.op, []).append(Composite(pattern, function))
        return function

    return register


class Match(NamedTuple):
    names: dict[str, str]
    inside: tuple[str, ...]
    """The tensors between `x` and the result."""


class Matcher:
    def __init__(self, producers: Mapping[str, Node], types: Mapping[str, Type]) -> None:
        self._producers = producers
        self._types = types
        self._candidates: dict[tuple[str, ...], list[Composite]] = {}

    def matches(self, node: Node) -> Iterator[tuple[Composite, Match]]:
        # Nearly every node is ruled out by the operators that feed it.
        feeding = [source.op if (source := self._producers.get(name)) else "" for name in node.inputs]
        if (candidates := self._candidates.get(key := (node.op, *feeding))) is None:
            candidates = self._candidates[key] = [
                entry
                for entry in COMPOSITES[node.op]
                if {"Cast", "Identity"}.intersection(feeding)
                or all(part.op in ("", *feeding) for part in entry.pattern.operands if isinstance(part, Pattern))
            ]
        for entry in candidates:
            if match := self._operands(entry.pattern, node, Match({}, ())):
                yield entry, match

    def _operands(self, pattern: Pattern, node: Node, so_far: Match) -> Match | None:
        for inputs in (node.inputs, node.inputs[::-1]) if node.op in COMMUTATIVE else (node.inputs,):
            match: Match | None = so_far
            for operand, name in zip(pattern.operands, inputs):
                if (match := self._tensor(operand, name, match or so_far)) is None:
                    break
            else:
                return match
        return None

    def _tensor(self, pattern: Pattern | float, name: str, so_far: Match) -> Match | None:
        names, inside = so_far
        known = self._types[name]
        if not isinstance(pattern, Pattern) or pattern.constant:
            if known.value is None or len(known.value) != 1 or not isinstance(value := known.value[0], int | float):
                return None
            if isinstance(pattern, Pattern):
                return Match(names | {pattern.name: name}, (*inside, name))
            close = isclose(value, pattern, rel_tol=PRECISION.get(known.dtype, 2e-7))
            return Match(names, (*inside, name)) if close else None
        node = self._producers.get(name)
        while node and node.op in ("Cast", "Identity") and self._types[node.inputs[0]].dtype == known.dtype:
            inside += (name,)
            node = self._producers.get(name := node.inputs[0])
        if pattern.name in names:
            return Match(names, inside) if names[pattern.name] == name else None
        if pattern.name:
            names = names | {pattern.name: name}
        if not pattern.op:
            return Match(names, inside)
        if node is None or node.op != pattern.op:
            return None
        return self._operands(pattern, node, Match(names, (*inside, name)))
