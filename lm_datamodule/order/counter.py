"""The one thing that a loop over a loader and the run behind it have in common."""

from dataclasses import dataclass


@dataclass(eq=False)
class BatchCounter:
    """Counts the batches of one loop."""

    batches: int = 0
    is_stale: bool = False
    """The loop must stop and begin again: the run has moved without it, or the loop was begun before a fork."""
