"""What reading left out or changed, counted."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

LISTED = 100
"""The most bad records of one part whose place and problem are kept."""

Count = Literal[
    "rows",
    "filtered",
    "not sampled",
    "dropped by transform",
    "added by transform",
    "bad",
    "empty",
    "empty fields",
    "surrogates",
    "decoded",
    "spelt",
    "cut prompts",
    "opening replies",
    "empty questions",
    "unshared",
    "same sides",
    "repeated tokens",
]


@dataclass
class ReadStats:
    """What reading found in one part of one input. Its cache entry stores it."""

    counts: Counter[Count] = field(default_factory=Counter)
    bad_records: list[tuple[int, str]] = field(default_factory=list)
    """Each bad record's line within the part, and its problem."""
    bad_file: str | None = None
    """Why the whole input is left out, as a message that goes on from its name."""
    spelt: str | None = None
    """A special token that the data spells."""
    unread: dict[str, list[str]] = field(default_factory=dict)
    """The names of the fields that hold a value and are not read, under "column" and "key"."""
    kinds: dict[str, Any] = field(default_factory=dict)
    """The `carried.Kind` of each carried column."""

    def count_spelt(self, token: str, documents: int = 1) -> None:
        self.counts["spelt"] += documents
        self.spelt = self.spelt or token

    def add(self, other: "ReadStats") -> None:
        self.counts.update(other.counts)
        self.spelt = self.spelt or other.spelt
        for kind, names in other.unread.items():
            self.unread[kind] = list(dict.fromkeys([*self.unread.get(kind, ()), *names]))

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in (vars(self) | {"counts": dict(+self.counts)}).items() if value}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        stats = cls(**stored)
        stats.counts = Counter(stats.counts)
        return stats


@dataclass(frozen=True)
class Note:
    """One thing that `summary()` tells of the data, as in: 3 files left out as binary."""

    count: int
    unit: str
    what: str
    examples: Sequence[str] = ()
    """The names of the files, or the places and problems of the first records."""
