"""Finds weights that stand for several parameters, which an exporter merged because their values were equal.

Training such a weight ties layers that were apart. A parameter that the model itself shares is not one of them.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

from onnx import TensorProto, numpy_helper

from engine.ir.definitions import DEFINITIONS
from engine.ir.weights import is_bulky
from engine.weights import traces
from engine.weights.conventions import is_made_up
from engine.weights.origins import Origins
from engine.weights.uses import Use

MOST_MERGED_ELEMENTS = 1024
"""The torch.export-based exporter compares no larger initializers."""


class Part(NamedTuple):
    """One of the parameters in a merged weight."""

    names: list[str]
    """Its name and its module's, as far as they are known."""
    uses: list[Use]

    @property
    def is_learned(self) -> bool:
        """False for a running statistic."""
        return not all(position in DEFINITIONS[node.op].statistics for node, position, _ in self.uses)


class Merges:
    def __init__(self, origins: Origins) -> None:
        self.origins = origins

    def parts(self, weight: str) -> list[Part]:
        """The parameters in a merged weight, the one that it is named after first. Empty for any other weight."""
        origins = self.origins
        uses = origins.all_uses[weight]
        if len(uses) < 2 or weight not in origins.uses:
            return []
        groups: dict[Hashable, list[Use]] = defaultdict(list)
        for key, use in zip(self._owners(weight, uses), uses):
            groups[key].append(use)
        if len(groups) < 2:
            return []
        ordered = sorted(groups.values(), key=lambda group: all(map(_alias, group)))
        names = [origins.names_at(weight, group[0]) for group in ordered]
        if not any(names) and len(lost := self._lost_siblings(weight)) == len(ordered) - 1:
            names = [[name, name.rpartition(".")[0]] for name in (origins.parameter(weight), *lost)]
        elif all(names[1:]) and not names[0] and (parameter := origins.parameter(weight)):
            names[0] = [parameter]
        return list(map(Part, names, ordered))

    def _owners(self, weight: str, uses: list[Use]) -> Sequence[Hashable]:
        """For each use, something that tells its parameter from the others. Empty if there is just one."""
        if any(map(_alias, uses)):
            modules = [traces.module_of(use.node) for use in uses]
            seen = set(modules)
            # Each run of a module gets its own transposed weight, under a made-up name, and those are merged again.
            return [
                (traces.first_call(module, seen), use.position) if module and is_made_up(name) else name
                for use, module, name in zip(uses, modules, (_alias(use) or weight for use in uses))
            ]
        tensor = self.origins.graph.initializers[weight]
        is_traced = self.origins.metadata(weight, traces.INPUT_KIND) or self.origins.folded_from(weight)
        if not is_traced:
            return self._owners_without_traces(weight, uses)
        if not self.origins.recorded_name(weight) or prod(tensor.dims) > MOST_MERGED_ELEMENTS:
            return ()
        roles = [use.position if use.node.op == "BatchNormalization" else 0 for use in uses]
        read = [next(filter(None, map(traces.placeholders, (*use.views, use.node))), ()) for use in uses]
        if all(read) and not any(use.views for use in uses):
            return roles if set(read[0]).intersection(*read) else list(zip(read, roles))
        modules = self._modules(weight, uses)
        if _is_fresh(tensor) or self._lost_siblings(weight):
            return list(zip(modules, roles)) if all(modules) else range(len(uses))
        return ()

    def _owners_without_traces(self, weight: str, uses: list[Use]) -> Sequence[Hashable]:
        """An optimizer removes the aliases. Then the only sign is that other modules read this module's parameter."""
        if "." not in self.origins.recorded_name(weight) or len({(use.node.op, use.position) for use in uses}) > 1:
            return ()
        modules = self._modules(weight, uses)
        seen, lost = set(modules), self._lost_siblings(weight)
        if not all(modules):
            return range(len(uses)) if len(lost) == len(uses) - 1 else ()
        is_merged = lost or _is_fresh(self.origins.graph.initializers[weight])
        return [traces.first_call(module, seen) for module in modules] if is_merged else ()

    def _modules(self, weight: str, uses: list[Use]) -> list[str]:
        """The module of each use. One that reads its child's parameter counts as that child."""
        modules = [traces.module_of(use.node) for use in uses]
        if _is_fresh(self.origins.graph.initializers[weight]):  # The parent may have had such a one of its own.
            return modules
        own = self.origins.parameter(weight).rpartition(".")[0]
        return [own if own.startswith(f"{module}.") else module for module in modules]

    def _lost_siblings(self, weight: str) -> list[str]:
        """The like-named parameters that other layers of the same stack should have, and do not."""
        if not (place := _place_in_stack(self.origins.parameter(weight))):
            return []
        stack, _, rest = place
        layers = self._stacks[stack]
        return [f"{stack}{number}.{rest}" for number in sorted(layers) if rest not in layers[number]]

    @cached_property
    def _stacks(self) -> dict[str, dict[int, set[str]]]:
        stacks: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for weight in self.origins.graph.weights:
            if place := _place_in_stack(self.origins.parameter(weight)):
                stacks[place[0]][place[1]].add(place[2])
        return stacks


def _place_in_stack(parameter: str) -> tuple[str, int, str] | None:
    """`layers.3.query.weight` is (`layers.`, 3, `query.weight`). The members of a Sequential are not alike."""
    atoms = parameter.split(".")
    for at, atom in enumerate(atoms[:-2]):
        if atom.isdecimal() and len(atom) < 9:
            return "".join(f"{outer}." for outer in atoms[:at]), int(atom), ".".join(atoms[at + 1 :])
    return None


def _alias(use: Use) -> str:
    return traces.alias(use.views)


def _is_fresh(tensor: TensorProto) -> bool:
    """Whether it is all zeros or all ones, as biases, scales and adapters start out."""
    return not is_bulky(tensor) and set(numpy_helper.to_array(tensor).ravel().tolist()) in ({0}, {1})
