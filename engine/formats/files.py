"""Models on disk, for the command line. The service never opens a path that a model names."""

import mmap
import os
from pathlib import Path, PurePosixPath

from onnx import ModelProto, TensorProto

from engine.errors import Refused, invalid_graph, quoted
from engine.formats import tensors
from engine.formats.codec import decode_file
from engine.formats.weight_store import Wanted, WeightStore

# Enough for Resize's scales and for scalars, and too few for a weight.
_MOST_SETTING_BYTES = 32


class ModelFile:
    """A model whose weights stay where they are: in its own file, or in external data beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = WeightStore()
        self._views: dict[Path, memoryview] = {}
        self._loaded: dict[str, TensorProto] = {}
        self.model = decode_file(self._view(path), path.name, self.store)
        self.data_files: dict[str, Path] = {}
        """Where each external location is, or would be."""
        for tensor in tensors.all_tensors(self.model):
            if reference := self.external(tensor):
                location = reference["location"]
                if location not in self.data_files:
                    self.data_files[location] = self._locate(location)
                if _configures_an_operator(tensor) and self.data_files[location].is_file():
                    tensors.fill(tensor, bytes(self.external_data(tensor)))

    def external(self, tensor: TensorProto) -> dict[str, str]:
        """The tensor's reference to a data file. Empty if it has none."""
        reference = tensors.reference(tensor)
        return reference if reference and self.store.data(tensor) is None else {}

    def data(self, tensor: TensorProto) -> memoryview | None:
        """The bytes of a tensor that is in the store or in a data file, if they are there."""
        if not (reference := self.external(tensor)):
            return self.store.data(tensor)
        path, offset = self.data_files.get(reference["location"]), reference.get("offset", "0")
        if path is None or not path.is_file() or not offset.isdecimal():
            return None
        size = tensors.byte_size(tensor)
        data = self._view(path)[int(offset) :][:size]
        return data if len(data) == size else None

    def external_data(self, tensor: TensorProto) -> memoryview:
        self.check_external(tensor)
        if (data := self.data(tensor)) is None:
            raise _missing_data(tensor)
        return data

    def check_external(self, tensor: TensorProto) -> None:
        """Refuse a reference that no runtime could follow. The data file need not be there."""
        reference, size = tensors.reference(tensor), tensors.byte_size(tensor)
        offset, length = reference.get("offset", "0"), reference.get("length", "0")
        if not (offset.isdecimal() and length.isdecimal()) or int(length) not in (0, size):
            raise invalid_graph(
                f"The external data of {quoted([tensor.name])} has the offset {quoted([offset])} and the length "
                f"{quoted([length])}, but its type and shape need {size} bytes.",
                tensors=[tensor.name],
            )
        path = self.data_files[reference["location"]]
        if path.is_file() and path.stat().st_size < int(offset) + size:
            raise _missing_data(tensor)

    def load_weights(self, wanted: Wanted | None = None) -> None:
        """Bring every weight into the model, or the `wanted` ones, for work that reads them."""
        for tensor in filter(wanted, self.model.graph.initializer):
            if tensors.reference(tensor):
                self._loaded[tensor.name] = TensorProto.FromString(tensor.SerializeToString())
        self.store.restore(self.model, wanted)
        for tensor in filter(wanted, tensors.all_tensors(self.model)):
            if self.external(tensor):
                tensors.fill(tensor, bytes(self.external_data(tensor)))

    def unload_weights(self, result: ModelProto) -> None:
        """Undo `load_weights` in a model made from this one, so that it is written the same either way."""
        for tensor in result.graph.initializer:
            before = self._loaded.get(tensor.name)
            if before and (before.data_type, before.dims) == (tensor.data_type, tensor.dims):
                tensor.CopyFrom(before)

    def _view(self, path: Path) -> memoryview:
        if path not in self._views:
            with path.open("rb") as file:
                # A pipe or an empty file cannot be mapped.
                size = os.fstat(file.fileno()).st_size
                content = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else file.read()
            self._views[path] = memoryview(content)
        return self._views[path]

    def _locate(self, location: str) -> Path:
        """A model hub's cache links both the model and its data into one other folder, which is allowed."""
        relative, path = PurePosixPath(location.replace("\\", "/")), self.path.parent / location
        if relative.name and not relative.is_absolute() and ".." not in relative.parts and "\0" not in location:
            folders = self.path.parent.resolve(), self.path.resolve().parent
            if any(path.resolve().is_relative_to(folder) for folder in folders):
                return path
        raise Refused(
            "unsafe_external_data",
            f"The model's external data, {quoted([location])}, is not a file within the model's folder.",
        )


def _missing_data(tensor: TensorProto) -> Refused:
    return Refused(
        "missing_external_data",
        f"The bytes of {quoted([tensor.name])} are needed, but {quoted([tensors.reference(tensor)['location']])} "
        "beside the model is missing or too short.",
        tensors=[tensor.name],
    )


def _configures_an_operator(tensor: TensorProto) -> bool:
    """Shapes, axes and scales, which an exporter may have moved out along with the weights."""
    size = tensors.byte_size(tensor)
    if tensor.data_type in (TensorProto.INT64, TensorProto.INT32):
        return size <= tensors.SMALL_BYTES
    return size <= _MOST_SETTING_BYTES
