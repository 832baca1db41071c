"""One forward pass, and the linear maps at the point that it computes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from engine.autodiff.custom import CustomGradients
from engine.autodiff.jvp import jvp
from engine.autodiff.simplify import simplify, without_calls
from engine.autodiff.vjp import vjp
from engine.build.control import inline
from engine.build.editor import Editor, editing, rewrite
from engine.build.tensors import expand_like
from engine.build.value import Value, named, scalar
from engine.derivatives.tangents import with_fewer_passes
from engine.ir.backward import GRADIENT_PREFIX, Backward
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.weights.catalog import Catalog
from schemas.autodiff import AutodiffOptions


class Point:
    """Each map that is asked for adds what it reads to `model.main`, so all maps share one pass and its draws."""

    def __init__(self, model: Model, custom: CustomGradients, options: AutodiffOptions) -> None:
        self.model = model.with_main(model.main)
        self.model.scans_loops = True
        self._custom, self._options = custom, options
        self._catalog = Catalog(model.main)

    def pullback(self, of: Sequence[str], wrt: Sequence[str]) -> Backward:
        pair = vjp(self.model, self._between(of, wrt), self._custom, catalog=self._catalog)
        self.model = pair.model
        graph = without_calls(self.model, pair.backward.graph)
        # Sizes are read from the first input that has them, which had better not be a cotangent.
        simpler = simplify(self.model, replace(graph, inputs=graph.inputs[::-1]))
        return replace(pair.backward, graph=replace(simpler, inputs=graph.inputs))

    def pushforward(self, of: Sequence[str], wrt: Sequence[str]) -> Backward:
        pair = jvp(self.model, self._between(of, wrt), self._custom, self._catalog)
        self.model = pair.model
        return replace(pair.backward, graph=with_fewer_passes(self.model, pair.backward.graph))

    def add_gradients(self, of: str, wrt: Sequence[str]) -> list[str]:
        """Have the pass compute the gradients of the sum of `of` too, so that they can be differentiated in turn."""
        self.model = self.model.with_main(_isolated(self.model, {*wrt, *self._options.stop_gradients}))
        backward = self.pullback([of], wrt)
        with self.extending() as editor:
            ones = expand_like(scalar(1, named(of).dtype), named(of))
            names = [editor.name(g, GRADIENT_PREFIX + x) for g, x in zip(applied(backward, [ones]), wrt)]
            self.model = self.model.with_main(editor.finish())
        self._catalog = Catalog(self.model.main)
        return names

    @contextmanager
    def extending(self) -> Iterator[Editor]:
        with editing(self.model, self.model.main) as editor:
            editor.keep(*self.model.main.nodes)
            yield editor

    def _between(self, of: Sequence[str], wrt: Sequence[str]) -> AutodiffOptions:
        ends = {"grads_provided": list(of), "grads_required": list(wrt), "allow_unused": True}
        return self._options.model_copy(update=ends)


def applied(linear: Backward, vectors: Sequence[Value]) -> list[Value]:
    """A map's results for these tangents or cotangents."""
    return inline(linear.graph, [*vectors, *map(named, linear.saved)])


def _isolated(model: Model, names: set[str]) -> Graph:
    """The main graph with a Sum of one term as each of `names`, and as each detached input.

    A gradient may read what a tensor is a view of in place of that tensor. It looks through no Sum, so a second
    derivative still finds these tensors wherever they are used.
    """

    def copy(editor: Editor, name: str, detached: tuple[int, ...] = ()) -> Value:
        node = editor.append(Node("Sum", (name,), (), detached=detached), [editor.types[name].plain])
        return named(node.outputs[0])

    def change(editor: Editor, node: Node) -> list[Value | None]:
        inputs = [copy(editor, x, (0,)).name if at in node.detached else x for at, x in enumerate(node.inputs)]
        made = tuple(name and model.new_name("value") for name in node.outputs)
        editor.nodes.append(inner := node.changed(inputs=tuple(inputs), outputs=made, detached=()))
        for name, new in zip(filter(None, node.outputs), filter(None, made)):
            editor.types[new], editor.producers[new] = editor.graph.types[name], inner
        return [
            (copy(editor, new) if name in names else named(new)) if name else None
            for name, new in zip(node.outputs, made)
        ]

    def applies(node: Node, graph: Graph) -> object:
        return node.detached or (graph is model.main and not names.isdisjoint(node.outputs))

    return rewrite(model, model.main, applies, change)
