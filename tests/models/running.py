"""Runs a reply's graphs on stock ONNX Runtime, the way a user would. The benchmarks share it."""

from collections.abc import Callable
from typing import Any

import onnx
import onnxruntime
from onnx import numpy_helper

from tests.models.samples import Arrays

STRATEGIES = ("RecomputeMinimal", "RecomputeAllNonInputs", "AddFwdOutputs", "SafeAddFwdOutputs")


def session_options(threads: int = 1) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return options


class Session:
    """Arrays in and out by name. Arrays that the graph does not take are ignored."""

    def __init__(self, model: onnx.ModelProto, options: onnxruntime.SessionOptions) -> None:
        self.runtime = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self.inputs = [value.name for value in self.runtime.get_inputs()]
        self.outputs = [value.name for value in self.runtime.get_outputs()]
        self.into: Arrays = {}
        """Arrays that outputs are written to."""

    def __call__(self, arrays: Arrays) -> Arrays:
        if not self.into:
            return dict(zip(self.outputs, self.runtime.run(None, {name: arrays[name] for name in self.inputs})))
        binding = self.runtime.io_binding()
        for name in self.inputs:
            binding.bind_cpu_input(name, arrays[name])
        for name in self.outputs:
            if name in self.into:
                binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(self.into[name]))
            else:
                binding.bind_output(name)
        self.runtime.run_with_iobinding(binding)
        return {name: value.numpy() for name, value in zip(self.outputs, binding.get_outputs())}


class Pair:
    """The forward graph, then the backward graph, connected by position as `bwdGraphInfo` says."""

    def __init__(
        self, reply: dict[str, Any], options: Callable[[], onnxruntime.SessionOptions] = session_options
    ) -> None:
        self.info = reply["bwdGraphInfo"]
        self.forward = Session(reply["fwdGraph"], options())
        self.backward = Session(reply["bwdGraph"], options())
        self.weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in reply["fwdGraph"].graph.initializer}

    def __call__(self, inputs: Arrays, seeds: Arrays) -> Arrays:
        sources = {"Fwd": self.weights | inputs | self.forward(inputs), "FwdGrad": seeds}
        values = [sources[entry["type"]][entry["fwdId"]] for entry in self.info["expectedInputs"]]
        gradients = self.backward(dict(zip(self.backward.inputs, values, strict=True))).values()
        return dict(zip([entry["fwdId"] for entry in self.info["expectedOutputs"]], gradients, strict=True))
