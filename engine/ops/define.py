"""The ways to define an operator. Each takes its names, its traits, and as keywords the fields of `Definition`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from engine.build.value import Value
from engine.ir.definitions import (
    DEFINITIONS,
    ELEMENTWISE,
    EVERY,
    INTERNAL,
    INTERNAL_DOMAIN,
    RESHAPING,
    SPELLINGS,
    Definition,
    NodeFunction,
    Trait,
)
from engine.ir.dims import Dim
from engine.ops.shapes import broadcast_type, same_elements


class Placed(NamedTuple):
    """A gradient that is zero but for `part`, which lies along `axis` from `start`. Adjacent ones are joined."""

    part: Value
    axis: int
    start: Dim


class Decomposed(NamedTuple):
    """In place of gradients: differentiate `compute(*inputs)`, which by default is the operator's decomposition."""

    compute: Callable[..., Value | Sequence[Value | None]] | None = None


Gradient: TypeAlias = Value | Placed | None
"""None is zero."""
Gradients: TypeAlias = Sequence[Callable[[], Gradient] | Gradient]
"""One for each input, in order. A function is called only if its gradient is wanted."""

F = TypeVar("F", bound=Callable[..., Any])


def define(ops: str, *traits: Trait, **fields: Any) -> None:
    of_nodes = ("gradient", "decomposition", "batching", "read_graphs")
    functions: dict[str, Any] = {key: NodeFunction(fields[key]) for key in of_nodes if key in fields}
    for op in map(sys.intern, ops.split()):
        SPELLINGS[op] = op
        assert op not in DEFINITIONS, f"{op} is defined twice"
        for trait in traits:
            trait.give(op)
        defaults: dict[str, Any] = {"elements": same_elements} if op in RESHAPING else {}
        if op in ELEMENTWISE:
            defaults = {"result": broadcast_type, "broadcasts": "wrt" in fields}
        table = INTERNAL if op.startswith(INTERNAL_DOMAIN) else DEFINITIONS
        table[op] = Definition(**defaults | fields | functions)


def rule(ops: str, *traits: Trait, **fields: Any) -> Callable[[F], F]:
    """Define by a gradient: `function(g, y, *inputs, **attributes)`, where `g` is the gradient of the output `y`.

    It returns the first input's gradient, `Gradients` or `Decomposed`.
    """
    return _defining("gradient", ops, traits, fields)


def composite(ops: str, *traits: Trait, **fields: Any) -> Callable[[F], F]:
    """Define by a decomposition: `function(*inputs, **attributes)`, which computes the outputs."""
    return _defining("decomposition", ops, traits, fields)


def _defining(key: str, ops: str, traits: Sequence[Trait], fields: dict[str, Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        define(ops, *traits, **fields, **{key: function})
        return function

    return register


def no_gradient(ops: str, reason: str, *traits: Trait, **fields: Any) -> None:
    """A gradient's path ends at such an operator."""
    define(ops, *traits, wrt=(), reason=reason, **fields)


def refused(ops: str, reason: str, *traits: Trait, **fields: Any) -> None:
    """A gradient's path that would have to cross such an operator is an error."""
    define(ops, *traits, wrt=EVERY, reason=reason, **fields)
