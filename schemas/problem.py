"""Errors on the wire: RFC 9457."""

from pydantic import ConfigDict

from schemas.base import Message


class Problem(Message):
    """An error. Further members name the nodes, tensors or fields at fault."""

    model_config = ConfigDict(extra="allow")

    title: str
    status: int
    code: str
    """Stable, for programs to act on."""
    detail: str
    """What is wrong, and what to do."""
