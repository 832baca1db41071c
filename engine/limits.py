"""Limits on the work that one graph may ask for, set above what real models bring."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_nodes: int = 2_000_000
    """Nodes after expanding every function call."""
    max_nesting: int = 64
    """Depth of functions, branches and bodies within each other."""
    max_folded_elements: int = 65_536
    """Elements of a constant that is computed while compiling."""
