"""A request's body, JSON or multipart, into options and models."""

import gzip
import io
import zlib
from tempfile import TemporaryFile
from typing import Any

from onnx import ModelProto

from engine.errors import Refused, Unreadable, quoted
from engine.formats import WeightStore, decode
from engine.formats.codec import decode_file, load_json
from engine.formats.large_json import load_with_models
from schemas.base import Message
from schemas.graphs import WireGraph
from service.bodies import Body, Part, is_multipart, mapped, read_parts
from service.jobs import Job
from service.problems import check_body_size
from service.validation import validate

_HOW_TO_SEND = "Send JSON, or a file as multipart: curl -F fwdGraph=@model.onnx -F 'options={...}'"
_CHUNK_BYTES = 1 << 20


def expanded(body: Body, most_bytes: int) -> Body:
    """A body that came compressed with gzip. Like any other, it is kept on disk."""
    with (
        TemporaryFile() as file,
        gzip.GzipFile(fileobj=io.BytesIO(body) if isinstance(body, bytes) else body) as source,
    ):
        try:
            while chunk := source.read(_CHUNK_BYTES):
                check_body_size(file.tell() + len(chunk), most_bytes)
                file.write(chunk)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            detail = "Content-Encoding says that the body is compressed with gzip, but it is not, or is cut short."
            raise Unreadable("unreadable_gzip", detail) from None
        return mapped(file)


def read_request(job: Job, body: Body, content_type: str, store: WeightStore) -> tuple[list[ModelProto], Message]:
    """Whatever is not multipart is read as JSON, since curl labels JSON as a form."""
    if is_multipart(content_type):
        files = _known_parts(job, body, content_type)
        fields = load_json(files.pop("options").content, "`options`") if "options" in files else {}
    else:
        files, fields = {}, load_with_models(body, job.graphs, store) or _read_json(body)

    graphs = {name: fields.pop(name) for name in job.graphs if name in fields}
    if twice := sorted(files.keys() & graphs.keys()):
        raise Refused("invalid_request", f"{quoted(twice)} is both a part and in `options`.", fields=twice)
    if missing := [name for name in job.graphs if name not in files and name not in graphs]:
        given = f" It has {quoted(fields)}." if fields else ""
        detail = f"The request lacks {quoted(missing)}.{given} {_HOW_TO_SEND}"
        raise Refused("invalid_request", detail, fields=missing)
    options = validate(job.options, fields)

    models = [
        decode_file(files[name].content, files[name].filename, store)
        if name in files
        else _model(graphs.pop(name), name, store)
        for name in job.graphs
    ]
    if wanted := job.weights_read(options):
        for model in models:
            store.restore(model, wanted)
    return models, options


def _model(graph: Any, field: str, store: WeightStore) -> ModelProto:
    return graph if isinstance(graph, ModelProto) else decode(validate(WireGraph, graph, within=[field]), store)


def _read_json(body: Body) -> dict[str, Any]:
    try:
        return load_json(memoryview(body), "The body")
    except Unreadable as error:
        raise Unreadable(error.code, f"{error.detail} {_HOW_TO_SEND}") from None


def _known_parts(job: Job, body: Body, content_type: str) -> dict[str, Part]:
    known = [*job.graphs, "options"]
    parts: dict[str, Part] = {}
    for part in read_parts(body, content_type):
        name = part.name
        if name not in known or name in parts:
            detail = f"Unexpected part {quoted([name])}. The parts are {quoted(known)}, once each;"
            raise Refused("invalid_request", f"{detail} other fields go in `options`.", fields=[name[:120]])
        # Forms send the fields that were left blank.
        if part.content or name != "options":
            parts[name] = part
    return parts
