"""ONNX's textual syntax, which cannot hold every model."""

from collections.abc import Iterable
from copy import copy
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from engine.errors import Refused, Unreadable, quoted
from engine.formats.binary_form import too_deep

_REMARKS = frozenset({"doc_string", "metadata_props", "denotation"})
_MOST_CONTEXT = 160


def read(text: str) -> ModelProto:
    try:
        return onnx.parser.parse_model(text.removeprefix("\ufeff"))
    except DecodeError:
        raise too_deep() from None
    except onnx.parser.ParseError as error:
        # The parser quotes the line at fault, which may be the whole model.
        lines = error.args[0].decode(errors="replace").splitlines()
        cause = " ".join(line[:_MOST_CONTEXT].strip() for line in [*lines[:-1][:2], *lines[-1:]])
        raise Unreadable("unreadable_graph", f"The graph is not in ONNX's textual syntax: {cause}") from None


def write(model: ModelProto) -> str:
    """The printer drops what it has no syntax for without a word, so the text is read back and compared."""
    model = copy(model)
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        _unname_values(nodes)
    try:
        text = onnx.printer.to_text(model)
        lost = _first_difference(model, onnx.parser.parse_model(text))
    except (onnx.parser.ParseError, DecodeError, ValueError, TypeError, KeyError):
        lost = "a tensor of a packed or complex type, a string that is not text, or an unusual operator name"
    if lost:
        raise Refused(
            "format_cannot_hold_model",
            f"The format `text` cannot hold part of this model: {lost}. Use the form `json` or `onnx`.",
        )
    return text


def _unname_values(nodes: Iterable[NodeProto]) -> None:
    """The name of an attribute's tensor means nothing, and the parser fails on one that needs quotes."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            attribute.t.ClearField("name")
        elif attribute.HasField("g"):
            _unname_values(attribute.g.node)


def _first_difference(ours: Message, theirs: Message) -> str | None:
    if ours == theirs:
        return None
    if isinstance(ours, TensorProto) and isinstance(theirs, TensorProto):
        return None if _comparable(ours) == _comparable(theirs) else quoted([ours.name])
    for field, value in ours.ListFields():
        if field.name in _REMARKS:
            continue
        other = getattr(theirs, field.name)
        values, others = (value, other) if field.is_repeated else ([value], [other])
        if len(values) != len(others):
            return field.name
        for a, b in zip(values, others):
            if field.message_type is None:
                if repr(a) != repr(b):
                    return field.name
            elif inner := _first_difference(a, b):
                return f"{field.name}.{inner}"
    return None


def _comparable(tensor: TensorProto) -> tuple[Any, ...]:
    """The parser stores values in typed fields, and all NaNs as one."""
    described = tensor.name, tensor.data_type, list(tensor.dims)
    if tensor.data_location == TensorProto.EXTERNAL or tensor.data_type == TensorProto.STRING:
        return *described, list(tensor.external_data), list(tensor.string_data)
    values = numpy_helper.to_array(tensor).ravel()
    is_nan = values != values
    return *described, is_nan.tobytes(), values[~is_nan].tobytes()
