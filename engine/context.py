"""What one request may use, and where its time went."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from onnx import TensorProto

from engine.limits import Limits


@dataclass
class Context:
    limits: Limits = field(default_factory=Limits)
    backends: Mapping[str, Any] = field(default_factory=dict)
    """The attached workers, by name."""
    weight_bytes: Callable[[TensorProto], memoryview | None] = field(default_factory=lambda: lambda _: None)
    """The bytes of an initializer that was set aside, if they are at hand."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds spent in each stage."""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.timings[name] = self.timings.get(name, 0.0) + perf_counter() - start
