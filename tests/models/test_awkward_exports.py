"""The exports in tests/cases/exports: adapters on quantized bases, training mode, tied weights, second order."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from engine.errors import Refused
from tests.models.samples import Sample
from tests.support.gradients import STRATEGIES, assert_close, assert_valid, autodiff, run, run_pair

FOLDER = Path(__file__).parents[1] / "cases/exports"
APART = ("llama_lora_dynint8", "llama_lora_freshinit", "train_bn_dropout_legacy", "train_dropout_dynamo")
PLAIN = sorted(path.stem for path in FOLDER.glob("*.onnx") if path.stem not in APART)

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def load(name):
    return onnx.load(FOLDER / f"{name}.onnx"), Sample.load(FOLDER / f"{name}.npz")


def with_weights_bound(reply):
    """The backward graph with the weights as initializers: ONNX Runtime takes no 4-bit array as an input."""
    backward, info = reply["bwdGraph"], reply["bwdGraphInfo"]
    weights = {tensor.name: tensor for tensor in reply["fwdGraph"].graph.initializer}
    for position in reversed(range(len(backward.graph.input))):
        if (name := backward.graph.input[position].name) in weights:
            backward.graph.initializer.append(weights[name])
            del backward.graph.input[position], info["expectedInputs"][position]
    return reply


def gradients_of(model, sample, **options):
    reply = autodiff(model, gradsRequired=list(sample.gradients), gradsProvided=list(sample.seeds), **options)
    assert_valid(reply["fwdGraph"])
    assert_valid(reply["bwdGraph"])
    # The runtime's optimizer would quantize the activations of a DequantizeLinear model too.
    optimize = not any(node.op_type == "DequantizeLinear" for node in model.graph.node)
    return run_pair(with_weights_bound(reply), sample.inputs, sample.seeds, optimize=optimize)[1]


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("strategy", ["SafeAddFwdOutputs", "RecomputeAllNonInputs"])
def test_gradients_are_pytorchs(name, strategy):
    model, sample = load(name)
    errors = sample.errors(gradients_of(model, sample, stitchStrategy=strategy))
    assert max(errors.values()) < (10 if name.endswith("fp16") else 1)


@pytest.mark.parametrize("name", ["llama_lora_dq4", "llama_lora_dq8", "llama_lora_nbits4"])
def test_no_dequantized_weight_is_saved_or_stored(name):
    model, sample = load(name)
    reply = autodiff(model, gradsRequired=list(sample.gradients))
    dequantized = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    assert dequantized.isdisjoint(output.name for output in reply["fwdGraph"].graph.output)
    assert reply["fwdGraph"].graph.initializer == model.graph.initializer
    constants = [attribute.t for node in reply["bwdGraph"].graph.node for attribute in node.attribute]
    floats = [t for t in (*constants, *reply["bwdGraph"].graph.initializer) if t.data_type == onnx.TensorProto.FLOAT]
    assert max(np.prod(tensor.dims) for tensor in floats) < 32 * 32


def test_quantized_activations_are_refused_until_straight_through_is_set():
    model, sample = load("llama_lora_dynint8")
    with pytest.raises(Refused, match="straightThrough"):
        gradients_of(model, sample)
    gradients = gradients_of(model, sample, straightThrough=True)
    for name, of_float_model in sample.gradients.items():
        assert np.linalg.norm(gradients[name] - of_float_model) < 0.15 * np.linalg.norm(of_float_model)


def test_adapters_that_start_at_zero():
    model, sample = load("llama_lora_freshinit")
    assert_close(gradients_of(model, sample), sample.gradients, 1e-6)


def test_the_gradient_of_an_activation():
    model, sample = load("resnet_dynamo")
    with np.load(FOLDER / "resnet_dynamo.activation.npz") as stored:
        sample = Sample(sample.inputs, sample.seeds, {str(stored["name"]): stored["grad"]})
    assert max(sample.errors(gradients_of(model, sample)).values()) < 1


def test_training_on_forces_differentiates_twice():
    model, sample = load("energy_scatter_dynamo")
    forces = autodiff(model, gradsRequired=["pos"], include=["jointGraph"])["jointGraph"]
    inputs = sample.inputs | {"Gradient___out": np.ones(1, np.float32)}
    with np.load(FOLDER / "energy_scatter_dynamo.second.npz") as stored:
        assert_close(run(forces, inputs), {"Gradient___pos": stored["dEdpos"]}, 1e-5)
        seed = 2 * (stored["dEdpos"] - stored["target"]) / stored["target"].size
    expected = Sample.load(FOLDER / "energy_scatter_dynamo.second.npz").gradients
    second = Sample(inputs, {"Gradient___pos": seed.astype(np.float32)}, expected)
    assert max(second.errors(gradients_of(forces, second, allowUnused=True)).values()) < 1


@each_strategy
def test_dropout_uses_the_mask_that_the_forward_run_drew(strategy):
    model, sample = load("train_dropout_dynamo")
    reply = autodiff(model, gradsRequired=["0.bias"], stitchStrategy=strategy)
    outputs, gradients = run_pair(reply, sample.inputs, sample.seeds)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    gain = outputs["out"] / (sample.inputs["x"] @ weights["0.weight"].T + weights["0.bias"])
    assert 0 < np.count_nonzero(gain) < gain.size
    assert_close(gradients, {"0.bias": (gain * sample.seeds["out"]).sum(0)}, 1e-4)


@each_strategy
def test_batch_norm_under_dropout(strategy):
    """The model is homogeneous in the normalization's scale and bias together, whatever the mask."""
    model, sample = load("train_bn_dropout_legacy")
    reply = autodiff(model, gradsRequired=["1.weight", "1.bias", "5.weight"], stitchStrategy=strategy)
    outputs, gradients = run_pair(reply, sample.inputs, sample.seeds)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    along = {name: np.sum(gradient * weights[name]) for name, gradient in gradients.items()}
    expected = np.sum((outputs["out"] - weights["5.bias"]) * sample.seeds["out"])
    assert along["1.weight"] + along["1.bias"] == pytest.approx(expected, abs=1e-4)
    assert along["5.weight"] == pytest.approx(expected, abs=1e-4)
