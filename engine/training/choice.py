"""Works out which weights a request trains, and refuses to guess where the exporter merged or split them."""

from collections.abc import Mapping
from dataclasses import dataclass

from engine.errors import Refused, quoted
from engine.inspect.merged import Merges, Part
from engine.inspect.origins import Origins, matches
from engine.inspect.split import WeightBytes, compared_splits, recorded_splits
from engine.inspect.weights import describe_merged, describe_split, other_names
from engine.ir.graph import Graph
from engine.inspect.separate import plan_copies
from engine.training.statistics import running_statistics
from schemas.training import TrainStepOptions


@dataclass
class Choice:
    trained: list[str]
    copies: list[dict[str, Part]]
    """The merged weights to separate first."""
    warnings: list[str]


def choose_weights(graph: Graph, trainable: list[str], options: TrainStepOptions, read: WeightBytes) -> Choice:
    """`trainable` are the weights that patterns range over."""
    origins = Origins(graph)
    plans = plan_copies(Merges(origins))
    known_as = {weight: [weight, *names] for weight, names in other_names(graph).items()}
    if options.merged_weights == "copy":
        known_as = _with_copies(known_as, plans)
    origin = {name: weight for weight, plan in plans.items() for name in plan if name in known_as}
    trained = _selected(graph, options.grads_required, known_as, origin, set(trainable))
    weights = list(dict.fromkeys(origin.get(name, name) for name in trained))

    merged = [weight for weight in dict.fromkeys([*weights, *running_statistics(origins)]) if weight in plans]
    shown, possible = compared_splits(origins, read)
    splits = recorded_splits(origins) | shown
    split = [weight for weight in weights if weight in splits]
    _refuse_unless_chosen(options, merged, split, splits)

    warnings = []
    if suspects := [name for weight in weights if weight in possible for name in (weight, *possible[weight])]:
        warnings.append(
            f"{quoted(dict.fromkeys(suspects))} may be one tied parameter that the exporter split, in which case "
            "training unties it. Their values, which would tell, are not at hand."
        )
    by_pattern = [weight for weight in weights if weight not in options.grads_required]
    if constants := [weight for weight in by_pattern if origins.looks_constant(weight)]:
        warnings.append(f"A pattern chose {quoted(constants)} for training, which looks like a constant.")
    return Choice(trained, [plans[weight] for weight in merged if options.merged_weights == "copy"], warnings)


def _with_copies(known_as: dict[str, list[str]], plans: Mapping[str, dict[str, Part]]) -> dict[str, list[str]]:
    """A pattern for one layer then chooses that layer's copy alone."""
    result = {}
    for weight, names in known_as.items():
        plan = plans.get(weight, {})
        if plan and all(part.names for part in plan.values()):
            result |= {name: [name, *part.names] for name, part in plan.items()}
        else:
            result |= dict.fromkeys(plan or [weight], names)
    return result


def _selected(
    graph: Graph, entries: list[str], known_as: dict[str, list[str]], origin: dict[str, str], trainable: set[str]
) -> list[str]:
    if not entries:
        raise Refused("empty_grads_required", "gradsRequired is empty. Name the weights to train, or give a * pattern.")
    chosen: dict[str, None] = {}
    copies: dict[str, list[str]] = {}
    for name, weight in origin.items():
        copies.setdefault(weight, []).append(name)
    inputs, unknown = set(graph.inputs), []
    for entry in dict.fromkeys(entries):
        if entry in known_as or entry in inputs:
            found = copies.get(entry, [entry])
        elif "*" in entry:
            found = [w for w, names in known_as.items() if origin.get(w, w) in trainable and matches(entry, names)]
        else:
            found = []
        chosen |= dict.fromkeys(found)
        unknown += [] if found else [entry[:200]]
    if unknown:
        detail = f"No weight of the model matches {quoted(unknown)}. /inspect lists them, with their modules."
        raise Refused("unknown_tensor", detail, tensors=unknown[:1000])
    return list(chosen)


def _refuse_unless_chosen(
    options: TrainStepOptions, merged: list[str], split: list[str], splits: Mapping[str, list[str]]
) -> None:
    problems, tensors = [], []
    if merged and options.merged_weights == "refuse":
        advice = 'Set mergedWeights to "copy" to give each its own tensor, or to "asIs" to train them as one.'
        problems += describe_merged(merged), advice
        tensors += merged
    if split and options.split_weights == "refuse":
        problems += describe_split(split, splits), 'Set splitWeights to "asIs" to let them drift apart.'
        tensors += split
    if problems:
        raise Refused("ambiguous_weights", " ".join(problems), tensors=list(dict.fromkeys(tensors))[:1000])
