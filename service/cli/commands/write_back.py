from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from engine.errors import Unreadable, quoted
from service.cli import flags
from service.cli.terminal import note, print_json, printable


def command(
    model: flags.Model,
    state: Annotated[
        Path, Argument(metavar="STATE", help="An .npz of the step's state, by input name.", show_default=False)
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The model to write.")],
    as_json: flags.AsJson = False,
) -> None:
    """Put trained weights into the model that a training step was made from.

    Only those weights change. Where the step trained copies of a merged weight, the model gets the same
    copies. The optimizer's own state is passed over.

    \b
    Example, after numpy.savez("state.npz", **state):
      gradstitch write-back model.onnx state.npz --out tuned.onnx
    """
    from zipfile import BadZipFile

    from numpy.lib.npyio import NpzFile

    from engine.formats.files import ModelFile
    from engine.formats.folder import Folder
    from engine.formats.written import Written
    from engine.training.write_back import write_back
    from service.settings import Settings

    try:
        with state.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            values = dict(archive)
    except (BadZipFile, ValueError, EOFError) as error:
        raise Unreadable("unreadable_state", f"{state} is not an .npz file of arrays: {error}.") from None
    source = ModelFile(model)
    names = write_back(source.model, values, Settings.from_environment().limits)
    folder = Folder(out.parent, source)
    folder.add_model(out.name, Written(source.model))
    folder.write()
    for warning in folder.warnings:
        note(f"warning: {warning}")
    if as_json:
        print_json({"written": names})
    else:
        print(printable(f"Wrote {out}, with new values for {quoted(names, most=3)}."))
