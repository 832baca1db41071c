"""Checking a message against its schema, with errors that name every field at fault and echo none."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from engine.errors import Refused

M = TypeVar("M", bound=BaseModel)

_MOST_FAULTS = 20


def validate(schema: type[M], data: Any, within: Sequence[str] = ()) -> M:
    """`within` is the path to the data in its request."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)[:_MOST_FAULTS]
    fields = [".".join(str(step)[:80] for step in (*within, *fault["loc"])) for fault in faults]
    causes = [f"{field or 'request'}: {_cause(schema, fault)}" for field, fault in zip(fields, faults)]
    raise Refused("invalid_request", " ".join(causes), fields=fields)


def _cause(schema: type[BaseModel], fault: ErrorDetails) -> str:
    if fault["type"] != "extra_forbidden":
        return f"{fault['msg'][:300].rstrip('.')}."
    *path, unknown = fault["loc"]
    known = _fields([schema])
    for step in path:
        # Other steps are list positions, dictionary keys and the names of a union's members.
        if isinstance(step, str) and step in known:
            known = _fields([known[step]])
    nearest = difflib.get_close_matches(str(unknown)[:80], known, n=1, cutoff=0.5)
    if nearest:
        return f"Unknown field. Did you mean {nearest[0]!r}?"
    return f"Unknown field. The known ones are {', '.join(known)}."


def _fields(annotations: Sequence[Any]) -> dict[str, Any]:
    return {
        field.alias or name: field.annotation
        for schema in _schemas(annotations)
        for name, field in schema.model_fields.items()
    }


def _schemas(annotations: Sequence[Any]) -> Iterator[type[BaseModel]]:
    for annotation in annotations:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
        yield from _schemas(get_args(annotation))
