"""What each `target` of a request stands for, a profile to a file."""

from functools import cache
from importlib import import_module

from engine.targets.target import Target


@cache
def target_named(name: str) -> Target:
    """Only the profile that is asked for is loaded, which keeps the command line quick to start."""
    target: Target = import_module(f"{__name__}.{name}").TARGET
    return target
