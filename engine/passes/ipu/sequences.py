"""An IPU has no sequences, so each is followed at compile time as a list of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from engine.build.builder import current
from engine.build.tensors import concat, split
from engine.build.value import Value, constant, named, op
from engine.ir.graph import Node
from engine.ir.types import Type
from engine.passes.ipu.device import CannotLower
from engine.passes.ipu.rewrites import Results, numbers, sizes

SEQUENCE_OPS = frozenset(
    "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
    "SplitToSequence".split()
)


class Sequences:
    def __init__(self) -> None:
        self._lists: dict[str, list[Any]] = {}

    def knows(self, x: Value) -> bool:
        return x.name in self._lists

    def apply(self, node: Node, inputs: Any, lowered: Callable[[Callable[[], Results]], list[Any]]) -> list[Value]:
        attributes = node.attributes
        if node.op in ("SequenceConstruct", "SequenceEmpty"):
            return self._holding(inputs)
        if node.op == "SplitToSequence":
            return self._holding(lowered(lambda: _pieces(*inputs, **attributes)))
        if not self.knows(inputs[0]):
            raise CannotLower("an IPU has no sequences")
        items, rest = list(self._lists[inputs[0].name]), [x for x in inputs[1:] if x]
        match node.op:
            case "SequenceLength":
                return [constant(len(items))]
            case "SequenceAt":
                return [items[numbers(rest[0], "position")[0]]]
            case "SequenceInsert":
                items.insert(numbers(rest[1], "position")[0] if rest[1:] else len(items), rest[0])
            case "SequenceErase":
                del items[numbers(rest[0], "position")[0] if rest else -1]
            case _:
                return lowered(lambda: stack(items, attributes["axis"], attributes.get("new_axis", 0)))
        return self._holding(items)

    def _holding(self, items: Sequence[Value]) -> list[Value]:
        builder = current()
        builder.types[name := next(builder.model.names)] = Type(items[0].dtype if items else 0, None, None, "sequence")
        self._lists[name] = list(items)
        return [named(name)]


def stack(parts: Sequence[Value], axis: int, new_axis: int = 1) -> Value:
    return concat([op.Unsqueeze(part, [axis]) if new_axis else part for part in parts], axis)


def _pieces(x: Value, lengths: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    size = sizes(x)[axis]
    if lengths is not None and lengths.rank:
        return split(x, numbers(lengths, "lengths"), axis)
    each = numbers(lengths, "lengths")[0] if lengths else 1
    pieces = split(x, [min(each, size - start) for start in range(0, size, each)], axis)
    return pieces if lengths or keepdims else [op.Squeeze(piece, [axis]) for piece in pieces]
