"""LoRA: adds `(x @ A @ B) * scale` to the products of chosen layers."""

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper

from engine.build.editor import Editor, editing
from engine.build.tensors import alias, matrix_transpose
from engine.build.value import Value, named, op
from engine.errors import Refused, quoted
from engine.ir.definitions import PRODUCT, ROUNDING
from engine.ir.graph import CALLEE, Graph, Node
from engine.ir.model import Model
from engine.ir.types import DOUBLE, FLOATS
from engine.training.first_values import check_new_elements
from engine.weights.catalog import Catalog, matches
from engine.weights.products import Layer, Product, find_layers, find_products, with_layers_inlined
from schemas.training import Adapters

DOWN, UP, SCALE = ".lora_A", ".lora_B", "lora_scale"
ATTENTION = ("*attn*", "*attention*", "*Attention*")


class Adapter(NamedTuple):
    name: str
    layer: Layer
    down: NDArray[Any]
    """A: `[in, rank]`."""
    up: NDArray[Any]
    """B: `[rank, out]`."""


def arrays_of(adapters: Iterable[Adapter]) -> dict[str, NDArray[Any]]:
    """Their matrices, under the names that they have in a graph."""
    return {a.name + suffix: array for a in adapters for suffix, array in ((DOWN, a.down), (UP, a.up))}


def new_adapters(catalog: Catalog, settings: Adapters) -> list[Adapter]:
    """One for each matching layer. A starts uniform within 1 / sqrt(in), and B at zero, as in peft."""
    layers = _matching(find_layers(catalog), settings.modules)
    check_new_elements(settings.rank * sum(sum(layer.features) for layer in layers.values()))
    adapters = []
    for name, layer in layers.items():
        (inputs, outputs), rank = layer.features, settings.rank
        dtype = np.float64 if catalog.graph.types[layer.weights[0]].dtype == DOUBLE else np.float32
        random = np.random.default_rng([settings.seed, zlib.crc32(name.encode())])
        down = random.uniform(-1, 1, (inputs, rank)) / np.sqrt(inputs)
        adapters.append(Adapter(name, layer, down.astype(dtype), np.zeros((rank, outputs), dtype)))
    return adapters


def suggested_modules(layers: Collection[Layer]) -> list[str]:
    """Patterns for the attention layers, where adapters usually go. Failing that, for every layer."""
    found = [pattern for pattern in ATTENTION if any(matches(pattern, layer.names) for layer in layers)]
    return found or ["*"] * bool(layers)


def _matching(layers: Mapping[str, Layer], patterns: list[str]) -> dict[str, Layer]:
    found = {p: [name for name, layer in layers.items() if matches(p, layer.names)] for p in dict.fromkeys(patterns)}
    if unmatched := [pattern[:200] for pattern, names in found.items() if not names]:
        nearest = _nearest(unmatched[0], layers)
        hint = f"The nearest are {quoted(nearest)}." if nearest else "None of the model's products takes an adapter."
        detail = f"No weight of a matrix product matches {quoted(unmatched)}. {hint}"
        raise Refused("unknown_tensor", detail, tensors=unmatched[:1000])
    chosen = {name for names in found.values() for name in names}
    return {name: layer for name, layer in layers.items() if name in chosen}


def _nearest(pattern: str, names: Iterable[str]) -> list[str]:
    """One layer of each kind, compared by as many of its last parts as the pattern has."""
    wanted = pattern.replace("*", "").strip(".").removesuffix(".weight")
    kinds: dict[str, str] = {}
    for name in names:
        kinds.setdefault(re.sub(r"\.\d+\.", ".0.", ".".join(name[-200:].split(".")[-wanted.count(".") - 1 :])), name)
    return [kinds[kind] for kind in get_close_matches(wanted, list(kinds)[:3000], n=5, cutoff=0)]


def add_adapters(model: Model, adapters: list[Adapter], scale: float | None = None) -> Graph:
    """The main graph with the adapters as weights. A `scale` is stored too, as `lora_scale`."""
    graph = _with_own_branches(with_layers_inlined(model.main))
    arrays = arrays_of(adapters) | ({} if scale is None else {SCALE: np.array(scale, np.float32)})
    if taken := [name for name in arrays if name in graph.types]:
        detail = f"The model already has {quoted(taken)}. To train it on, name it in gradsRequired and add no adapters."
        raise Refused("invalid_argument", detail, tensors=taken[:1000])
    by_weight = {weight: adapter for adapter in adapters for weight in adapter.layer.weights}
    sites = {
        product.node: _Site(product, adapter.name, scale is not None)
        for product in find_products(graph)
        if (adapter := by_weight.get(product.weight)) and product.features == adapter.layer.features
    }
    with editing(model, graph) as editor:
        for name, array in arrays.items():
            editor.add_weight(numpy_helper.from_array(array, name))
        return _adapted(editor, sites)


