"""The five kinds of derivative. Each asks a `Point` for linear maps, then adds their results to its graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.autodiff.jvp import NotLinear
from engine.autodiff.simplify import simplify, without_calls
from engine.build.editor import Editor
from engine.build.tensors import matrix_transpose, only_where, reduce_sum, reshape
from engine.build.value import Value
from engine.cost.sizes import Dimensions, RoughBytes
from engine.derivatives.matrices import blocks, rows
from engine.derivatives.memory import Memory
from engine.derivatives.point import Point, applied
from engine.errors import Refused, quoted
from engine.ir.backward import Backward
from engine.ir.dims import product
from engine.ir.graph import Graph
from engine.ir.model import Model
from engine.ir.types import UINT8, Shape, Type
from engine.passes.blocked_masks import block_masks
from schemas.derivative import DerivativeOptions

MOST_COPIED_NODES = 4096
MOST_SHARING_ELEMENTS = 2048


class Result(NamedTuple):
    output: str
    of: str
    wrt: str | None
    axes: tuple[str, ...]
    """The tensors whose axes it has, in order."""

    def info(self) -> dict[str, str | None]:
        return {"output": self.output, "of": self.of, "wrt": self.wrt}


class Differenced(NamedTuple):
    model: Model
    tensors: list[str]


@dataclass
class Derivative:
    model: Model
    """Its main graph takes the model's inputs, then the tangents; it gives the model's outputs, then the results."""
    forward: Graph
    """The model's own graph, at the sizes that the derivative takes."""
    differenced: list[Differenced]
    """What it is the derivative of, and so what a check takes differences of: the model, then any gradient."""
    tangents: dict[str, str] = field(default_factory=dict)
    """The input that holds each tensor's tangent."""
    results: list[Result] = field(default_factory=list)
    batch_axes: dict[str, int] = field(default_factory=dict)
    """Under `perSample`, that of each input that has one. `differenced` is then for a batch of one."""


