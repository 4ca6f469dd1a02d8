"""Which source, and which of its rows, training reads at each position."""

from collections.abc import Iterator, Mapping, Sequence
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
    """The rows that the whole run has consumed by then."""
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

    @property
    def shuffles(self) -> Mapping[str, Shuffle]:
        """The order of each source's rows."""

    @property
    def end(self) -> int | None:
        """The rows that a Mix has given when no source may give more. None means that there is no end."""

    def draws(self, cursor: Cursor, offsets: Ints) -> Iterator[Draw]: ...

    def places(self, cursor: Cursor, offset: int) -> dict[str, tuple[int, int]]:
        """Return the pass of each source that is being read there, and how many rows of that pass it has given."""

    def rows_given(self, consumed: int) -> dict[str, int]:
        """Return how many of a run's first rows each source gives."""


@dataclass(frozen=True)
class EpochSchedule:
    """The order of a single source. Each epoch is one pass, but under `max_tokens` it goes on into more passes."""

    source: str
    shuffle: Shuffle
    changes: Sequence[Change] = ()
    end: int | None = None

    @property
    def shuffles(self) -> Mapping[str, Shuffle]:
        return {self.source: self.shuffle}

    def draws(self, cursor: Cursor, offsets: Ints) -> Iterator[Draw]:
        yield Draw(self.source, slice(None), self.shuffle.rows_after(self._rows_before(cursor) + offsets))

    def places(self, cursor: Cursor, offset: int) -> dict[str, tuple[int, int]]:
        return {self.source: divmod(self._rows_before(cursor) + offset, self.shuffle.size)}

    def rows_given(self, consumed: int) -> dict[str, int]:
        return {self.source: consumed}

    def _rows_before(self, cursor: Cursor) -> int:
        return cursor.lap * self.shuffle.size + cursor.position
