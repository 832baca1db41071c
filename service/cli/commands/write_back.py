from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from engine.errors import Refused, Unreadable, quoted
from service.cli import flags
from service.cli.terminal import print_json, printable, warn


def command(
    model: flags.Model,
    state: Annotated[
        Path, Argument(metavar="STATE", help="An .npz of the step's state, by input name.", show_default=False)
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The model to write.")],
    adapter_out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the adapters as an .onnx_adapter file. --out is then the model it feeds."),
    ] = None,
    loss_graph: Annotated[
        list[Path] | None, Option(metavar="FILE", help="As in train-step. A head that it holds joins the model.")
    ] = None,
    keep_training_mode: Annotated[
        bool, Option("--keep-training-mode", help="Leave BatchNormalization and Dropout as they are, to train on.")
    ] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Put trained weights into the model that a training step was made from.

    Adapters are merged into float weights, and stay beside quantized or tied ones.
    BatchNormalization and Dropout are switched to inference. Where the step trained copies of a merged
    weight, the model gets the same copies. The optimizer's own state is passed over.

    \b
    Example, after numpy.savez("state.npz", **state):
      gradstitch write-back model.onnx state.npz --out tuned.onnx
    """
    from engine.context import Context
    from engine.formats.adapter_file import write_adapter_file
    from engine.formats.atomic import replace_together
    from engine.formats.files import ModelFile
    from engine.formats.folder import Folder
    from engine.formats.written import Written
    from engine.training.write_back import doubt_origin, write_back
    from service.settings import Settings

    values = _read_state(state)
    if out.is_dir():
        raise Refused("would_overwrite_file", f"{out} is a folder. Give --out a file, such as {out / 'tuned.onnx'}.")
    if out.exists() and out.samefile(state):
        raise Refused("would_overwrite_input", f"Writing {out} would overwrite the state. Choose another --out.")
    if adapter_out and (adapter_out.suffix != ".onnx_adapter" or adapter_out.is_dir()):
        raise Refused("invalid_argument", f"--adapter-out takes a file that ends in .onnx_adapter, not {adapter_out}.")
    if adapter_out and adapter_out.resolve() in {path.resolve() for path in (model, state, out)}:
        raise Refused("would_overwrite_input", f"{adapter_out} is in use already. Choose another --adapter-out.")
    if any(out.exists() and out.samefile(path) for path in loss_graph or ()):
        raise Refused("would_overwrite_input", f"Writing {out} would overwrite the loss graph. Choose another --out.")
    source = ModelFile(model)
    doubts = doubt_origin(source.model, values, source.data)
    tuned = write_back(
        source.model,
        values,
        Context(Settings.from_environment().limits, weight_bytes=source.data),
        [flags.whole_model(path) for path in loss_graph or ()],
        keep_training_mode=keep_training_mode,
        adapters_as_inputs=adapter_out is not None,
        store=source.store,
    )
    folder = Folder(out.parent, source)
    folder.write_model(out.name, Written(tuned.model), repack=tuned.has_merged)
    if adapter_out:
        replace_together(adapter_out.parent, {adapter_out.name: partial(write_adapter_file, tuned.adapters)})
    warn(warnings := doubts + folder.warnings)
    if as_json:
        print_json({"written": [*tuned.written, *tuned.adapters], "warnings": warnings})
    else:
        changes = f", with new values for {quoted(tuned.written, most=3)}" if tuned.written else ""
        adapters = f" Its {len(tuned.adapters) // 2} adapters are in {adapter_out}." if adapter_out else ""
        print(printable(f"Wrote {out}{changes}.{adapters}"))


def _read_state(path: Path) -> dict[str, Any]:
    from numpy import ndarray
    from numpy.lib.npyio import NpzFile

    with path.open("rb") as file:
        try:
            with NpzFile(file, allow_pickle=False) as archive:
                names = set(archive.files)
                values = {name: archive[name] for name in archive.files if not _is_moment(name, names)}
        except Exception as error:  # The errors of zipfile, its decompressors and numpy have no base class in common.
            raise Unreadable("unreadable_state", f"{path} is not an .npz file of arrays: {error}.") from None
    if others := [name for name, value in values.items() if not isinstance(value, ndarray)]:
        raise Unreadable("unreadable_state", f"{path} is not an .npz file of arrays: it holds {quoted(others)}.")
    return values


def _is_moment(name: str, names: set[str]) -> bool:
    """AdamW's are two thirds of its state, and no part of the model."""
    weight, _, suffix = name.rpartition(".")
    return suffix in ("exp_avg", "exp_avg_sq") and {weight, f"{weight}.exp_avg", f"{weight}.exp_avg_sq"} <= names
