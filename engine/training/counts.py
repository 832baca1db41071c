"""What a loss that the model or a loss graph computes is the mean of, which tells how batches add up."""

from itertools import cycle

from engine.build.editor import Editor
from engine.build.tensors import reduce_sum, widened
from engine.build.value import Value, named, op, scalar
from engine.ir.definitions import COPYING, DEFINITIONS, FLOORING, LOSS, MULTIPLICATIVE, RESHAPING, TOTALLING
from engine.ir.dims import product
from engine.ir.graph import Node
from engine.ir.types import FLOAT


def relative_size(x: Value) -> Value:
    """The number of its elements, less any fixed factor. So tensors that grow together have the very same one."""
    if x.type.shape is None:
        return op.Size(x).cast(FLOAT)
    return scalar(product(size for size in x.shape if not isinstance(size, int)), FLOAT)


class Counts:
    def __init__(self, editor: Editor, varied: set[str]) -> None:
        """`varied` holds the tensors that depend on what is trained."""
        self._producers, self._varied = editor.producers, varied
        inputs = [name for name in editor.graph.inputs if name not in varied]
        self._batch_grows = not all(named(name).type.is_sized for name in inputs)
        self._from_data = set(inputs)
        for node in editor.nodes:
            if not self._from_data.isdisjoint(node.inputs):
                self._from_data.update(filter(None, node.outputs))

    def parts(self, loss: Value, depth: int = 0) -> list[tuple[Value, Value | None]]:
        """Terms whose gradients add up to the loss's, each with its count. That of a plain sum is None.

        Raises LookupError if the nodes do not tell.
        """
        if loss.name not in self._varied:
            return []
        if loss.name not in self._from_data:  # A penalty on weights counts once, however many batches there are.
            return [(reduce_sum(widened(loss)), scalar(1, FLOAT))]
        node = self._producers[loss.name]
        if depth > 32 or set(loss.type.shape or ()) - {1}:
            raise LookupError
        x, *others = [named(name) for name in node.inputs if name]
        varied = [y for y in (x, *others) if y.name in self._varied]
        factor = next((y for y in (x, *others) if y.constant), None)
        if signs := DEFINITIONS[node.op].terms:
            return [(t * sign, n) for y, sign in zip((x, *others), cycle(signs)) for t, n in self.parts(y, depth + 1)]
        if node.op in COPYING or node.op in RESHAPING:
            return self.parts(x, depth + 1)
        if node.op in MULTIPLICATIVE and factor and factor.constant and (node.op == "Mul" or factor is not x):
            number = factor.constant[0] if node.op == "Mul" else 1 / factor.constant[0]
            return [(term * number, count) for term, count in self.parts(varied[0], depth + 1)]
        return [(reduce_sum(widened(loss)), self._count(node))]

    def _count(self, node: Node) -> Value | None:
        x, *others = [named(name) for name in node.inputs if name]
        # An earlier node did away with the batch.
        if node.op in TOTALLING and self._batch_grows and x.type.is_sized:
            return self._count(self._producers[x.name])
        if node.op == "ReduceMean":
            return relative_size(x)
        if node.op == "ReduceSum" or (node.op in LOSS and node.attributes.get("reduction") == "sum"):
            return None
        if node.op in LOSS:
            labels, *weights = others
            counted = ~op.Equal(labels, node.attributes.get("ignore_index", -(2**31)))
            shares = op.Gather(weights[0], op.Where(counted, labels, 0)).cast(FLOAT) if weights else 1
            return reduce_sum(counted.cast(FLOAT) * shares)
        if node.op == "Div" and others[0].name not in self._varied and others[0].type.shape in ((), (1,)):
            return reduce_sum(self._unclamped(others[0]).cast(FLOAT))
        raise LookupError

    def _unclamped(self, count: Value) -> Value:
        """A masked mean keeps its divisor from zero, but a batch with nothing counted must add nothing."""
        node = self._producers.get(count.name)
        if node and node.op in FLOORING:
            varying = [x for x in map(named, filter(None, node.inputs)) if x.constant is None]
            return varying[0] if len(varying) == 1 else count
        return count
