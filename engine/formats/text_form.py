"""ONNX's textual syntax."""

import onnx
from onnx import ModelProto

from engine.errors import Unreadable


def read(text: str) -> ModelProto:
    try:
        return onnx.parser.parse_model(text.removeprefix("\ufeff"))
    except onnx.parser.ParseError as error:
        raise Unreadable("unreadable_graph", f"The graph is not in ONNX's textual syntax: {error}") from None


def write(model: ModelProto) -> str:
    return onnx.printer.to_text(model)
