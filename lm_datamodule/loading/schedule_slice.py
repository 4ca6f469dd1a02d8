"""Some batches of one shape, as plain values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lm_datamodule.base.arrays import Ints
from lm_datamodule.order.batching import Batching, Cursor
from lm_datamodule.order.schedule import Draw, Schedule
from lm_datamodule.sources.open_data import OpenData


@dataclass(frozen=True)
class ScheduleSlice:
    """The `batches` from `cursor` on, in one epoch and with no skip. An offset counts the rows of all ranks."""

    data: OpenData
    schedule: Schedule
    cursor: Cursor
    batching: Batching
    batches: int
    accumulated_rows: int = 0
    """The rows before the cursor that belong to the optimizer step under way."""

    def draws(self, offsets: Ints) -> Iterator[Draw]:
        return self.schedule.draws(self._cursor_in_order, offsets)

    def places(self, offset: int) -> dict[str, tuple[int, int]]:
        return self.schedule.places(self._cursor_in_order, offset)

    @property
    def _cursor_in_order(self) -> Cursor:
        """When overfitting, every epoch reads the first one's rows."""
        return replace(self.cursor, lap=0, consumed=self.cursor.position) if self.batching.overfit else self.cursor
