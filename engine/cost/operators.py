"""What one operator computes and moves. A multiply-add is two FLOPs."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from engine.cost.sizes import elements, size_in_bytes
from engine.ir.attributes import Attributes
from engine.ir.types import INT64, MAX_TRACKED, Type

FLOPS_PER_BYTE = 8
"""The arithmetic that a processor could do in the time that it takes to move a byte."""

VIEWS = frozenset("Flatten Identity Reshape Squeeze Unsqueeze".split())
"""Their output shares the first input's memory."""
SHAPE_READERS = frozenset({"Shape", "Size"})
_FREE = VIEWS | SHAPE_READERS | {"Constant", "SequenceEmpty", "SequenceLength"}
_SELECTING = frozenset("Gather GatherElements GatherND Slice SequenceAt SequenceInsert".split())
"""They read no more than they write."""
_MOVING = _SELECTING | set(
    "Cast CastLike Concat ConstantOfShape DepthToSpace Expand Pad SpaceToDepth Split Tile Transpose Trilu".split()
)
_PER_ELEMENT = {
    **dict.fromkeys("Softmax LogSoftmax SoftmaxCrossEntropyLoss RMSNormalization LpNormalization".split(), 5),
    **dict.fromkeys("LayerNormalization GroupNormalization InstanceNormalization BatchNormalization".split(), 7),
    **dict.fromkeys("Gelu Mish Swish HardSwish LRN Resize GridSample RoiAlign".split(), 8),
    **dict.fromkeys("DFT STFT TopK Unique".split(), 32),
}


class Cost(NamedTuple):
    flops: int = 0
    moved: int = 0
    """Bytes read and written."""

    @property
    def work(self) -> int:
        """In FLOPs, with memory traffic priced in."""
        return self.flops + FLOPS_PER_BYTE * self.moved

    def share_of(self, step: "Cost") -> float:
        """The figure that `extraFlops` limits. Work that is bound by memory is not free."""
        return max(self.flops / max(1, step.flops), self.work / max(1, step.work))


def total(costs: Sequence[Cost]) -> Cost:
    return Cost(sum([cost.flops for cost in costs]), sum([cost.moved for cost in costs]))


def footprint(known: Type) -> int:
    """The bytes that count toward traffic and peak memory: shapes, axes and the like do not."""
    shape = known.shape or ()
    return 0 if known.dtype == INT64 and len(shape) < 2 and elements(known) <= MAX_TRACKED else size_in_bytes(known)


def operator_cost(op: str, attributes: Attributes, inputs: Sequence[Type], outputs: Sequence[Type]) -> Cost:
    """An operator without a formula of its own does one FLOP for each element of its largest tensor."""
    if op in _FREE:
        return Cost()
    if op in _SELECTING:
        selected = inputs[1] if op == "SequenceInsert" else outputs[0]
        return Cost(0, 2 * footprint(selected))
    moved = sum(map(footprint, (*inputs, *outputs)))
    if op in _MOVING or not moved:
        return Cost(0, moved)
    if op in _CONTRACTIONS:
        shapes: list[Any] = [known.shape or () for known in inputs]
        try:
            return Cost(int(_CONTRACTIONS[op](attributes, max(map(elements, outputs[:1])), *shapes)), moved)
        except LookupError:
            pass  # A guessed rank need not fit the operator.
    return Cost(_PER_ELEMENT.get(op, 1) * max(map(elements, (*inputs, *outputs))), moved)


Shape = tuple[int, ...]


def _einsum(attributes: Attributes, _: int, *operands: Shape) -> int:
    sizes: dict[object, int] = {}
    for term, shape in zip(attributes["equation"].replace(" ", "").partition("->")[0].split(","), operands):
        before, _dots, after = term.partition("...")
        for label, size in zip([*before, *range(len(before) + len(after) - len(shape), 0), *after], shape):
            sizes[label] = max(size, sizes.get(label, 0))
    return min(2, len(operands)) * prod(sizes.values())


def _attention(_: Attributes, out: int, query: Shape, key: Shape, *rest: Shape) -> int:
    past = rest[2][-2] if len(rest) > 2 and rest[2] else 0
    return 2 * (prod(query) + out) * (key[-2] + past)


def _recurrence(_: Attributes, __: int, x: Shape, w: Shape, r: Shape, *rest: Shape) -> int:
    return 2 * x[0] * x[1] * (prod(w) + prod(r))


_CONTRACTIONS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["MatMul", "MatMulInteger", "QLinearMatMul"], lambda _, out, a, *rest: 2 * out * a[-1]),
    **dict.fromkeys(["Conv", "ConvInteger", "DeformConv"], lambda _, out, x, w, *rest: 2 * out * prod(w[1:])),
    **dict.fromkeys(["MaxPool", "AveragePool", "LpPool"], lambda given, out, x: out * prod(given["kernel_shape"])),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], _recurrence),
    "Gemm": lambda given, out, a, *rest: 2 * out * a[0 if given.get("transA") else 1],
    "ConvTranspose": lambda _, out, x, w, *rest: 2 * prod(x) * prod(w[1:]),
    "QLinearConv": lambda _, out, *inputs: 2 * out * prod(inputs[3][1:]),
    "Det": lambda _, out, x: prod(x) * x[-1],
    "Einsum": _einsum,
    "Attention": _attention,
}
"""From the attributes, the first output's element count and the input shapes."""
