"""Finds parameters that an exporter stored more than once, as it does a tied embedding and its transpose.

Training such weights lets them drift apart.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import chain
from math import prod
from typing import NamedTuple

from onnx import numpy_helper

from engine.ir.dims import Dim
from engine.ir.graph import Graph
from engine.ir.weights import is_bulky
from engine.weights import traces
from engine.weights.conventions import WHOLE_FORM, is_made_up
from engine.weights.fingerprints import Fingerprints, transposed
from engine.weights.origins import Origins
from engine.weights.uses import capturing_graph

_MOST_TABLES = 4


class Splits(NamedTuple):
    """Each maps a weight to the others that hold its parameter."""

    certain: dict[str, list[str]]
    possible: dict[str, list[str]]
    """Only the values would tell, and they are not at hand."""
    twins: dict[str, list[str]]
    """Those of `certain` that are one layer's copies in the two branches of an If, and so have one layout."""


def find_splits(origins: Origins, fingerprints: Fingerprints) -> Splits:
    tensors = origins.graph.initializers
    splits = Splits(_recorded(origins), {}, {})
    twins = list(_twins(origins))
    for pairs, are_twins in (twins, True), (_suspects(origins), False):
        for pair in pairs:
            first, second = (fingerprints.of(tensors[weight]) for weight in pair)
            if first is None or second is None:
                _link(splits.possible, *pair)
            elif first in (second, transposed(second)):
                _link(splits.certain, *pair)
                if are_twins:
                    _link(splits.twins, *pair)
    for pair in chain(_transposes(origins, fingerprints), _reshaped_vectors(origins)):
        _link(splits.certain, *pair)
    return splits


def _link(others: dict[str, list[str]], first: str, second: str) -> None:
    if second not in others.setdefault(first, []):
        others[first].append(second)
        others.setdefault(second, []).append(first)


def _recorded(origins: Origins) -> dict[str, list[str]]:
    """The weights that the exporter says it folded from one parameter."""
    tensors = origins.graph.initializers
    forms: dict[str, list[str]] = defaultdict(list)
    derived: dict[str, list[str]] = defaultdict(list)
    for weight in origins.graph.weights:
        sources = [name for name in origins.folded_from(weight) if not WHOLE_FORM.fullmatch(name)]
        # A slice of a parameter is folded from its bounds too.
        for source in sources if len(sources) == 1 or prod(tensors[weight].dims) > 1 else ():
            (forms if len(sources) == 1 else derived)[source].append(weight)
    splits: dict[str, list[str]] = {}
    for parameter in dict.fromkeys([*forms, *filter(tensors.__contains__, derived)]):
        first, *rest = [parameter, *forms[parameter]] if parameter in tensors else forms[parameter]
        if not is_made_up(parameter) and all(prod(tensors[w].dims) == prod(tensors[first].dims) for w in rest):
            is_learned = not origins.traced_parameters or parameter in origins.traced_parameters
            for weight in (*rest, *(derived[parameter] if is_learned else ())):
                _link(splits, first, weight)
    return splits


def _transposes(origins: Origins, fingerprints: Fingerprints) -> Iterator[tuple[str, str]]:
    """A nameless matrix and its transpose, as in a tied autoencoder. Equal ones may only be layers that were cloned."""
    tensors = origins.graph.initializers
    matrices = {name: tuple(sorted(dims)) for name in origins.graph.weights if len(dims := tensors[name].dims) == 2}
    nameless = {name for name in matrices if _is_nameless(origins, name)}
    sizes, groups = {matrices[name] for name in nameless}, defaultdict(list)
    for name, size in matrices.items():
        if size in sizes and size[0] > 1:
            groups[size, fingerprints.hint(tensors[name])].append(name)
    for names in groups.values():
        taken = {fingerprints.of(tensors[name]) or "": name for name in names} if len(names) > 1 else {}
        for fingerprint, name in taken.items():
            if name in nameless and (other := taken.get(transposed(fingerprint), name)) != name:
                yield name, other


def _reshaped_vectors(origins: Origins) -> Iterator[tuple[str, str]]:
    """A nameless vector that was shaped to broadcast, and the same elements in another shape."""
    tensors = origins.graph.initializers
    vectors = [w for w in origins.graph.weights if 1 < max(dims := tensors[w].dims, default=0) == prod(dims)]
    nameless = {weight for weight in vectors if len(tensors[weight].dims) > 1 and _is_nameless(origins, weight)}
    alike: dict[bytes, list[str]] = defaultdict(list)
    for weight in vectors if nameless else ():
        # Only small ones are sure to have their values at hand. Fresh scales and biases are all alike.
        if not is_bulky(tensors[weight]) and (values := numpy_helper.to_array(tensors[weight])).min() < values.max():
            alike[values.tobytes()].append(weight)
    for first, *others in alike.values():
        yield from ((first, w) for w in others if tensors[w].dims != tensors[first].dims and nameless & {first, w})


def _is_nameless(origins: Origins, weight: str) -> bool:
    return not origins.recorded_name(weight) and not origins.folded_from(weight)


def _suspects(origins: Origins) -> Iterator[tuple[str, str]]:
    """An embedding and a matrix of the transposed shape, and the matrices of two runs of one module."""
    tables: dict[object, list[str]] = defaultdict(list)
    matrices: dict[str, tuple[str, tuple[Dim, ...]]] = {}
    for weight in origins.graph.weights:
        if len(shape := origins.graph.types[weight].shape or ()) == 2 and (uses := origins.all_uses[weight]):
            ops = [use.node.op for use in uses]
            if "Gather" in ops or "com.microsoft::EmbedLayerNormalization" in ops:
                tables[shape].append(weight)
            elif ops[0].endswith("MatMul") and origins.recorded_name(weight) in ("", "lm_head.weight"):
                matrices[weight] = traces.module_in(uses[0].node.label), shape
    by_module = {module: weight for weight, (module, _) in matrices.items() if module}
    for weight, (module, shape) in matrices.items():
        for table in tables[shape[::-1]][:_MOST_TABLES]:
            yield table, weight
        first = by_module.get(traces.first_call(module, by_module), weight)
        if first != by_module.get(module, weight) and matrices[first][1] == shape:
            yield first, weight


def _twins(origins: Origins) -> Iterator[tuple[str, str]]:
    """Pairs of weights that have the same place in the two branches of an If."""
    places: dict[Hashable, dict[Graph | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for weight, uses in origins.uses.items():
        if len(uses) == 1 and uses[0].node.op == "If" and (inner := origins.all_uses[weight]):
            node, position, _ = inner[0]
            layer = traces.module_of(node) or origins.parameter(weight)
            shape = origins.graph.types[weight].shape
            if layer:
                places[uses[0].node, layer, node.op, position, shape][capturing_graph(uses[0])].append(weight)
    for branches in places.values():
        if len(branches) == 2:
            yield from zip(*branches.values())
