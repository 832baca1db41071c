"""What runs a model's bytes on a device.

The Poplar SDK brings Python 3.8, so this package imports nothing of gradstitch and keeps to 3.8.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    Arrays = dict[str, Any]
    """By tensor name: a numpy array, or a list of them for an ONNX sequence."""
    Program = Callable[[Arrays], Arrays]
    """A compiled model, from its inputs to its outputs."""


class DriverError(Exception):
    """`code` is `execution_failed`, `out_of_memory`, `unknown_program` or `backend_unavailable`."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code


class Driver(Protocol):
    abilities: dict[str, Any]

    def load(self, model: bytes, outputs: Sequence[str]) -> Program: ...
