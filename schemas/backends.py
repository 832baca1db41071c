"""GET /backends, and a worker's GET /abilities."""

from typing import Literal

from schemas.base import Message


class Abilities(Message):
    driver: Literal["onnxruntime", "popart"]
    version: str
    """Of ONNX Runtime or PopART."""
    device: str
    """An execution provider, `ipu` or `ipu-model`."""
    target: Literal["onnx", "ipu"]
    """The form in which it is sent graphs."""
    memory_bytes: int | None = None
    """The simulated device's memory. A real device enforces its own."""


class BackendStatus(Message):
    name: str
    healthy: bool
    abilities: Abilities | None = None
    detail: str | None = None
    """Why it is not healthy."""


class BackendsReply(Message):
    backends: list[BackendStatus]
