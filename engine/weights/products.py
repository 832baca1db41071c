"""The matrix products that read a weight, float or quantized, and what each weight is called as a layer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from engine.ir.definitions import COPYING, DEQUANTIZING, NEARLY_COPYING, PRODUCT, PROJECTING, ROUNDING
from engine.ir.graph import CALLEE, Graph, Node
from engine.ir.inline import Inlined
from engine.ir.types import FLOATS
from engine.weights import traces
from engine.weights.catalog import Catalog


class Product(NamedTuple):
    graph: Graph
    node: Node
    position: int
    """Of the weight, among the node's inputs."""
    weight: str
    """The initializer that the operand is made from."""
    features: tuple[int, int]
    """How many go in, and how many come out."""
    flipped: bool
    """Whether the operand is `[out, in]`."""
    stored_flipped: bool
    """The same for the initializer."""
    is_rounded: bool
    """Whether a float weight is quantized on its way, as after quantization-aware training."""

    @property
    def is_packed(self) -> bool:
        """Whether the node takes the weight as integers."""
        return self.graph.types[self.node.inputs[self.position]].dtype not in FLOATS


class _Form(NamedTuple):
    """A weight that has at most been renamed, cast, quantized, dequantized or transposed."""

    weight: str
    transposed: bool = False
    is_rounded: bool = False


def with_layers_inlined(graph: Graph) -> Graph:
    """One function may serve many layers, so its products belong to no one weight until it is inlined."""
    return _with_calls_inlined(graph, {name for name in graph.passed if len(graph.types[name].shape or ()) > 1})


def _with_calls_inlined(graph: Graph, matrices: set[str]) -> Graph:
    """Those that take one of `matrices`, in branches and bodies too."""
    if any(CALLEE in node.graphs for node in graph.nodes if node.graphs and not matrices.isdisjoint(node.inputs)):
        graph = Inlined(graph).graph
    changed: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.graphs and not matrices.isdisjoint(node.inputs):
            inlined = {
                called: _with_calls_inlined(
                    called, {k for k, name in node.captured_by(called).items() if name in matrices}
                )
                for called in node.graphs.values()
            }
            if any(new is not old for old, new in inlined.items()):
                changed[node] = node.calling(inlined)
    return replace(graph, nodes=[changed.get(node, node) for node in graph.nodes]) if changed else graph


def find_products(graph: Graph) -> list[Product]:
    """In the graph and its branches and bodies, in order."""
    return list(_products(graph, {name: _Form(name) for name in graph.initializers}))


def _products(graph: Graph, forms: dict[str, _Form]) -> Iterator[Product]:
    for node in graph.nodes:
        if forms.keys().isdisjoint(node.inputs):
            continue
        if node.graphs and CALLEE not in node.graphs:
            for called in node.graphs.values():
                pairs = node.captured_by(called).items()
                yield from _products(called, {inner: forms[name] for inner, name in pairs if name in forms})
        elif node.op in PROJECTING:
            stored = [position for position in (0, 1) if node.inputs[position] in forms]
            if len(stored) == 1 and (product := _product(graph, node, stored[0], forms[node.inputs[stored[0]]])):
                yield product
        elif form := forms.get(node.inputs[0]):
            if node.op == "Transpose":
                forms[node.outputs[0]] = form._replace(
                    transposed=form.transposed ^ (node.attributes.get("perm") != (0, 1))
                )
            elif node.op in COPYING or node.op in DEQUANTIZING:
                forms[node.outputs[0]] = form
            elif node.op in ROUNDING and node.op in NEARLY_COPYING:
                forms[node.outputs[0]] = form._replace(is_rounded=True)


def _product(graph: Graph, node: Node, position: int, form: _Form) -> Product | None:
    given, operand = node.attributes, graph.types[node.inputs[position]]
    if "K" in given and "N" in given:  # A packed weight's shape does not tell.
        features = (given["K"], given["N"]) if given.get("transB", 1) else (given["N"], given["K"])
        return (
            Product(graph, node, position, form.weight, features, False, False, form.is_rounded) if position else None
        )
    if position == 0 and (node.op not in PRODUCT or operand.dtype not in FLOATS):
        return None
    match operand.shape:
        case (int(rows), int(columns)) if rows and columns:
            flipped = bool(given.get("transB")) if position else not given.get("transA")
            features = (columns, rows) if flipped else (rows, columns)
            return Product(
                graph, node, position, form.weight, features, flipped, flipped ^ form.transposed, form.is_rounded
            )
    return None


class Layer(NamedTuple):
    """Products that can share an adapter: those of one weight, or of its copies in the branches of an If."""

    names: list[str]
    """All that it is known as."""
    weights: list[str]
    features: tuple[int, int]
    is_shared: bool
    """Whether several products of one graph read it."""


def find_layers(catalog: Catalog) -> dict[str, Layer]:
    """By the module's name where that is known and tells layers apart, and else by the weight's.

    The names depend on the model alone, so trained adapters find their way back.
    """
    by_weight: dict[str, list[Product]] = defaultdict(list)
    for product in find_products(with_layers_inlined(catalog.graph)):
        if product.weight in catalog.names and product.weight not in catalog.constants:
            by_weight[product.weight].append(product)
    by_module: dict[str, dict[str, list[Product]]] = defaultdict(dict)
    for weight, products in by_weight.items():
        by_module[next(iter(_modules(catalog, products)), weight)][weight] = products
    layers = {}
    for module, members in by_module.items():
        groups = {module: members} if _are_copies(members) else {w: {w: members[w]} for w in members}
        for name, group in groups.items():
            products = [product for found in group.values() for product in found]
            names = [name, *(n for weight in group for n in catalog.names[weight]), *_modules(catalog, products)]
            is_shared = len({product.graph for product in products}) < len(products)
            layers[name] = Layer(list(dict.fromkeys(names)), list(group), products[0].features, is_shared)
    return layers


def _modules(catalog: Catalog, products: list[Product]) -> list[str]:
    """The products' own modules come first: a tied head's weight is named after the embedding."""
    weight = products[0].weight
    own = catalog.origins.parameter(weight).rpartition(".")[0]
    running = [traces.module_of(product.node) for product in products]
    is_tied = len(catalog.origins.all_uses[weight]) > len(products)
    return list(filter(None, [*(running if is_tied else ()), own, *catalog.origins.modules(weight), *running]))


def _are_copies(members: Mapping[str, list[Product]]) -> bool:
    firsts = [products[0] for products in members.values()]
    in_own_branches = len({first.graph for first in firsts if first.graph.kind == "branch"}) == len(firsts)
    return len(firsts) == 1 or (in_own_branches and len({first.features for first in firsts}) == 1)
