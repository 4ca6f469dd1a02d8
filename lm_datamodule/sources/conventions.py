"""What decides a source's rows, and is no option. A run keeps the conventions that it began with."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Conventions:
    """The defaults are those of a new run. Checkpoints store these for each source."""

    split_keys: Literal["bare", "rendered"] = "bare"
    """Whether a record's split follows from its split key, or from all of the text that release 0.2.0 hashed."""
    today: str | None = None
    """The date that a chat template prints. None where it prints none, or where the user has set it."""
