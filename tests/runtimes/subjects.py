"""The models of the matrix, each with gradients that were found without gradstitch."""

import json
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

from tests.models.samples import Sample
from tests.models.test_numerics import CASES as NUMERICS
from tests.models.test_numerics import model_of
from tests.models.test_reports import REPORTS, arrays
from tests.runtimes.traps import TRAPS
from tests.support.cases import VARIANTS, all_cases
from tests.support.gradients import finite_differences, parse, random_seeds, run

TESTS = Path(__file__).parents[1]
EXPORTS = ("models/exports", "cases/exports", "models/shipped", "cases/shipped")
# Their stored gradients are another model's, or are missing.
WITHOUT_ANSWERS = ("llama_lora_dynint8", "llama_lora_freshinit", "train_bn_dropout_legacy", "train_dropout_dynamo")
# ONNX Runtime's optimizer quantizes the activations of the first two.
TOLERANCES = {"llama_lora_dq4": 5e-2, "llama_lora_dq8": 5e-2, "llama_lora_fp16": 2e-2}
# Seven tokens leave the last slot of this cache with whatever the memory held.
WRITTEN = {"genai_qwen2_fp32_window": dict.fromkeys(("present.1.key", "present.1.value"), np.s_[:, :, :7])}


@dataclass
class Subject:
    model: onnx.ModelProto
    sample: Sample
    tolerance: float = 3e-3
    """As a share of a gradient's largest element, or of `floor` if that is larger."""
    floor: float = 0.0
    options: dict = field(default_factory=dict)
    may_be_open: bool = False
    """Whether the model may have sizes that no `dims` can fix."""
    written: dict = field(default_factory=dict)
    """For an output that the model itself fills only in part, the index of that part."""


def _export(path):
    with np.load(path.with_suffix(".npz")) as stored:
        tolerance, options = float(stored.get("tolerance", 3e-3)), json.loads(str(stored.get("options", "{}")))
    sample = Sample.load(path.with_suffix(".npz"))
    floor = 1e-2 * max(np.abs(gradient).max(initial=0) for gradient in sample.gradients.values())
    model, tolerance = onnx.load(path), TOLERANCES.get(path.stem, tolerance)
    gives_sequence = any(entry.type.HasField("sequence_type") for entry in model.graph.output)
    return Subject(model, sample, tolerance, float(floor), options, gives_sequence, WRITTEN.get(path.stem, {}))


def _report(case):
    model = model_of(case)
    sample = Sample(arrays(case["inputs"]), arrays(case["seeds"]), arrays(case["expected"]))
    model = parse(model) if isinstance(model, str) else model
    fed = {entry.name for entry in model.graph.input}
    has_fed_trips = any(node.op_type == "Loop" and node.input[0] in fed for node in model.graph.node)
    return Subject(model, sample, 3e-3, 1e-3, case.get("options", {}), has_fed_trips)


def _by_differences(model, feeds, names):
    seeds = random_seeds(run(model, feeds))
    return Sample(feeds, seeds, finite_differences(model, feeds, seeds, names))


def _with_weights(model, feeds, names):
    """Those inputs as initializers."""
    graph = model.graph
    for entry in [entry for entry in graph.input if entry.name in names]:
        graph.input.remove(entry)
        graph.initializer.append(onnx.numpy_helper.from_array(feeds[entry.name], entry.name))
    return model, {name: array for name, array in feeds.items() if name not in names}


def _rule(case, variant, answers):
    sample = answers()
    if variant == "weights":
        # The running statistics of a BatchNormalization in training mode are measured, not trained.
        weights = case.differentiated[1 : 3 if case.attributes.get("training_mode") else None]
        model, feeds = _with_weights(*case.build("static"), weights)
    else:
        model, feeds = case.build(variant)
    sample = Sample(feeds, sample.seeds, sample.gradients)
    may_be_open = variant in ("run-time", "rankless") or case.op in ("Range", "Unique")
    return Subject(model, sample, case.tolerance, 1.0, {"allowUnused": True, **case.options}, may_be_open)


def trap(text, shapes):
    model, rng = parse(text), np.random.default_rng(0)
    feeds = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    sample = _by_differences(model, feeds, [name for name in feeds if not name.startswith("frozen")])
    model, feeds = _with_weights(model, feeds, [name for name in feeds if name.startswith(("w", "frozen"))])
    return Subject(model, Sample(feeds, sample.seeds, sample.gradients), floor=1.0)


def all_subjects():
    """What loads each subject, by a name such as `export/bert_dynamo` or `rule/layout/Concat-2/dynamic`."""
    paths = [path for folder in EXPORTS for path in sorted((TESTS / folder).glob("*.onnx"))]
    subjects = {
        f"export/{path.stem}": partial(_export, path)
        for path in paths
        if path.stem not in WITHOUT_ANSWERS and path.with_suffix(".npz").exists()
    }
    subjects |= {f"trap/{name}": partial(trap, *given) for name, given in TRAPS.items()}
    subjects |= {f"report/{case['name']}": partial(_report, case) for case in REPORTS}
    subjects |= {f"numerics/{name}": partial(_report, case) for name, case in NUMERICS.items()}
    for name, case in all_cases().items():
        variants = [variant for variant in VARIANTS if variant not in (*case.refuses, *case.skips)]
        variants += ["weights"] * ("static" in variants and len(case.differentiated) > 1)
        answers = cache(lambda case=case: _by_differences(*case.build("static"), case.differentiated))
        subjects |= {f"rule/{name}/{variant}": partial(_rule, case, variant, answers) for variant in variants}
    return subjects
