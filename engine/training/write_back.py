"""Puts trained values into the model that a step was made from."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from engine.context import Context
from engine.errors import Refused, quoted
from engine.formats.weight_store import WeightStore
from engine.ir.graph import Graph
from engine.ir.model import Model
from engine.ir.read import read_model
from engine.ir.types import FLOATS, dtype_name
from engine.training.adapters import DOWN, SCALE, UP, add_adapters, arrays_of
from engine.training.first_values import with_first_values
from engine.training.inference_mode import to_inference_mode
from engine.training.merge import Values, as_posted, merge, trained_adapters, with_adapter_inputs, with_head
from engine.training.state import ACCUMULATED, OWN_INPUT
from engine.weights.fingerprints import WeightBytes, stored_values
from engine.weights.merged import Merges
from engine.weights.origins import Origins
from engine.weights.read import read_with_weights
from engine.weights.separate import plan_copies, separate
from engine.weights.stored import find_stored

LEAST_COMPARED, MOST_COMPARED = 16, 65_536
"""How many elements tell whose weights these are: at least, in all, and at most, of each weight."""


class Tuned(NamedTuple):
    model: ModelProto
    written: list[str]
    """The names in the state that the model now holds."""
    adapters: dict[str, NDArray[Any]]
    """What the model takes as inputs instead, if that was asked for."""
    has_merged: bool = False


def write_back(
    source: ModelProto,
    values: Values,
    context: Context,
    loss_graphs: Sequence[ModelProto] = (),
    *,
    keep_training_mode: bool = False,
    adapters_as_inputs: bool = False,
    store: WeightStore | None = None,
) -> Tuned:
    """The model with the tensors that `values` names. An optimizer's state is passed over. `source` is used up.

    Large new values are left in the `store`, if there is one.
    """
    _check_finite(values)
    loss_graphs = list(map(with_first_values, loss_graphs))

    def read(proto: ModelProto) -> Model:
        return read_with_weights(partial(read_model, limits=context.limits, companions=loss_graphs), proto, values)

    adapters, passed_over = [], list[str]()
    if values.keys() - {tensor.name for tensor in source.graph.initializer}:
        graph = read(source).main
        graph = read(source).main if _separate_copied(source, graph, values) else graph
        adapters = trained_adapters(graph, values) if any(name.endswith((DOWN, UP)) for name in values) else []
    of_adapters = list(arrays_of(adapters))
    if adapters_as_inputs and not adapters:
        raise Refused("invalid_argument", "The state holds no adapters for this model.")
    for loss_graph in loss_graphs:
        source, weights = with_head(read(source), loss_graph)
        passed_over += weights
    tensors = find_stored(source)
    _check_known(values, {*tensors, *of_adapters, *passed_over, *[SCALE] * bool(adapters)})
    names = [name for name in values if name in tensors]
    if not names and not adapters:
        raise Refused("invalid_argument", "None of the values is a weight of the model.")
    for name in names:
        tensors[name].replace(_fitted(name, tensors[name].tensor, values[name]), store)
    if not keep_training_mode:
        to_inference_mode(source, {tensors[name].name for name in names})
    if adapters_as_inputs:
        return Tuned(with_adapter_inputs(read(source), adapters), names, arrays_of(adapters))
    beside = merge(read(source).main, adapters, tensors, context.weight_bytes, store) if adapters else []
    if beside:
        model = read(source)
        source = as_posted(model, add_adapters(model, beside))
    return Tuned(source, names + of_adapters, {}, has_merged=len(beside) < len(adapters))


def _check_finite(values: Values) -> None:
    """Sums that overflowed do no harm: the step that is due discards them."""
    floats = (name for name, value in values.items() if value.dtype.kind == "f" and not ACCUMULATED.fullmatch(name))
    if ruined := [name for name in floats if not np.isfinite(values[name]).all()]:
        detail = f"The state holds NaN or infinity in {quoted(ruined)}. Training diverged: use an earlier state."
        raise Refused("invalid_argument", detail, tensors=ruined[:1000])


def _check_known(values: Values, expected: set[str]) -> None:
    if unknown := [name for name in values if name not in expected and not OWN_INPUT.fullmatch(name)]:
        detail = (
            f"The model has no initializer, constant or layer for {quoted(unknown)}. Save the state under its input "
            "names. If a loss graph holds these weights, give it with --loss-graph, and its head joins the model."
        )
        raise Refused("unknown_tensor", detail, tensors=unknown[:1000])


def doubt_origin(model: ModelProto, values: Mapping[str, NDArray[Any]], read: WeightBytes) -> list[str]:
    """A warning if `values` seem not to have started from the model's weights. Ask before writing them back.

    Training adds to a weight, so the regression of its new values on the old has a slope near 1. For unrelated
    values the slope is near 0.
    """
    slopes, sizes = [], []
    for name, stored in find_stored(model).items():
        new, tensor = values.get(name), stored.tensor
        if new is None or not new.size or tensor.data_type not in FLOATS or not _fits(tensor, new):
            continue
        if (whole := stored_values(tensor, read)) is not None:
            old = whole.ravel()[:MOST_COMPARED].astype(float)
            centered = old - old.mean()
            with np.errstate(all="ignore"):
                slope = centered @ new.flat[: old.size].astype(float) / (centered @ centered)
            if np.isfinite(slope):
                slopes.append(np.clip(slope, -1, 2))
                sizes.append(old.size)
    if sum(sizes) < LEAST_COMPARED or np.average(slopes, weights=sizes) > 0.5:
        return []
    return ["The state's weights bear little likeness to this model's, so it may be another model's state."]


def _fits(tensor: TensorProto, array: NDArray[Any]) -> bool:
    return array.shape == tuple(tensor.dims) and array.dtype == helper.tensor_dtype_to_np_dtype(tensor.data_type)


def _separate_copied(model: ModelProto, graph: Graph, values: Mapping[str, object]) -> bool:
    """Whether there were any copies to make."""
    plans = plan_copies(Merges(Origins(graph)))
    if copied := [plan for plan in plans.values() if any(name in values for name in list(plan)[1:])]:
        separate(model, copied)
    return bool(copied)


def _fitted(name: str, tensor: TensorProto, array: NDArray[Any]) -> NDArray[Any]:
    if tensor.data_type == TensorProto.DOUBLE and array.dtype == np.float32:  # As an IPU trains it.
        array = array.astype(np.float64)
    if not _fits(tensor, array):
        detail = (
            f"{quoted([name])} is a {dtype_name(tensor.data_type)}{tensor.dims[:]} in the model, "
            f"but its new value is a {array.dtype}{list(array.shape)}."
        )
        raise Refused("invalid_argument", detail, tensors=[name])
    return array
