"""Settings: each field is the environment variable `GRADSTITCH_<NAME>`."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
)

from engine.errors import Refused
from engine.limits import Limits

_PREFIX = "GRADSTITCH_"
_GIB = 1 << 30


def available_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs that this process may use, which in a container is fewer than the host has."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            if quota > 0:
                return min(cpus, math.ceil(quota / period))
    return cpus


class FromEnvironment(BaseModel):
    """pydantic-settings does this too, but importing it would take a third of the command line's start."""

    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)

    @classmethod
    def from_environment(cls) -> Self:
        given = {name: os.environ.get(_PREFIX + name.upper()) for name in cls.model_fields}
        try:
            return cls.model_validate({name: value for name, value in given.items() if value})
        except ValidationError as error:
            faults = [f"{_PREFIX}{str(fault['loc'][0]).upper()}: {fault['msg']}." for fault in error.errors()]
            raise Refused("invalid_setting", " ".join(faults)) from None


class Settings(FromEnvironment):
    token: SecretStr | None = None
    """The bearer token that the service asks for, and that the command line sends."""
    allow_unauthenticated: bool = False
    """Listen beyond loopback with no token."""

    processes: PositiveInt = Field(default_factory=available_cpus)
    max_queue: NonNegativeInt = 64
    max_seconds: PositiveFloat = 300
    max_memory_bytes: PositiveInt = 8 * _GIB
    max_body_bytes: PositiveInt = 3 * _GIB
    max_upload_pause_seconds: PositiveFloat = 60

    max_nodes: PositiveInt = Limits.max_nodes
    max_nesting: PositiveInt = Limits.max_nesting
    max_folded_elements: PositiveInt = Limits.max_folded_elements

    @property
    def limits(self) -> Limits:
        return Limits(
            max_nodes=self.max_nodes,
            max_nesting=self.max_nesting,
            max_folded_elements=self.max_folded_elements,
        )
