"""How much a Slice takes at most, where only the run can tell its bounds, as in `x[i : i + 1]`."""

from engine.build.builder import current
from engine.build.value import Value
from engine.ir.definitions import DEFINITIONS
from engine.ir.dims import Atom, Dim, Sym, is_natural, minimum, of_atom, product
from engine.ir.types import INT32, INT64, Type, is_small

DEPTH = 12
"""A bound is seldom more nodes away from what it shares with the other."""


def longest_span(starts: Value, ends: Value, entry: int) -> int | None:
    """For a step of 1. Clamping and counting from the end only ever shorten a slice."""
    traced: dict[str, Type] = {}
    firsts, lasts = (_traced(bounds.name, traced, DEPTH).value for bounds in (starts, ends))
    if not firsts or not lasts:
        return None
    spans = (end - firsts[entry] for end in _upper_bounds(lasts[entry]))
    return next((span for span in spans if isinstance(span, int) and span > 0), None)


def _upper_bounds(end: Dim) -> list[Dim]:
    """A minimum with a negative number would count from the end, and so could lie further on."""
    if isinstance(end, Sym) and end.atom and end.atom.function is minimum:
        a, b = end.atom.args
        return [end, *[a] * is_natural(b), *[b] * is_natural(a)]
    return [end]


def _traced(name: str, traced: dict[str, Type], depth: int) -> Type:
    """The tensor's type, with the elements of a few integers as expressions in those that cannot be followed."""
    builder = current()
    static_type, node = builder.types[name], builder.producers.get(name)
    if static_type.dtype not in (INT32, INT64) or static_type.container or not is_small(static_type.shape):
        return static_type
    if name not in traced:
        elements = static_type.value or [None] * int(product(static_type.shape or ()))  # type: ignore[arg-type]
        if None in elements and depth and node and DEFINITIONS[node.op].elements and len(node.outputs) == 1:
            inputs = tuple(_traced(x, traced, depth - 1) for x in node.inputs)
            elements = builder.model.inference((node.op, node.attributes, inputs, 1))[0].value or elements
        known = [of_atom(Atom("", natural=False)) if element is None else element for element in elements]
        traced[name] = static_type._replace(value=tuple(known))
    return traced[name]
