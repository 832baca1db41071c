"""What one request may use, and where its time went."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from engine.limits import Limits


@dataclass
class Context:
    limits: Limits = field(default_factory=Limits)
    backends: Mapping[str, Any] = field(default_factory=dict)
    """The attached workers, by name."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds spent in each stage."""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.timings[name] = self.timings.get(name, 0.0) + perf_counter() - start
