"""The one family of errors. The service maps each kind to an HTTP status, in one place."""

from collections.abc import Iterable
from typing import Any


class GradstitchError(Exception):
    """`code` is stable, `detail` says what is wrong and what to do, `facts` name what is at fault."""

    def __init__(self, code: str, detail: str, **facts: Any) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self.facts = facts

    def __str__(self) -> str:
        return self.detail


class Unreadable(GradstitchError):
    """The input is not what it claims to be."""


class TooLarge(GradstitchError):
    """The input is past a stated limit."""


class Refused(GradstitchError):
    """The graph or an argument is wrong, or asks for something that cannot be done."""


class Unavailable(GradstitchError):
    """Nothing can take the work now. The same request may succeed later."""


class OutOfTime(GradstitchError):
    """The work ran past its time limit."""


class CannotDifferentiate(Exception):
    """Raised by a rule, with the reason. The sweep reports every such node in one `unsupported_op`."""


def invalid_graph(detail: str, **facts: Any) -> Refused:
    return Refused("invalid_graph", detail, **facts)


def quoted(names: Iterable[str], most: int = 8) -> str:
    """Names for a message, cut short so that an error never echoes large input."""
    listed = list(names)
    shown = ", ".join(repr(name[:120]) for name in listed[:most])
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most} more"