class Kinds:
    def __init__(self, point: Point, of: list[str], wrt: list[str], options: DerivativeOptions, memory: Memory) -> None:
        self._point, self._of, self._wrt, self._options = point, of, wrt, options
        self._types = point.model.main.types
        self._memory = memory
        self._derivative = Derivative(point.model, point.model.main, [Differenced(point.model, of)])

    def build(self) -> Derivative:
        if self._options.per_sample:
            self._check_ranks([*self._of, *self._wrt])
        compute: Callable[[], None] = getattr(self, f"_{self._options.kind}")
        compute()
        return self._derivative

    def _jvp(self) -> None:
        linear = self._point.pushforward(self._of, self._wrt)
        with self._extending() as editor:
            for y, value in zip(self._of, applied(linear, self._tangents(editor))):
                self._add(editor, value, y, self._wrt[0] if len(self._wrt) == 1 else None, y)
        model = self._derivative.model
        self._derivative.model = model.with_main(block_masks(model, model.main))
        self._memory.check_fits(self._derivative.model.main)

    def _hvp(self) -> None:
        [y] = self._of
        linear = self._point.pushforward(self._gradients(), self._wrt)
        with self._extending() as editor:
            for x, value in zip(self._wrt, applied(linear, self._tangents(editor))):
                self._add(editor, value, y, x, x)
        self._memory.check_fits(self._derivative.model.main)

    def _jacobian(self) -> None:
        self._check_size([(y, x) for y in self._of for x in self._wrt])
        forward = None
        if self._elements(self._wrt) < self._elements(self._of):
            with suppress(NotLinear):
                forward = [self._point.pushforward(self._of, group) for group in self._groups(self._wrt)]
        maps = forward or [self._point.pullback(group, self._wrt) for group in self._groups(self._of)]
        with self._extending() as editor:
            found = [each for linear in maps for each in blocks(linear, editor.graph, self._memory)]
            for i, y in enumerate(self._of):
                for j, x in enumerate(self._wrt):
                    self._add_matrix(editor, _transposed(found[j][i]) if forward else found[i][j], y, x, y, x)

    def _hessian(self) -> None:
        self._check_size([(x, x) for x in self._wrt])
        maps = self._hessian_maps()
        with self._extending() as editor:
            for linear in maps:
                for at, (x, found) in enumerate(zip(linear.provided, blocks(linear, editor.graph, self._memory))):
                    self._add_matrix(editor, _transposed(found[at]), self._of[0], x, x, x)

    def _laplacian(self) -> None:
        self._check_ranks(self._wrt)
        maps = self._hessian_maps()
        with self._extending() as editor:
            for linear in maps:
                for x, diagonal in zip(linear.provided, rows(linear, editor.graph, self._memory, _diagonals)):
                    self._add(editor, reduce_sum(diagonal), self._of[0], x)

    def _hessian_maps(self) -> list[Backward]:
        gradients = dict(zip(self._wrt, self._gradients()))
        return [self._point.pushforward([gradients[x] for x in group], group) for group in self._groups(self._wrt)]

    def _groups(self, names: list[str]) -> list[list[str]]:
        """The tensors whose unit vectors go through one map.

        A map of its own runs fastest, but is a copy of the graph. So a large graph's many small tensors share theirs.
        """
        shares = not self._options.budget and len(names) * len(self._derivative.forward.nodes) > MOST_COPIED_NODES
        groups: list[list[str]] = []
        room = -1
        for name in names:
            size = product(self._types[name].shape or ())
            size = size if shares and isinstance(size, int) else MOST_SHARING_ELEMENTS + 1
            if size > room:
                groups.append([])
                room = MOST_SHARING_ELEMENTS
            groups[-1].append(name)
            room -= size
        return groups

    def _gradients(self) -> list[str]:
        names = self._point.add_gradients(self._of[0], self._wrt)
        self._derivative.differenced.append(Differenced(self._point.model, names))
        return names

    @contextmanager
    def _extending(self) -> Iterator[Editor]:
        model = self._point.model
        with self._point.extending() as editor:
            yield editor
            outputs = [*model.main.outputs, *(result.output for result in self._derivative.results)]
            self._derivative.model = model.with_main(simplify(model, without_calls(model, editor.finish(outputs))))

    def _tangents(self, editor: Editor) -> list[Value]:
        tangents = [editor.add_input(f"Tangent___{x}", self._types[x].plain) for x in self._wrt]
        self._derivative.tangents = {x: tangent.name for x, tangent in zip(self._wrt, tangents)}
        return tangents

    def _add(self, editor: Editor, value: Value, of: str, wrt: str | None, *axes: str) -> None:
        kind = self._options.kind
        name = "___".join([kind.title(), *{"jvp": [of], "jacobian": [of, str(wrt)]}.get(kind, [str(wrt)])])
        self._derivative.results.append(Result(editor.name(value, name), of, wrt, axes))

    def _add_matrix(self, editor: Editor, value: Value, of: str, wrt: str, *axes: str) -> None:
        self._add(editor, reshape(value, self._shape(axes)), of, wrt, *axes)

    def _shape(self, names: Sequence[str]) -> Shape:
        return tuple(size for name in names for size in self._types[name].shape or ())

    def _elements(self, names: Sequence[str]) -> int:
        """At the sizes in `dims`, and at usual ones for the rest."""
        sizes = RoughBytes(Dimensions(self._point.model.main, self._options.dims).bound)
        return sum(sizes[Type(UINT8, self._types[name].shape)] for name in names)

    def _check_size(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._check_ranks([name for pair in pairs for name in pair])
        results = [Type(self._types[pair[1]].dtype, self._shape(pair)) for pair in pairs]
        self._memory.check_results(results)

    def _check_ranks(self, names: Sequence[str]) -> None:
        if unknown := [x for x in dict.fromkeys(names) if self._types[x].shape is None or self._types[x].container]:
            detail = (
                f"A {self._options.kind} needs tensors of known rank, and {quoted(unknown)} is not one. "
                "Declare the inputs' shapes."
            )
            raise Refused("invalid_argument", detail, tensors=unknown[:1000])


def _transposed(columns: Value) -> Value:
    return matrix_transpose(reshape(columns, (columns.shape[0], product(columns.shape[1:]))))


def _diagonals(units: list[Value], results: list[Value]) -> list[Value]:
    """The element of each column that its unit vector points at. One that is infinite elsewhere does not matter."""
    return [reduce_sum(only_where(unit > 0, y), range(1, y.rank)) for unit, y in zip(units, results)]
