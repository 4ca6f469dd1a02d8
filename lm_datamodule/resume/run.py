"""Where a run stands in its data, and how it got there."""

import copy
import dataclasses
import enum
from typing import Any, NamedTuple

from lm_datamodule.order.batching import Batching, Cursor
from lm_datamodule.order.counter import BatchCounter
from lm_datamodule.order.schedule import Schedule
from lm_datamodule.resume.identity import Identity
from lm_datamodule.resume.state import VERSION
from lm_datamodule.sources.vocabulary import Vocabulary


class RunSegment(NamedTuple):
    """From `start` until the next segment, batches were taken in this way. Tracing a step needs nothing more."""

    start: Cursor
    batching: Batching


class Status(enum.Enum):
    """How far a run has come in this process."""

    NEW = "It has no state behind it, and no batch was asked for."
    RESTORED = "It comes from a state, and no batch was asked for since."
    UNDER_WAY = "A loop has begun."


class Run:
    """The only holder of the position in the training data: where the latest loop began, and its batches since."""

    def __init__(
        self, identities: list[Identity], schedule: Schedule, start: Cursor, segments: list[RunSegment], status: Status
    ) -> None:
        """`identities` include those of sources that have left a Mix."""
        self.identities, self.schedule, self.segments, self.status = identities, schedule, segments, status
        self._counter, self._is_cut_short = BatchCounter(), False
        self._loop_start = self._step_start = start

    @property
    def cursor(self) -> Cursor:
        """Just before the next batch."""
        start = self._loop_start
        if self.status is not Status.UNDER_WAY:
            return start
        # Advancing by 0 batches also moves on from an epoch that has none left.
        now = self.segments[-1].batching.advance(start, self._counter.batches)
        return now.next_epoch() if self._is_cut_short and now.epoch == start.epoch else now

    @property
    def step_start(self) -> Cursor:
        """Where the optimizer step under way began. A checkpoint holds no gradients, so it goes back to there."""
        start, now = self._loop_start, self.cursor
        if now.epoch > start.epoch and not now.position:
            return now
        if now.step == start.step:
            return self._step_start
        batching = self.segments[-1].batching
        return batching.advance(start, batching.batches_until(start, now.step))

    def move_to(self, cursor: Cursor, batching: Batching) -> BatchCounter:
        """Begin a loop at `cursor`, which is `self.cursor` unless a trainer knows better. Earlier loops go stale."""
        self._step_start = self.step_start if cursor == self.cursor else cursor
        self.end_loop()
        self._loop_start, self._counter, self._is_cut_short = cursor, BatchCounter(), False
        self.status = Status.UNDER_WAY
        self.segments = [segment for segment in self.segments if segment.start.batches < cursor.batches]
        if not self._last_segment_leads_to(cursor, batching):
            self.segments.append(RunSegment(cursor, batching))
        return self._counter

    def end_loop(self) -> None:
        self._counter.is_stale = True

    def recount(self, total_batches: int, has_ended_epoch: bool) -> None:
        """Take a trainer's word over the loader's: a batch that was handed out may not have trained yet."""
        self._counter.batches = max(0, total_batches - self._loop_start.batches)
        self._is_cut_short = has_ended_epoch

    def state(self, cursor: Cursor, vocabulary: Vocabulary) -> dict[str, Any]:
        segments = ({name: dataclasses.asdict(part) for name, part in own._asdict().items()} for own in self.segments)
        return copy.deepcopy(
            {
                "version": VERSION,
                "cursor": dataclasses.asdict(cursor),
                "segments": tuple(segments),
                "changes": tuple(change for change in self.schedule.changes if change["position"] <= cursor.consumed),
                "sources": tuple(self.identities),
                "vocabulary": {"size": vocabulary.size, "name": vocabulary.id_hash},
            }
        )

    def _last_segment_leads_to(self, cursor: Cursor, batching: Batching) -> bool:
        if not self.segments or self.segments[-1].batching != batching:
            return False
        start = self.segments[-1].start
        return batching.advance(start, cursor.batches - start.batches) == cursor
