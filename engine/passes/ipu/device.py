"""What PopART loads, and the one error for whatever cannot be put that way."""

import re
from typing import NamedTuple

from onnx import TensorProto

from engine.errors import Refused, quoted
from engine.ir.backward import GRADIENT_PREFIX
from engine.ir.types import BFLOAT16, BOOL, DOUBLE, FLOAT, FLOAT16, INT32, INT64

OPSET = 11

NARROWED: dict[int, int] = {INT64: INT32, TensorProto.UINT64: TensorProto.UINT32, DOUBLE: FLOAT, BFLOAT16: FLOAT}
DTYPES = frozenset({BOOL, FLOAT, FLOAT16, INT32, *NARROWED}) | {
    TensorProto.DataType.Value(name) for name in ("INT8", "UINT8", "INT16", "UINT16", "UINT32")
}
"""The element types that the device has, or has a narrower form of."""

SIZE_OPERANDS = {"Expand": (1,), "Pad": (1,), "Reshape": (1,), "Slice": (1, 2, 3), "Tile": (1,), "TopK": (1,)}
"""Constants that PopART reads while loading. They never reach the device, and ONNX wants them as int64."""
INDEX_OUTPUTS = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}
"""ONNX says int64 and PopART gives int32. A Cast follows, so that both agree from there on."""

_RESERVED = re.compile(
    r"(Accl\w*?|Accum|Updater|anchorFinal|anchorSum|ConstValue|Counter|cycleCount|default|Index|Init|Iterator"
    r"|LambR[12]Sq|LoopCond|randomSeed|RemoteArg|Restored|SeedModifier|specific|Stashed|Step|UpdatedVar)_{3,}"
)


def allowed_name(name: str) -> str:
    """PopART refuses a name that holds one of its prefixes anywhere."""
    name = name.replace(GRADIENT_PREFIX, "grad__").replace("lossScaling_", "lossScaling.")
    return _RESERVED.sub(r"\1__", name)


class CannotLower(Exception):
    """Raised by a rewrite, with the reason."""


class Fault(NamedTuple):
    op: str
    """An operator, or `tensor`."""
    label: str
    reason: str
    inherited: bool = False
    """It only follows from an input whose size is open, and so is left out when the cause is known."""


class Faults(dict[Fault, None]):
    def refuse_if_any(self) -> None:
        faults = [fault for fault in self if not fault.inherited] or list(self)
        labels: dict[tuple[str, str], list[str]] = {}
        for op, label, reason, _ in faults:
            labels.setdefault((op, reason), []).append(label)
        if labels:
            listed = " ".join(f"{op} {quoted(names, most=3)}: {reason}." for (op, reason), names in labels.items())
            nodes = [{"name": fault.label, "op": fault.op, "reason": fault.reason} for fault in faults]
            raise Refused("unsupported_op", f"This cannot be lowered for an IPU. {listed}", nodes=nodes)
