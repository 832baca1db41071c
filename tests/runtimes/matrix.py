"""Judges what a runtime makes of a subject's gradient, as a pair of graphs, a joint graph and a training step."""

from functools import cache, cached_property

import numpy as np
from onnx import numpy_helper

from engine.errors import Refused
from tests.runtimes.host import as_array
from tests.runtimes.runtime import RunFailed
from tests.support.gradients import autodiff, run
from tests.training.runs import compile_step

FORMS = ("pair", "joint", "step")
PROMISED = {
    "onnx": ("onnxruntime", "web", "openvino", "tract"),
    "static": ("onnxruntime", "web", "openvino", "tract", "mnn"),
    "onnxruntime": ("onnxruntime",),
}
RIGHT = "right"
NOT_JUDGED = "not judged"
"""The runtime refuses the forward model or gets it wrong, or the subject has no such form."""
OPEN_SIZES = "no fixed sizes"
"""`static` refuses the forward model itself: it lacks a rank, gives a sequence, or has a size that depends on data."""

# After one step, the first moment is half the gradient g, and a weight has moved by g / (|g| + 1).
OPTIMIZER = {"type": "adamw", "learningRate": 1, "beta1": 0.5, "epsilon": 1, "weightDecay": 0, "maxGradNorm": 1e30}


class Wrong(Exception):
    pass


