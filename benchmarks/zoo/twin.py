"""The PyTorch side of an export: which parameter each ONNX weight came from, and its gradient.

Exporters rename and transpose weights, so they are matched by value.
"""

from collections.abc import Callable

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from benchmarks.zoo import Export
from benchmarks.zoo.architecture import Architecture, Positional
from benchmarks.zoo.exporting import build
from tests.models.samples import Arrays, Sample

View = Callable[[np.ndarray], np.ndarray]
VIEWS: tuple[View, ...] = (np.asarray, np.transpose)


class Twin:
    def __init__(self, architecture: Architecture, model: onnx.ModelProto) -> None:
        self.architecture = architecture
        self.module = Positional(architecture)
        self.output = model.graph.output[0].name
        self.initializers = {
            tensor.name: numpy_helper.to_array(tensor)
            for tensor in model.graph.initializer
            if tensor.data_type == onnx.TensorProto.FLOAT
        }
        self._fold_batch_norms()
        self.origins = {
            name: (weight, view)
            for weight in self.module.parameters()
            for view in VIEWS[: 2 if weight.ndim == 2 else 1]
            for name in self._initializers_equal_to(view(weight.detach().numpy()))
        }

    @classmethod
    def of(cls, export: Export) -> "Twin":
        return cls(build(export.name, export.size), export.model())

    def sample(self, **dims: int) -> Sample:
        inputs = self.architecture.draw_inputs(**dims)
        floats = {name: value.requires_grad_() for name, value in inputs.items() if value.is_floating_point()}
        self.module.zero_grad()
        output = self.module(*inputs.values())
        seed = torch.randn(output.shape)
        output.backward(seed)
        return Sample(
            {name: value.detach().numpy() for name, value in inputs.items()},
            {self.output: seed.numpy()},
            {name: value.grad.numpy() for name, value in floats.items()} | self._weight_gradients(),
        )

    def unmatched(self) -> list[str]:
        """Parameters that took part in the last sample but that the exporter folded into something else."""
        matched = {id(weight) for weight, _ in self.origins.values()}
        parameters = self.module.named_parameters()
        return [name for name, weight in parameters if weight.grad is not None and id(weight) not in matched]

    def _weight_gradients(self) -> Arrays:
        return {
            name: view(weight.grad.numpy()).reshape(self.initializers[name].shape).copy()
            for name, (weight, view) in self.origins.items()
            if weight.grad is not None
        }

    def _initializers_equal_to(self, value: np.ndarray) -> list[str]:
        # Folding rounds differently here and in the exporter. The corner rules most tensors out cheaply.
        close = {"rtol": 1e-5, "atol": 1e-6}
        return [
            name
            for name, other in self.initializers.items()
            if other.squeeze().shape == value.squeeze().shape
            and abs(other.flat[-1] - value.flat[-1]) < 1e-4
            and np.allclose(other.squeeze(), value.squeeze(), **close)
        ]

    def _fold_batch_norms(self) -> None:
        """Fold a BatchNorm into its convolution wherever the exporter did, so both sides do the same work."""
        for conv, norm in self._normalized_convolutions():
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            if self._initializers_equal_to(weight.detach().numpy()):
                conv.weight, conv.bias = weight, bias.requires_grad_()
                norm.forward = lambda x: x

    @torch.no_grad()
    def _normalized_convolutions(self) -> list[tuple[nn.Module, nn.Module]]:
        producers: dict[Tensor, nn.Module] = {}
        pairs = []

        def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
                producers[output] = module
            elif isinstance(module, nn.modules.batchnorm._BatchNorm) and inputs[0] in producers:
                pairs.append((producers[inputs[0]], module))

        with nn.modules.module.register_module_forward_hook(watch):
            self.module(*self.architecture.draw_inputs().values())
        return pairs
