"""A run as a few segments, within each of which a cursor follows from arithmetic."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lm_datamodule.order.batching import Batching, Cursor


class RunSegment(NamedTuple):
    """From `start` until the next segment, batches are taken in this way. Tracing a step needs nothing more."""

    start: Cursor
    batching: Batching

    def after(self, batches: int) -> Cursor:
        """The cursor once the whole run has had so many batches."""
        return self.batching.advance(self.start, batches - self.start.batches)


def merged(segments: Iterable[RunSegment]) -> list[RunSegment]:
    """Without those that merely go on with the one before."""
    kept: list[RunSegment] = []
    for segment in segments:
        if not kept or RunSegment(kept[-1].after(segment.start.batches), kept[-1].batching) != segment:
            kept.append(segment)
    return kept


@dataclass(frozen=True)
class Timeline:
    """Where a run stands after any number of batches. Asked about a point past its end, it gives the end."""

    segments: list[RunSegment]
    end: Cursor | None
    """None means that the last segment goes on for ever."""

    def after(self, batches: int) -> Cursor:
        """`batches` count from the start of the run. Rows that are to be skipped there have been skipped."""
        return next((own.after(batches) for own, stop in self._stops() if batches < stop), None) or self._end

    def at_step(self, step: int) -> Cursor:
        for own, stop in self._stops():
            if (batches := own.start.batches + own.batching.batches_until(own.start, step)) < stop:
                return own.after(batches)
        return self._end

    def at_epoch(self, epoch: int) -> Cursor:
        for own, stop in self._stops():
            to_go = max(0, (epoch - own.start.epoch) * own.batching.epoch_batches - own.start.index)
            if own.start.batches + to_go < stop:
                return own.after(own.start.batches + to_go)
        return self._end

    def between(self, first: int, last: int) -> Iterator[tuple[RunSegment, int]]:
        """The segments, cut to the run's batches from `first` up to `last`, each with its number of batches."""
        for own, stop in self._stops():
            if (low := max(first, own.start.batches)) < (high := int(min(last, stop))):
                yield RunSegment(own.after(low), own.batching), high - low

    @property
    def _end(self) -> Cursor:
        assert self.end is not None
        return self.end

    def _stops(self) -> Iterator[tuple[RunSegment, float]]:
        """Each segment, and the batches that the run has had when it is over."""
        last = float("inf") if self.end is None else self.end.batches
        return zip(self.segments, [*(own.start.batches for own in self.segments[1:]), last])