class Trial:
    """One subject, compiled for one target."""

    def __init__(self, subject, target):
        self.subject, self.sample, self.target = subject, subject.sample, target
        self.forward_is_right = cache(self._forward_is_right)

    def verdict(self, runtime, form):
        """RIGHT, NOT_JUDGED, OPEN_SIZES, or what happened, starting with `wrong` or `refused`."""
        if not self.forward_is_right(runtime) or (form == "step" and not self._can_step()):
            return NOT_JUDGED
        try:
            getattr(self, f"_{form}")(runtime)
        except Wrong as error:
            return f"wrong: {error}"
        except RunFailed as error:
            return f"refused: {error}"
        except Refused as error:
            return OPEN_SIZES if self._has_open_sizes(error) else f"refused by gradstitch: {error}"
        return RIGHT

    @cached_property
    def outputs(self):
        return {name: as_array(y) for name, y in run(self.subject.model, self.sample.inputs, optimize=False).items()}

    @cached_property
    def options(self):
        options = self.subject.options | {"target": self.target}
        if self.target == "static":
            inputs = [entry for entry in self.subject.model.graph.input if entry.name in self.sample.inputs]
            options["dims"] = {
                dim.dim_param or f"{entry.name}:{axis}": self.sample.inputs[entry.name].shape[axis]
                for entry in inputs
                for axis, dim in enumerate(entry.type.tensor_type.shape.dim)
                if not dim.HasField("dim_value")
            }
        return options

    @cached_property
    def reply(self):
        request = {"gradsProvided": list(self.sample.seeds), "gradsRequired": list(self.sample.gradients)}
        return autodiff(self.subject.model, **request | self.options, include=["fwdGraph", "bwdGraph", "jointGraph"])

    @cached_property
    def step(self):
        losses = [{"type": "mse", "output": name} for name in self.sample.seeds]
        options = {"mergedWeights": "asIs", "splitWeights": "asIs", "lossScaling": 1} | self.options
        options = {key: value for key, value in options.items() if key not in ("gradsProvided", "gradsRequired")}
        return compile_step(self.subject.model, self._trained, losses, OPTIMIZER, **options)

    @cached_property
    def _trained(self):
        """The weights, or for a model that has none, its inputs of fixed shape."""
        shapes = {entry.name: entry.type.tensor_type for entry in self.subject.model.graph.input}
        return self.sample.weights or [
            name
            for name in self.sample.gradients
            if shapes[name].HasField("shape") and all(dim.HasField("dim_value") for dim in shapes[name].shape.dim)
        ]

    def _can_step(self):
        """The loss is a mean of squares, which must be finite, and precise enough to stand for the seeds."""
        outputs = [self.outputs.get(name) for name in self.sample.seeds]
        finite = all(np.isfinite(gradient).all() for gradient in self.sample.gradients.values())
        return self._trained and finite and all(y is not None and y.size and np.abs(y).max() < 1e3 for y in outputs)

    def _has_open_sizes(self, error):
        """Only a subject that is meant to have them, and only if the error names a part of its forward model."""
        graph = self.subject.model.graph
        own = {*(entry.name for entry in graph.input), *(name for node in graph.node for name in node.output)}
        blamed = {fault["name"].partition("/")[0] for fault in error.facts.get("nodes", ()) if isinstance(fault, dict)}
        return self.target == "static" and self.subject.may_be_open and not own.isdisjoint(blamed)

    def _forward_is_right(self, runtime):
        try:
            self._compare(runtime(self.subject.model, self.sample.inputs), self.outputs)
        except (RunFailed, Wrong):
            return False
        return True

    def _pair(self, runtime):
        forward, backward, info = (self.reply[part] for part in ("fwdGraph", "bwdGraph", "bwdGraphInfo"))
        outputs = runtime(forward, self.sample.inputs)
        self._compare(outputs, self.outputs)
        values = {tensor.name: numpy_helper.to_array(tensor) for tensor in forward.graph.initializer}
        sources = {"Fwd": values | self.sample.inputs | outputs, "FwdGrad": self.sample.seeds}
        feeds = {
            declared.name: sources[entry["type"]][entry["fwdId"]]
            for declared, entry in zip(backward.graph.input, info["expectedInputs"], strict=True)
        }
        self._compare_gradients(list(runtime(backward, feeds).values()))

    def _joint(self, runtime):
        joint, info = self.reply["jointGraph"], self.reply["bwdGraphInfo"]
        seeds = [self.sample.seeds[entry["fwdId"]] for entry in info["expectedInputs"] if entry["type"] == "FwdGrad"]
        names = [entry.name for entry in joint.graph.input[len(joint.graph.input) - len(seeds) :]]
        outputs = runtime(joint, self.sample.inputs | dict(zip(names, seeds)))
        self._compare(outputs, self.outputs)
        self._compare_gradients(list(outputs.values())[-len(info["expectedOutputs"]) :])

    def _step(self, runtime):
        step, seeds = self.step, self.sample.seeds
        # With these targets, each loss has its seed for a gradient.
        own = self.outputs | runtime(self.subject.model, self.sample.inputs)
        targets = [np.asarray(own[name].astype(seed.dtype) - seed * (seed.size / 2)) for name, seed in seeds.items()]
        feeds = runtime(step["initGraph"], {}) | self.sample.inputs | dict(zip(step["targetInputs"], targets))
        outputs = runtime(step["stepGraph"], feeds)
        state = {entry["input"]: outputs[entry["output"]] for entry in step["state"]}
        for name in self._trained:
            gradient = 2 * state[f"{name}.exp_avg"]
            self._compare({name: gradient}, {name: self.sample.gradients[name]})
            self._compare(state, {name: feeds[name] - gradient / (np.abs(gradient) + 1)})

    def _compare_gradients(self, gradients):
        names = [entry["fwdId"] for entry in self.reply["bwdGraphInfo"]["expectedOutputs"]]
        self._compare(dict(zip(names, gradients, strict=True)), self.sample.gradients)

    def _compare(self, actual, expected):
        for name, wanted in expected.items():
            if (value := actual[name]).shape != np.shape(wanted):
                raise Wrong(f"{name} has shape {value.shape}, not {np.shape(wanted)}")
            part = self.subject.written.get(name, ...)
            value, wanted = value[part].astype(np.float64), np.asarray(wanted, np.float64)[part]
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=self.subject.floor)
            if not np.allclose(value, wanted, rtol=0, atol=self.subject.tolerance * scale, equal_nan=True):
                raise Wrong(f"{name} is off by {np.abs(value - wanted).max():.2g}, at a scale of {scale:.2g}")
