"""Short digests that tell whether two weights hold the same values, without reading or sending them whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

from engine.formats.tensors import all_tensors, reference
from engine.ir.types import FLOATS

WeightBytes = Callable[[TensorProto], memoryview | None]
_SAMPLES_PER_AXIS = 16
_DIGITS = 16


def stored_values(tensor: TensorProto, read: WeightBytes) -> NDArray[Any] | None:
    """None if they are external, and not at hand."""
    if not reference(tensor):
        return numpy_helper.to_array(tensor)
    if (data := read(tensor)) is None:
        return None
    return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)


@dataclass
class Fingerprints:
    read: WeightBytes
    given: Mapping[str, str]
    """Those that a client took of the external data that it did not send."""

    def of(self, tensor: TensorProto) -> str | None:
        """A digest of evenly spaced elements, then one of their transpose. None without the values."""
        if (values := stored_values(tensor, self.read)) is None:
            return self.given.get(_place(tensor))
        sample = values[tuple(slice(None, None, size // _SAMPLES_PER_AXIS + 1) for size in values.shape)]
        return "".join(sha256(form.tobytes()).hexdigest()[:_DIGITS] for form in (sample, sample.T))

    def hint(self, tensor: TensorProto) -> object:
        """Equal for a matrix and its transpose. It reads one element, where `of` reads from many pages of a file."""
        if (values := stored_values(tensor, self.read)) is None:
            return frozenset({digests := self.of(tensor) or "", transposed(digests)})
        return values.flat[:1].tobytes()


def transposed(fingerprint: str) -> str:
    """That of the transposed matrix."""
    return fingerprint[_DIGITS:] + fingerprint[:_DIGITS]


def take_fingerprints(model: ModelProto, read: WeightBytes) -> dict[str, str]:
    """For a request that sends the model without its external data."""
    local = Fingerprints(read, {})
    external = [tensor for tensor in all_tensors(model) if tensor.data_type in FLOATS and reference(tensor)]
    return {_place(tensor): digest for tensor in external if (digest := local.of(tensor))}


def _place(tensor: TensorProto) -> str:
    return "{location}:{offset}".format_map({"offset": 0} | reference(tensor))
