"""A stitched pair of graphs, not yet written."""

from dataclasses import dataclass, field
from typing import Any

from engine.ir.backward import Backward
from engine.ir.model import Model

Reply = dict[str, Any]
"""JSON data, except that each graph in it is `Written`, which the caller encodes."""


@dataclass
class Compilation:
    model: Model
    backward: Backward
    own_outputs: list[str]
    """The forward graph's outputs before stitching."""
    called: list[Backward] = field(default_factory=list)
    """The backward graphs of the called graphs."""
