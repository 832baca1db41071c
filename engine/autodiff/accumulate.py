"""Adds up the gradients that a tensor gets from its users."""

from functools import reduce

from engine.autodiff.pieces import joined, scattered_at_once, sparse_scatter
from engine.build.control import map_sequences
from engine.build.tensors import widened, zeros_like
from engine.build.value import Value, named, op
from engine.ir.types import HALVES, gradient_type
from engine.ops.define import Placed
from engine.ops.sequences import add_sequences


def add(a: Value, b: Value) -> Value:
    return add_sequences(a, b) if a.type.container else a + b


def total(terms: list[Value]) -> Value:
    if len(terms) > 2 and not terms[0].type.container:  # A long sum would drift in half precision.
        return reduce(add, map(widened, terms)).cast(terms[0].dtype)
    return reduce(add, terms)


def zero_gradient(x: Value) -> Value:
    if x.type.container.startswith("optional"):
        x = op.OptionalGetElement(x)
    if x.type.container:
        return map_sequences(zeros_like, x, dtype=gradient_type(x.type).dtype)
    return zeros_like(x)


class Gradients:
    """The gradient of each tensor so far. One that has had no contribution is zero, and is never built."""

    def __init__(self) -> None:
        self._sums: dict[str, Value] = {}
        self._deferred: dict[str, list[Value | Placed]] = {}

    def add(self, name: str, gradient: Value | Placed) -> None:
        if not isinstance(gradient, Value) or gradient.type.dtype in HALVES or gradient.type.container:
            self._deferred.setdefault(name, []).append(gradient)
        elif name not in self._sums:
            self._sums[name] = gradient
        elif sparse_scatter(gradient):
            self._deferred.setdefault(name, []).append(gradient)
        else:
            self._sums[name] = add(self._sums[name], gradient)

    def total(self, name: str) -> Value | None:
        if name in self._deferred:
            parts = self._deferred.pop(name)
            terms = [part for part in parts if isinstance(part, Value)]
            terms += joined([part for part in parts if isinstance(part, Placed)], x := named(name))
            terms += [self._sums[name]] if name in self._sums else []
            self._sums[name] = total(scattered_at_once(terms, x) if len(terms) > 1 else terms)
        return self._sums.get(name)
