"""A run as a few segments, within each of which a cursor follows from arithmetic."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lm_datamodule.order.batching import Batching, Cursor


class ScheduleSegment(NamedTuple):
    """From `start` until the next segment, batches are taken in this way. Tracing a step needs nothing more."""

    start: Cursor
    batching: Batching

    def after(self, batches: int) -> Cursor:
        """Return the cursor once the whole run has had so many batches."""
        return self.batching.advance(self.start, batches - self.start.batches)


def merged(segments: Iterable[ScheduleSegment]) -> list[ScheduleSegment]:
    """Return the segments without those that merely continue the one before."""
    kept: list[ScheduleSegment] = []
    for segment in segments:
        if not kept or ScheduleSegment(kept[-1].after(segment.start.batches), kept[-1].batching) != segment:
            kept.append(segment)
    return kept


@dataclass(frozen=True)
class StepSchedule:
    """Where a run stands after any number of batches. Asked about a point past its end, it gives the end."""

    segments: list[ScheduleSegment]
    end: Cursor | None
    """None means that the last segment goes on for ever."""

    def after(self, batches: int) -> Cursor:
        """Return the cursor once the run has had so many batches, past any rows that are skipped at that point."""
        for segment, stop in self._stops():
            if batches < stop:
                return segment.after(batches)
        return self._end

    def at_step(self, step: int) -> Cursor:
        for segment, stop in self._stops():
            batches = segment.start.batches + segment.batching.batches_until(segment.start, step)
            if batches < stop:
                return segment.after(batches)
        return self._end

    def at_epoch(self, epoch: int) -> Cursor:
        for segment, stop in self._stops():
            start, batching = segment
            to_go = max(0, (epoch - start.epoch) * batching.epoch_batches - start.index)
            if start.batches + to_go < stop:
                return segment.after(start.batches + to_go)
        return self._end

    def between(self, first: int, last: int) -> Iterator[tuple[ScheduleSegment, int]]:
        """Yield the segments, cut to the run's batches from `first` up to `last`, each with its number of batches."""
        for segment, stop in self._stops():
            low, high = max(first, segment.start.batches), int(min(last, stop))
            if low < high:
                yield ScheduleSegment(segment.after(low), segment.batching), high - low

    @property
    def _end(self) -> Cursor:
        assert self.end is not None
        return self.end

    def _stops(self) -> Iterator[tuple[ScheduleSegment, float]]:
        """Pair each segment with the batches that the run has had when it is over."""
        last = float("inf") if self.end is None else self.end.batches
        return zip(self.segments, [*(segment.start.batches for segment in self.segments[1:]), last])
