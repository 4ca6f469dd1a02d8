"""Which source, and which of its rows, training reads at each position."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypedDict

from lm_datamodule.base.arrays import Ints
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.shuffle import Shuffle


class Draw(NamedTuple):
    """One source's part of some positions."""

    source: str
    slots: Ints | slice
    """Which of those positions it fills."""
    rows: Ints | None
    """Its row for each. None where it has since left the Mix, or restarted on other data."""


class Change(TypedDict):
    """From `position` on, a Mix has these `weights`. Checkpoints store this as it is."""

    position: int
    """In rows consumed by the whole run."""
    weights: dict[str, int]
    rows_given: dict[str, int]
    """The rows that each source gave before `position`."""
    restarted: list[str]
    """The sources whose count went back to 0 here, because their data changed."""


class Schedule(Protocol):
    """The order of a run. `offsets` count rows from a cursor, on all ranks, and ascend."""

    @property
    def changes(self) -> Sequence[Change]:
        """A Mix's weights over time."""

    def draws(self, cursor: Cursor, offsets: Ints) -> Iterator[Draw]: ...

    def places(self, cursor: Cursor, offset: int) -> dict[str, tuple[int, int]]:
        """For each source that is being read there: its lap, and how many rows of that lap it has given."""

    def rows_given(self, consumed: int) -> dict[str, int]:
        """How many of a run's first rows each source gives."""


@dataclass(frozen=True)
class EpochSchedule:
    """A single source: each epoch is one lap over its rows."""

    source: str
    shuffle: Shuffle
    changes: Sequence[Change] = ()

    def draws(self, cursor: Cursor, offsets: Ints) -> Iterator[Draw]:
        yield Draw(self.source, slice(None), self.shuffle.rows(cursor.position + offsets, cursor.lap))

    def places(self, cursor: Cursor, offset: int) -> dict[str, tuple[int, int]]:
        return {self.source: (cursor.lap, cursor.position + offset)}

    def rows_given(self, consumed: int) -> dict[str, int]:
        return {self.source: consumed}
