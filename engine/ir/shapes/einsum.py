"""Einsum's equation, and the shape that it gives."""

import re
from collections.abc import Sequence
from string import ascii_letters

from engine.ir.attributes import Attributes
from engine.ir.dims import Dim, broadcast
from engine.ir.shapes.registry import shape_rule
from engine.ir.types import Type

TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


def spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The operands' labels and the result's, one letter for each axis: no ellipsis, and nothing implicit."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(map(TERM.fullmatch, [*terms, result])):
        raise ValueError(f"its equation is not one for {len(ranks)} operands")
    if not arrow:
        result = "..." + "".join(letter for letter in sorted(ascii_letters) if left.count(letter) == 1)
    hidden = [max(rank - len(term) + 3, 0) if "..." in term else 0 for term, rank in zip(terms, ranks)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(hidden)]
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden)]
    result = result.replace("...", spare)
    if [len(term) for term in terms] != list(ranks):
        raise ValueError(f"its equation does not fit operands of ranks {list(ranks)}")
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise ValueError("its result repeats a label, or has one that no operand has")
    return terms, result


@shape_rule("Einsum")
def einsum(attributes: Attributes, _: int, *operands: Type) -> Type:
    shapes = [operand.shape for operand in operands if operand.shape is not None]
    if len(shapes) < len(operands):
        return Type(operands[0].dtype, None)
    terms, result = spelled_out(attributes["equation"], [len(shape) for shape in shapes])
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes):
        for label, size in zip(term, shape):
            sizes[label] = broadcast(sizes.get(label, 1), size)
    return Type(operands[0].dtype, tuple(sizes[label] for label in result))
