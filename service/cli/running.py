"""Running a job on a model file, here or on a service, and writing what it returns."""

import traceback
from pathlib import Path
from typing import Any

from typer import Exit

from engine.errors import GradstitchError
from engine.formats.files import ModelFile
from engine.formats.folder import Folder
from engine.formats.reply_files import reply_files
from engine.formats.written import Written
from schemas.base import Message
from service.cli.terminal import note, progress, warn
from service.jobs import Job, new_context, with_graphs_as_json
from service.problems import InternalError
from service.settings import Settings
from service.validation import validate


class Result:
    def __init__(self, job: Job, reply: dict[str, Any], source: ModelFile, options: Message) -> None:
        self.reply = reply
        """As the engine gives it, wherever it ran: graphs are `Written`."""
        self._command = job.command
        self._source = source
        self._copy_data_files = getattr(options, "weights", "keep") == "keep"
        self._files, rest = reply_files(reply)
        self.info = with_graphs_as_json(rest, source.store)
        """The reply without its graphs. Called graphs' gradients stay, so that they can be passed back."""

    def write(self, out: Path) -> list[Path]:
        """Write the reply's files, and `info.json`."""
        for content in self._files.values():
            if isinstance(content, Written):
                self._source.unload_weights(content.proto)
        folder = Folder(out, self._source, copy_data_files=self._copy_data_files)
        with progress(f"Writing into {out}"):
            written = folder.write_reply(self._command, self._files, self.info)
        warn(folder.warnings)
        return written

    def exit_unless_verified(self) -> None:
        """A check that was asked for and proved nothing must not pass for one that did."""
        if (verification := self.reply.get("verification")) and not verification["passed"]:
            raise Exit(1)


def run(job: Job, model: Path, fields: dict[str, Any], url: str | None, retries: int) -> Result:
    """`fields` is the JSON request less its graph. The reply's warnings are printed."""
    options = validate(job.options, fields)
    with progress(f"Reading {model.name}") as say:
        source = ModelFile(model)
        if wanted := job.weights_read(options):
            source.load_weights(wanted)
        say(f"Working on {model.name}")
        if url:
            from engine.weights.fingerprints import take_fingerprints
            from service.cli.remote import run_remotely

            if "fingerprints" in job.options.model_fields and (digests := take_fingerprints(source.model, source.data)):
                fields = fields | {"fingerprints": digests}
            reply = run_remotely(job, source.model, fields, url, retries, say)
        else:
            reply = _run_here(job, source, options)
    warn(reply.get("warnings", []))
    return Result(job, reply, source, options)


def _run_here(job: Job, source: ModelFile, options: Message) -> dict[str, Any]:
    context = new_context(Settings.from_environment(), source.data)
    try:
        return job.run([source.model], options, context)
    except GradstitchError:
        raise
    except Exception:
        for line in traceback.format_exc().splitlines():
            note(line)
        raise InternalError("internal_error", "gradstitch failed on this model, which is a bug.") from None
