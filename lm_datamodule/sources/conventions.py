"""What decides a source's rows, and is no option. A run keeps the conventions that it began with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from lm_datamodule.encoding.definition import Meaning

if TYPE_CHECKING:
    from lm_datamodule.sources.stream_validation import HeldShare


@dataclass(frozen=True)
class Conventions:
    """Checkpoints store these for each source. The defaults are those of a new run of plain text."""

    split_keys: Literal["bare", "rendered"] = "bare"
    """Whether a record's split follows from its split key, or from all of the text that release 0.2.0 hashed."""
    stream_validation: Literal["sample", "pieces"] = "sample"
    """Whether a stream validates on a sample of its hash share, or on a few whole chunks."""
    tokenizer: Meaning = "file"
    """What the tokenizer's name or folder stands for. All members of a run agree on it."""
    today: str | None = None
    """The date that a chat template prints. None where it prints none, or where the user has set it."""
    hold_out_chunks: Callable[..., "HeldShare"] | None = field(default=None, compare=False)
    """What chooses those chunks. Only the code for earlier states has it."""

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("split_keys", "stream_validation", "tokenizer", "today")}