def _with_own_branches(graph: Graph) -> Graph:
    """The inlined calls of a function share its branches and bodies, but each gets other adapters in them."""

    def own(node: Node) -> Node:
        if not node.graphs or CALLEE in node.graphs:
            return node
        copies = {key: replace(called, nodes=list(map(copy, called.nodes))) for key, called in node.graphs.items()}
        return node.changed(graphs={key: _with_own_branches(called) for key, called in copies.items()})

    return replace(graph, nodes=list(map(own, graph.nodes))) if graph.called() else graph


class _Site(NamedTuple):
    product: Product
    adapter: str
    is_scaled: bool

    @property
    def tensors(self) -> list[str]:
        return [self.adapter + DOWN, self.adapter + UP, *[SCALE] * self.is_scaled]

    def update(self, x: Value | None = None, factor: float = 1.0) -> Value:
        """What the adapter adds to the product of `x`, or with no `x` to the matrix."""
        down, up, *scale = map(named, self.tensors)
        narrow = (x.cast(down.dtype) @ down if x else down) * factor
        return (narrow * scale[0].cast(down.dtype) if scale else narrow) @ up


def _adapted(editor: Editor, sites: Mapping[Node, _Site]) -> Graph:
    pending: dict[str, Value] = {}
    """What is still to be added to a tensor, once its node is reached."""
    for node in editor.graph.nodes:
        current = _with_adapted_graphs(editor, node, sites) if node.graphs else node
        if site := sites.get(node):
            if site.product.is_packed or _is_plain(site.product):
                x, y = _float_ends(site.product)
                x = alias(x, detached=True) if 0 in node.detached else x
                x = matrix_transpose(x) if node.attributes.get("transA") else x
                pending[y] = site.update(x, node.attributes.get("alpha", 1.0))
            else:
                current = _with_updated_matrix(site)
        if node.outputs[0] in pending:
            base = editor.keep_unnamed(current)
            editor.replace(node, base + pending[node.outputs[0]].cast(base.dtype))
        else:
            editor.keep(current)
    return editor.finish()


def _is_plain(product: Product) -> bool:
    given = product.node.attributes
    is_batched_oddly = given.get("transBatchA") or given.get("transBatchB")
    return product.node.op in PRODUCT and product.position == 1 and not is_batched_oddly


def _with_updated_matrix(site: _Site) -> Node:
    """A fused node gives no access to its product, so it gets the matrix with the adapter's added."""
    node, position = site.product.node, site.product.position
    matrix, update = named(node.inputs[position]), site.update()
    updated = matrix + (op.Transpose(update) if site.product.flipped else update).cast(matrix.dtype)
    return node.changed(inputs=(*node.inputs[:position], updated.name, *node.inputs[position + 1 :]))


def _float_ends(product: Product) -> tuple[Value, str]:
    """The input before it is rounded to integers, and the result once it is scaled back."""
    graph, node = product.graph, product.node
    x, y = node.inputs[0], node.outputs[0]
    if graph.types[x].dtype not in FLOATS and (rounding := graph.producers().get(x)) and rounding.op in ROUNDING:
        x = rounding.inputs[0]
    for expected in ("Cast", "Mul") if graph.types[y].dtype not in FLOATS else ():
        readers = [reader for reader in graph.nodes if y in reader.inputs]
        y = readers[0].outputs[0] if [reader.op for reader in readers] == [expected] else ""
    if node.op not in PRODUCT or not y or graph.types[x].dtype not in FLOATS:
        detail = (
            f"The {node.op} {quoted([node.label])} never has its product with {quoted([product.weight])} as floats, "
            "so no adapter can be added to it. Leave it out of the patterns, or export the model with it unfused."
        )
        raise Refused("unsupported_op", detail, ops=[node.op], tensors=[product.weight[:200]])
    return named(x), y


def _with_adapted_graphs(editor: Editor, node: Node, sites: Mapping[Node, _Site]) -> Node:
    """The node with adapters in its branches or its body, which capture them."""
    inputs, graphs = list(node.own_inputs), dict(node.graphs or {})
    for key, called in graphs.items():
        inside = (sites[inner] for member in called.family() for inner in member.nodes if inner in sites)
        needed = {name: editor.types[name] for site in inside for name in site.tensors}
        inputs += [*node.captured_by(called).values(), *needed]
        if needed:
            captures = called.captures + len(needed)
            wider = replace(called, inputs=[*called.inputs, *needed], types=called.types | needed, captures=captures)
            with editing(editor.model, wider) as inner_editor:
                graphs[key] = _adapted(inner_editor, sites)
    return node.changed(inputs=tuple(inputs), graphs=graphs)
