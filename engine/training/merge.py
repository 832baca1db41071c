"""Puts trained adapters, and the head that a loss graph holds, into the model that they were trained on."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from engine.build.editor import pruned
from engine.errors import Refused, quoted
from engine.formats.weight_store import WeightStore
from engine.ir.graph import Graph, inputs_of
from engine.ir.model import Model
from engine.ir.types import FLOATS
from engine.ir.write import write_model
from engine.training.adapters import DOWN, SCALE, UP, Adapter, add_adapters
from engine.training.loss_graph import join_loss_graph, predictions
from engine.weights.catalog import Catalog
from engine.weights.fingerprints import WeightBytes, stored_values
from engine.weights.origins import Origins
from engine.weights.products import find_layers, find_products, with_layers_inlined
from engine.weights.stored import Stored

Values = Mapping[str, NDArray[Any]]


def trained_adapters(graph: Graph, values: Values) -> list[Adapter]:
    """Those that `values` holds for the model's layers, with the scale multiplied into B."""
    adapters = []
    for name, layer in find_layers(Catalog(graph)).items():
        if (name + DOWN in values or name + UP in values) and name + DOWN not in graph.types:
            if missing := [part for part in (name + DOWN, name + UP, SCALE) if part not in values]:
                detail = (
                    f"The state has an adapter for {quoted([name])}, but no {quoted(missing)}. Save the whole state."
                )
                raise Refused("invalid_argument", detail, tensors=missing)
            down, up, scale = (values[part] for part in (name + DOWN, name + UP, SCALE))
            (inputs, outputs), rank = layer.features, up.shape[:1]
            fits = (down.shape, up.shape, scale.shape) == ((inputs, *rank), (*rank, outputs), ())
            if not fits or any(part.dtype not in (np.float32, np.float64) for part in (down, up, scale)):
                detail = (
                    f"{quoted([name])} takes {inputs} features to {outputs}, but its adapter is a "
                    f"{down.dtype}{list(down.shape)} and a {up.dtype}{list(up.shape)}, scaled by a {scale.dtype}."
                )
                raise Refused("invalid_argument", detail, tensors=[name + DOWN, name + UP])
            adapters.append(Adapter(name, layer, down, (up * scale).astype(down.dtype)))
    return adapters


def merge(
    graph: Graph,
    adapters: Iterable[Adapter],
    stored: Mapping[str, Stored],
    read: WeightBytes,
    store: WeightStore | None,
) -> list[Adapter]:
    """Add each adapter to its weight, and return those that have to stay beside theirs.

    A quantized weight would round the adapter away. A tied one would change the embedding too.
    """
    graph = with_layers_inlined(graph)
    uses, flipped = Origins(graph).all_uses, defaultdict[str, list[bool]](list)
    for product in find_products(graph):
        if not product.is_rounded:
            flipped[product.weight].append(product.stored_flipped)
    left = []
    for adapter in adapters:
        flips = {}
        for weight in adapter.layer.weights:
            own = flipped[weight]
            if graph.types[weight].dtype in FLOATS and len(own) == len(uses[weight]) and len(set(own)) == 1:
                flips[weight] = own[0]
        if len(flips) < len(adapter.layer.weights):
            left.append(adapter)
            continue
        update = adapter.down @ adapter.up
        for weight, is_flipped in flips.items():
            old = _array(stored[weight].tensor, read)
            with np.errstate(over="ignore"):
                new = np.add(old, update.T if is_flipped else update, dtype=update.dtype).astype(old.dtype, copy=False)
            if not np.array_equal(np.isfinite(new), np.isfinite(old)):
                detail = f"With its adapter, {quoted([weight])} overflows {old.dtype}. Use an earlier state."
                raise Refused("invalid_argument", detail, tensors=[weight])
            stored[weight].replace(new, store)
    return left


def _array(tensor: TensorProto, read: WeightBytes) -> NDArray[Any]:
    if (values := stored_values(tensor, read)) is None:
        detail = f"The bytes of {quoted([tensor.name])} are needed, but its external data is missing or too short."
        raise Refused("missing_external_data", detail, tensors=[tensor.name])
    return values


def with_adapter_inputs(model: Model, adapters: list[Adapter]) -> ModelProto:
    """The base model for ONNX Runtime's adapter files: each matrix is an input of any rank, and zero unless fed."""
    blank = [a._replace(down=np.zeros_like(a.down[:, :1]), up=np.zeros_like(a.up[:1])) for a in adapters]
    proto = as_posted(model, add_adapters(model, blank))
    for name, layer, down, _ in adapters:
        (inputs, outputs), dtype, rank = layer.features, helper.np_dtype_to_tensor_dtype(down.dtype), f"{name}.rank"
        shapes: dict[str, list[int | str]] = {name + DOWN: [inputs, rank], name + UP: [rank, outputs]}
        proto.graph.input.extend(helper.make_tensor_value_info(part, dtype, shapes[part]) for part in shapes)
    return proto


def with_head(model: Model, loss_graph: ModelProto) -> tuple[ModelProto, list[str]]:
    """The model with what the loss graph predicts as further outputs; and the names of all that graph's weights."""
    joined = join_loss_graph(model, loss_graph)
    graph = pruned(joined.graph, list(dict.fromkeys([*model.main.outputs, *predictions(joined, model.main.inputs)])))
    read = {*inputs_of(graph.nodes), *model.main.types}
    initializers = {name: tensor for name, tensor in graph.initializers.items() if name in read}
    inputs = [name for name in graph.inputs if name in read]
    return as_posted(model, replace(graph, inputs=inputs, initializers=initializers)), joined.weights


def as_posted(model: Model, graph: Graph) -> ModelProto:
    """A changed main graph as a model, with the declarations that the original had in place of inferred ones."""
    proto, posted = write_model(model.with_main(graph), graph).whole(), model.source.graph
    declared = {entry.name: entry for entry in (*posted.output, *posted.input)}
    for entry in (*proto.graph.input, *proto.graph.output):
        entry.CopyFrom(declared.get(entry.name, entry))
    annotated = {entry.name for entry in proto.graph.value_info}
    proto.graph.value_info.extend(e for e in posted.value_info if e.name in graph.types and e.name not in annotated)
    return proto
