"""The losses, each a scalar mean."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.autodiff.selection import output_tensors
from engine.build.builder import current
from engine.build.checks import zero_if_equal
from engine.build.tensors import END, concat, full, only_where, reduce_mean, reduce_sum, reshape, widened
from engine.build.value import Value, named, op, retyped
from engine.errors import Refused, quoted
from engine.ir.dims import product
from engine.ir.graph import Graph, Node, live_nodes
from engine.ir.model import Model
from engine.ir.types import FLOAT, FLOATS, INT64, Type
from engine.training.cache import token_input
from engine.training.chunked import Flow, chunked_cross_entropy, is_worth_chunks
from engine.training.counts import relative_size
from engine.training.extension import Extension, widest
from engine.training.heads import Activation, class_axis, final_activation, looks_like_causal_lm
from schemas.training import Loss

LEAST_PROBABILITY = 1e-30
"""Where a loss must take the logarithm of a probability, one that rounded to zero counts as this."""


class Term(NamedTuple):
    """One loss, before its weight."""

    value: Value
    target: str | None = None
    divisor: Value | None = None
    """What it is a mean over, up to a fixed factor. None if only its nodes can tell."""
    surrogate: Value | None = None
    """What to differentiate in its place."""


class Losses(NamedTuple):
    total: str
    outputs: list[str]
    terms: list[Term]


def add_losses(model: Model, extension: Extension, losses: Sequence[Loss], flow: Flow | None = None) -> Losses:
    """Loss graphs must have been joined already. With a `flow`, a large vocabulary is worked through in chunks."""
    terms = [_term(model, extension, loss, flow) for loss in losses]
    terms = [term._replace(value=retyped(term.value, Type(term.value.dtype, ()))) for term in terms]
    total = extension.result(weighted_sum([(term.value, loss.weight) for term, loss in zip(terms, losses)]), "loss")
    return Losses(total, [extension.result(term.value, f"loss.{at}") for at, term in enumerate(terms)], terms)


def weighted_sum(terms: Sequence[tuple[Value, float]]) -> Value:
    dtype = widest(term for term, _ in terms)
    first, *rest = [term.cast(dtype) * weight for term, weight in terms]
    return sum(rest, first)


def _term(model: Model, extension: Extension, loss: Loss, flow: Flow | None) -> Term:
    x = named(subject(model.main, loss))
    if loss.tensor is not None:
        return Term(widened(x) if x.type.shape == () else reduce_mean(widened(x)))
    if loss.type == "crossEntropy":
        return _cross_entropy(model, extension, x, loss)
    if loss.type == "causalLm":
        return _next_token_loss(extension, x, loss, flow)
    target = extension.add_input("target", x.type.plain)
    mean = reduce_mean(ELEMENTWISE[loss.type](x, widened(target)))
    return Term(_checked(mean, x, target), target.name, relative_size(x))


def check_form(loss: Loss) -> None:
    given = loss.model_fields_set - {"weight"} - {name for name, value in loss if value is None}
    is_typed = "type" in given and given.isdisjoint({"tensor", "graph"})
    if not is_typed and given not in ({"tensor"}, {"graph"}):
        forms = '{"type": ..., "output": name}, {"tensor": name} or {"graph": model}'
        raise Refused("invalid_argument", f"A loss is either {forms}.")
    if loss.type == "causalLm" and "axis" in given:
        raise Refused("invalid_argument", "causalLm takes no axis: the vocabulary lies on the last.")
    if loss.type in ELEMENTWISE and given & {"axis", "ignore_index"}:
        raise Refused("invalid_argument", f"axis and ignoreIndex apply to crossEntropy, not to {loss.type}.")


def subject(graph: Graph, loss: Loss) -> str:
    """The tensor that the loss is computed from."""
    floats = [name for name in dict.fromkeys(output_tensors(graph)) if graph.types[name].dtype in FLOATS]
    outputs = f"The model's float outputs are {quoted(floats) or 'none'}."
    name = loss.output if loss.tensor is None else loss.tensor
    if name is None and loss.type == "causalLm" and "logits" in floats:
        name = "logits"
    if name is None:
        if len(floats) != 1:
            raise Refused("invalid_argument", f"Say which output the loss is of. {outputs}")
        name = floats[0]
    if not name or name not in graph.types:
        raise Refused("unknown_tensor", f"The model has no tensor {quoted([name])}. {outputs}", tensors=[name[:200]])
    if (static_type := graph.types[name]).dtype not in FLOATS or static_type.container:
        detail = f"A loss needs a float tensor, but {quoted([name])} is a {static_type}. {outputs}"
        raise Refused("invalid_argument", detail, tensors=[name[:200]])
    return name


def _checked(value: Value, x: Value, target: Value, but_for: int | None = None) -> Value:
    """`value`, by way of a node that fails unless `target` has the sizes of `x`, less the axis `but_for`.

    Runtimes check only fixed sizes. Left to broadcast, a target would give a wrong gradient without a word.
    """
    graph = current().model.main
    made_from = (graph.types[name] for name in live_nodes(graph.nodes, [x.name])[1] if name in graph.inputs)
    # A size that it shares with another input is checked as the step starts.
    shared = {size for static_type in made_from if not static_type.container for size in static_type.shape or ()}
    shape = target.type.shape
    if shape is not None and all(isinstance(size, int) or size in shared.intersection(x.shape) for size in shape):
        return value
    wanted, have = op.Shape(x) if but_for is None else op.Shape(x, end=but_for), op.Shape(target)
    if but_for is not None and but_for != -1:
        wanted = concat([wanted, op.Shape(x, start=but_for + 1)], 0)
    if target.type.shape is None:  # Then the ranks must be compared too.
        wanted, have = (concat([sizes, op.Shape(sizes)], 0) for sizes in (wanted, have))
    return value + zero_if_equal(wanted, have, "The target must have the shape of the output").cast(value.dtype)


def _cross_entropy(model: Model, extension: Extension, x: Value, loss: Loss) -> Term:
    activation, shape = final_activation(model.main, x.name), x.type.shape
    if activation and activation.op == "Sigmoid":
        source = f", {quoted([activation.logits])}," if activation.logits else ""
        raise _refusal(
            x,
            f"{quoted([x.name])} comes from a Sigmoid. Use bceWithLogits for classes that are independent, or name "
            f"the Sigmoid's input{source} as the loss's output for classes that exclude each other.",
        )
    axis = _class_axis(model.main, x, loss.axis, normalized=activation is not None)
    if looks_like_causal_lm(model.main, x.type):
        model.warnings.append(
            "This looks like a causal language model. crossEntropy compares each position with the label at that "
            "position, so shift the labels, or use the loss causalLm, which compares each with the next label."
        )
    target = extension.add_input("target", Type(INT64, shape and shape[:axis] + shape[axis + 1 :]))
    mean, count = _mean_surprise(_log_probabilities(x, activation, axis), target, axis, loss.ignore_index)
    return Term(_checked(mean, x, target, but_for=axis), target.name, count)


def _mean_surprise(log_probabilities: Value, labels: Value, axis: int, ignored: int) -> tuple[Value, Value]:
    classes, counted, count = _classes(op.Unsqueeze(labels, [axis]), ignored)
    chosen = op.GatherElements(log_probabilities, classes, axis=axis)
    return -reduce_sum(only_where(counted, chosen)) / op.Max(count, 1.0).cast(chosen.dtype), count


def _classes(labels: Value, ignored: int) -> tuple[Value, Value, Value]:
    """The labels with 0 for those that are ignored; which of them count; and how many do."""
    counted = ~op.Equal(labels, ignored)
    # ONNX would count a stray negative class from the end. Out of range, the runtime refuses it.
    return op.Where(counted, op.Where(labels < 0, END, labels), 0), counted, reduce_sum(counted.cast(FLOAT))


def _next_token_loss(extension: Extension, x: Value, loss: Loss, flow: Flow | None) -> Term:
    graph = extension.graph
    tokens = token_input(graph)
    fed = named(tokens).shape[:2] if tokens else ()
    shape = x.type.shape or ()
    if len(shape) not in (2, 3) or shape[-1] == 1 or (len(shape) == 2 and fed) or (shape[1] == 1 and fed[1:] != (1,)):
        detail = f"causalLm needs logits for every token, as [batch, sequence, vocabulary], but {quoted([x.name])}"
        raise _refusal(x, f"{detail} is a {x.type}.")
    target = extension.add_input("target", Type(INT64, fed or shape[:-1]))
    # The last position has no next label. To ignore it costs less than to cut the logits.
    following = op.Concat(target, full([*target.shape[:-1], 1], loss.ignore_index, INT64), axis=-1)
    labels = retyped(op.Slice(following, [1], [target.shape[-1] + 1], [-1]), target.type)
    activation = final_activation(graph, x.name)
    if activation or not flow or not is_worth_chunks(x):
        mean, count = _mean_surprise(_log_probabilities(x, activation, -1), labels, -1, loss.ignore_index)
        return Term(_checked(mean, x, target, but_for=-1), target.name, count)
    classes, counted, count = _classes(reshape(labels, (product(shape[:-1]), 1)), loss.ignore_index)
    mean, surrogate = chunked_cross_entropy(extension, flow, x, classes, counted.cast(FLOAT) / op.Max(count, 1.0))
    return Term(mean, target.name, count, surrogate)


def _class_axis(graph: Graph, x: Value, given: int | None, *, normalized: bool) -> int:
    """Counted from the front, where the rank is known. `normalized` says that the model ends in a softmax."""
    shape, described = x.type.shape, f"{quoted([x.name])}, which is a {x.type}"
    found = class_axis(graph, x.name)
    axis = found if given is None else given
    if given is None and shape is not None:
        fixed = [at for at, size in enumerate(shape) if at and isinstance(size, int) and size > 1]
        if len(shape) < 3 and (found is None or (fixed and not normalized)):
            axis = -1
        elif found is None and len(fixed) == 1:
            axis = fixed[0]
    if axis is None:
        raise _refusal(x, f"Nothing tells which axis of {described}, holds the classes. Give the loss an axis.")
    if shape is None:
        return axis
    if not -len(shape) <= axis < len(shape):
        raise _refusal(x, f"The classes cannot lie on axis {axis} of {described}.")
    if normalized and found is not None and (axis - found) % len(shape):
        raise _refusal(x, f"The model's softmax is along axis {found} of {described}, so axis {axis} cannot be right.")
    if shape[axis] == 1:
        detail = f"Axis {axis} of {described}, has one class, so crossEntropy is always 0. Use bceWithLogits."
        raise _refusal(x, detail)
    return axis % len(shape)


def _log_probabilities(x: Value, activation: Activation | None, axis: int) -> Value:
    if activation is None:
        return op.LogSoftmax(widened(x), axis=axis)
    if activation.logits is not None:
        return _moved(op.LogSoftmax(widened(named(activation.logits)), axis=activation.axis), activation.moves)
    return widened(x) if activation.op == "LogSoftmax" else _log(widened(x))


def _log(probability: Value) -> Value:
    return op.Log(op.Max(probability, LEAST_PROBABILITY))


def _moved(x: Value, moves: Sequence[Node]) -> Value:
    """`x`, rearranged as those nodes rearrange their first input."""
    builder = current()
    for node in moves:
        static_type = Type(x.dtype, builder.types[node.outputs[0]].shape)
        x = named(builder.emit(node.op, (x.name, *node.inputs[1:]), node.attributes, 1, [static_type]).outputs[0])
    return x


def _squared_error(x: Value, target: Value) -> Value:
    return _error(x, target) * _error(x, target)


def _absolute_error(x: Value, target: Value) -> Value:
    return op.Abs(_error(x, target))


def _error(x: Value, target: Value) -> Value:
    """The other way round, OpenVINO crashes on the result of an Attention or a GroupNormalization."""
    shape = x.type.shape or ()
    # Where it is to subtract the only pixel of a Conv, tract adds it.
    if len(shape) > 2 and product((shape[0], *shape[2:])) == 1:
        return -widened(x) + target
    return target - widened(x)


def _binary_cross_entropy(x: Value, target: Value) -> Value:
    activation = final_activation(current().model.main, x.name)
    if activation is None:
        return _from_logits(widened(x), target)
    if activation.op == "Sigmoid" and activation.logits is not None:
        return _from_logits(_moved(widened(named(activation.logits)), activation.moves), target)
    probability = op.Exp(widened(x)) if activation.op == "LogSoftmax" else widened(x)
    return -(target * _log(probability) + (1 - target) * _log(1 - probability))


def _from_logits(x: Value, target: Value) -> Value:
    """Softplus(x) - x target, in a form that cannot overflow and has the right slope at 0."""
    positive = x > 0
    return only_where(positive, x) - x * target + op.Log(1 + op.Exp(op.Where(positive, -x, x)))


def _refusal(x: Value, detail: str) -> Refused:
    return Refused("invalid_argument", detail, tensors=[x.name[:200]])


ELEMENTWISE = {"mse": _squared_error, "l1": _absolute_error, "bceWithLogits": _binary_cross_entropy}
