"""Graphs, and the record that connects a backward graph to its forward graph."""

from typing import Any, Literal

from schemas.base import Message

GraphFormat = Literal["json", "onnx", "text"]


class WireGraph(Message):
    """An ONNX model."""

    format: GraphFormat
    data: dict[str, Any] | str
    """`json`: ONNX's JSON form, as an object. `onnx`: the binary file in base64. `text`: ONNX's syntax."""


class ExpectedConnection(Message):
    """What one input or output of a backward graph stands for."""

    fwd_id: str
    """A tensor of the forward graph."""
    type: Literal["Fwd", "FwdGrad"]
    """`Fwd`: that tensor's value. `FwdGrad`: its gradient."""


class BwdGraphInfo(Message):
    """Entry i describes input or output i of the backward graph: position is the contract."""

    bwd_graph_id: str = ""
    expected_inputs: list[ExpectedConnection]
    expected_outputs: list[ExpectedConnection]


class CalledGraphGradInfo(BwdGraphInfo):
    """The gradient of a called graph or a custom operator."""

    bwd_graph: WireGraph | None = None
    """The backward graph. Without it, `bwdGraphId` names a function of the forward model."""
