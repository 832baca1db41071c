"""The numerical check of a compiled gradient."""

from typing import Any, Literal

from schemas.base import Message


class Verify(Message):
    backend: str = "simulator"
    inputs: dict[str, Any] = {}
    """Forward inputs to check at. The rest are generated."""


class Verification(Message):
    passed: bool
    status: Literal["passed", "inconclusive", "failed"]
