"""The losses, each a scalar mean."""

from typing import NamedTuple

from engine.build.tensors import END, indicator, only_where, reduce_mean, reduce_sum, widened
from engine.build.value import Value, named, op, retyped
from engine.errors import Refused, quoted
from engine.ir.graph import Graph
from engine.ir.model import Model
from engine.ir.types import FLOATS, INT64, Type
from engine.training.extension import Extension, extending
from schemas.training import Loss


class AddedLoss(NamedTuple):
    name: str
    target: str | None


def add_loss(model: Model, loss: Loss) -> AddedLoss:
    subject = _subject(model.main, loss)
    with extending(model, model.main) as extension:
        x, target = named(subject), None
        if loss.tensor is not None:
            value = reduce_mean(widened(x))
        elif loss.type == "crossEntropy":
            target = _class_indices(extension, x, loss.axis)
            value = _cross_entropy(widened(x), target, loss.axis, loss.ignore_index)
        else:
            target = extension.input("target", x.type.plain)
            value = reduce_mean(ELEMENTWISE[loss.type](widened(x), widened(target)))
        name = extension.keep(retyped(value, Type(value.dtype, ())), "loss")
    return AddedLoss(name, target.name if target else None)


def _subject(graph: Graph, loss: Loss) -> str:
    """The tensor that the loss is computed from."""
    given = loss.model_fields_set - {name for name, value in loss if value is None}
    if ("tensor" in given and len(given) > 1) or given.isdisjoint({"tensor", "type"}):
        raise Refused("invalid_argument", 'A loss is either {"type": ..., "output": name} or {"tensor": name}.')
    if loss.type != "crossEntropy" and given & {"axis", "ignore_index"}:
        raise Refused("invalid_argument", f"axis and ignoreIndex apply to crossEntropy, not to {loss.type}.")
    floats = [name for name in dict.fromkeys(graph.outputs) if graph.types[name].dtype in FLOATS]
    outputs = f"The model's float outputs are {quoted(floats) or 'none'}."
    name = loss.output if loss.tensor is None else loss.tensor
    if name is None:
        if len(floats) != 1:
            raise Refused("invalid_argument", f"Say which output the loss is of. {outputs}")
        name = floats[0]
    if not name or name not in graph.types:
        raise Refused("unknown_tensor", f"The model has no tensor {quoted([name])}. {outputs}", tensors=[name[:200]])
    if (known := graph.types[name]).dtype not in FLOATS or known.container:
        detail = f"A loss needs a float tensor, but {quoted([name])} is a {known}. {outputs}"
        raise Refused("invalid_argument", detail, tensors=[name[:200]])
    return name


def _class_indices(extension: Extension, logits: Value, axis: int) -> Value:
    shape = logits.type.shape
    if shape is None:
        return extension.input("target", Type(INT64, None))
    if not -len(shape) <= axis < len(shape):
        detail = f"The classes cannot lie on axis {axis} of {quoted([logits.name])}, which is a {logits.type}."
        raise Refused("invalid_argument", detail, tensors=[logits.name[:200]])
    axis %= len(shape)
    return extension.input("target", Type(INT64, shape[:axis] + shape[axis + 1 :]))


def _cross_entropy(logits: Value, target: Value, axis: int, ignore_index: int) -> Value:
    classes = op.Unsqueeze(target, [axis])
    counted = ~op.Equal(classes, ignore_index)
    # ONNX would count a stray negative class from the end. Out of range, the runtime refuses it.
    classes = op.Where(counted, op.Where(classes < 0, END, classes), 0)
    chosen = op.GatherElements(op.LogSoftmax(logits, axis=axis), classes, axis=axis)
    return -reduce_sum(only_where(counted, chosen)) / op.Max(reduce_sum(indicator(counted, logits)), 1.0)


def _squared_error(x: Value, target: Value) -> Value:
    return (x - target) * (x - target)


def _absolute_error(x: Value, target: Value) -> Value:
    return op.Abs(x - target)


def _binary_cross_entropy(x: Value, target: Value) -> Value:
    """Softplus(x) - x target, in a form that cannot overflow and has the right slope at 0."""
    positive = x > 0
    return only_where(positive, x) - x * target + op.Log(1 + op.Exp(op.Where(positive, -x, x)))


ELEMENTWISE = {"mse": _squared_error, "l1": _absolute_error, "bceWithLogits": _binary_cross_entropy}
