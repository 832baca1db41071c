"""Budgets for the Budgeted stitcher, and the cost report."""

from pydantic import NonNegativeFloat, NonNegativeInt

from schemas.base import Message


class Budget(Message):
    """Exactly one of the three limits."""

    extra_flops: NonNegativeFloat | None = None
    """Recomputation, as a share of a whole step."""
    saved_bytes: NonNegativeInt | None = None
    peak_bytes: NonNegativeInt | None = None


class Report(Message):
    """What the stitched pair of graphs costs."""

    saved_bytes: int
    peak_bytes: int
