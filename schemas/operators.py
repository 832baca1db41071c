"""The reply of GET /ops."""

from typing import Literal

from schemas.base import Message

Status = Literal["differentiable", "straightThrough", "noGradient", "refused"]


class Operator(Message):
    op: str
    """`OpType`, or `domain::OpType` outside the default domain."""
    status: Status
    """`straightThrough`: refused unless that option is set. `noGradient`: a path ends there, as it does at an index.
    `refused`: a path that would cross it is an error."""
    inputs: list[str] = []
    """The inputs that get a gradient, by ONNX's names for them."""
    reason: str | None = None
    """Why there is no gradient, or why it is refused."""


class Operators(Message):
    opset: int
    """The newest opset that the service reads."""
    ops: list[Operator]
