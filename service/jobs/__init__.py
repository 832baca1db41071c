"""The work that takes graphs. A route runs a job in the pool; a command runs it in place or by URL."""

import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from schemas.base import Message
from service.backends import configured_backends
from service.settings import Settings

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

    from engine.context import Context
    from engine.formats import WeightStore
    from engine.formats.weight_store import Wanted
    from engine.formats.written import Written

_LARGE_ELEMENTS = 2**18


def no_weights(options: Message) -> None:
    return None


def all_weights(options: Message) -> "Wanted":
    return lambda tensor: True


def weights_for_target(options: Any) -> "Wanted | None":
    """The IPU target converts what is not in a type of its own, and folds what is small."""

    def is_read(tensor: "TensorProto") -> bool:
        return tensor.data_type not in (tensor.FLOAT, tensor.FLOAT16) or math.prod(tensor.dims) < _LARGE_ELEMENTS

    return is_read if options.target == "ipu" else None


@dataclass(frozen=True)
class Job:
    """It is pickled on its way to the pool, so its parts must be importable by name."""

    path: str
    function: str
    """`module:name` of `function(*models, options, context) -> reply`, imported only where it runs."""
    options: type[Message]
    graphs: tuple[str, ...] = ("fwdGraph",)
    weights_read: Callable[[Any], "Wanted | None"] = no_weights
    """From the options to the large tensors that the function reads. The others are set aside."""

    @property
    def command(self) -> str:
        return self.path.lstrip("/")

    def run(self, models: Sequence["ModelProto"], options: Message, context: "Context") -> dict[str, Any]:
        reply: dict[str, Any] = pkgutil.resolve_name(self.function)(*models, options, context)
        return reply


def new_context(settings: Settings, weight_bytes: Callable[["TensorProto"], memoryview | None]) -> "Context":
    from engine.context import Context

    return Context(settings.limits, configured_backends(settings), weight_bytes)


def map_graphs(reply: Any, change: Callable[["Written"], Any]) -> Any:
    """The reply with each of its graphs changed. Graphs lie in objects, never in lists."""
    from engine.formats.written import Written

    if isinstance(reply, dict):
        return {key: map_graphs(value, change) for key, value in reply.items()}
    return change(reply) if isinstance(reply, Written) else reply


def with_graphs_as_json(info: dict[str, Any], store: "WeightStore") -> dict[str, Any]:
    """For `info.json`, where called graphs' gradients stay so that they can be passed back."""
    from engine.formats import encode

    def as_json(written: "Written") -> dict[str, Any]:
        store.restore(model := written.whole())
        return encode(model, "json")

    changed: dict[str, Any] = map_graphs(info, as_json)
    return changed
