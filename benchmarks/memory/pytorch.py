"""What PyTorch saves for the backward pass, eagerly and after its min-cut partitioner."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from benchmarks.zoo import CACHE, Export

if TYPE_CHECKING:
    from torch import Tensor


def saved_by_pytorch(export: Export) -> dict[str, int]:
    """Bytes under `eager` and `min-cut`. PyTorch is imported only if they are not cached."""
    path = CACHE / f"{export.name}-{export.size}-saved.json"
    if not path.exists():
        path.write_text(json.dumps(_measure(export)))
    return json.loads(path.read_text())


def _measure(export: Export) -> dict[str, int]:
    import torch

    from benchmarks.zoo.twin import Twin

    torch.set_num_threads(1)
    torch.compiler.reset()
    twin = Twin.of(export)  # Its BatchNorms are folded, as the export's are.
    inputs = list(twin.architecture.draw_inputs().values())
    given = [*inputs, *twin.module.parameters(), *twin.module.buffers()]
    left_out = {tensor.untyped_storage().data_ptr() for tensor in given}

    def saved_bytes(module: Callable[..., "Tensor"]) -> int:
        storages = {}

        def note(tensor: "Tensor") -> "Tensor":
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            module(*inputs)
        return sum(storage.nbytes() for address, storage in storages.items() if address not in left_out)

    compiled = torch.compile(twin.module, backend="aot_eager_decomp_partition")
    return {"eager": saved_bytes(twin.module), "min-cut": saved_bytes(compiled)}
