"""What travels to and from a worker: an .npz file of a JSON `header`, tensors by position, and perhaps a `model`.

The PopART driver reads these too, so this module keeps to Python 3.8 and numpy.
"""

from __future__ import annotations

import json
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from engine.backends.drivers import DriverError

if TYPE_CHECKING:
    from engine.backends.drivers import Arrays

MEDIA_TYPE = "application/x-npz"


def write_packet(file: IO[bytes], header: dict[str, Any], tensors: Arrays, model: bytes = b"") -> None:
    """The header's `tensors` gives each tensor's position, or a list of positions for a sequence."""
    arrays: list[Any] = []

    def add(array: Any) -> int:
        if not isinstance(array, np.ndarray):
            raise DriverError("execution_failed", "Maps and empty optionals cannot travel to or from a worker.")
        arrays.append(array.astype(str) if array.dtype == object else array)
        return len(arrays) - 1

    positions = {name: list(map(add, x)) if isinstance(x, list) else add(x) for name, x in tensors.items()}
    text = json.dumps({**header, "tensors": positions}).encode()
    np.savez(file, *arrays, header=np.frombuffer(text, np.uint8), model=np.frombuffer(model, np.uint8))


class Packet:
    """Each part is read when asked for. Nothing is ever unpickled."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        self._parts = np.load(file, allow_pickle=False)
        self.header: dict[str, Any] = json.loads(self._parts["header"].tobytes())

    def model(self) -> bytes:
        return bytes(self._parts["model"])

    def tensors(self) -> Arrays:
        return {
            name: [self._parts[f"arr_{i}"] for i in at] if isinstance(at, list) else self._parts[f"arr_{at}"]
            for name, at in self.header["tensors"].items()
        }
