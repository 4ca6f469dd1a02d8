"""From a run's budget, phases and skips to its step schedule. The work is per change of plan, and never per step."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lm_datamodule.base.arrays import ceil_div
from lm_datamodule.order.balance import Cost
from lm_datamodule.order.batching import Batching, Cursor
from lm_datamodule.order.step_schedule import ScheduleSegment, StepSchedule, merged

_ENDLESS = 1 << 62


@dataclass(frozen=True)
class Topology:
    """What the trainer decides about batches. It may be another after each resume."""

    batch_size: int
    """The DataModule's `batch_size`, which a phase may replace."""
    ranks: int = 1
    accumulate: int = 1
    epoch_multiple: int | None = None
    """A Mix's epoch is a multiple of so many batches. None means `accumulate`."""
    limit: int | None = None
    """The most batches in an epoch."""
    overfit: bool = False
    has_whole_steps: bool = False
    """The trainer cannot end an epoch on a short step, so the batches of that step sit out."""
    configured_accumulate: int | None = None
    """What a Lightning Trainer was given. A hook may have set `accumulate` to something else."""


class Shape(NamedTuple):
    """The batches of one phase."""

    after_tokens: int
    parts: int
    batch_size: int | None
    """None means as many tokens as a batch of the DataModule's `batch_size` and `seq_len`."""


class Start(NamedTuple):
    """Where a step schedule begins, which may be inside an optimizer step."""

    cursor: Cursor
    step_tokens: int
    """The tokens before the step under way. They decide its phase."""
    step_offset: int = 0
    """See `Batching.step_offset`."""


@dataclass(frozen=True)
class Plan:
    """All that decides when a run takes how many rows. Which rows they are is up to its schedule."""

    topology: Topology
    row_tokens: int
    epoch_rows: int
    is_endless: bool
    shapes: Sequence[Shape]
    """The shapes in order. The first begins at token 0."""
    skips: Mapping[int, int]
    """The steps to pass over, by the step at which that happens."""
    max_tokens: int | None
    max_rows: int | None = None
    """Where a Mix runs out, since all its sources have reached `max_passes`."""
    balance: Cost | None = None

    @cached_property
    def _one_long_epoch(self) -> dict[Start, list[ScheduleSegment]]:
        """The segments from each start that `position_at` was asked about."""
        return {}

    def _shapes_begun(self, tokens: int) -> int:
        return bisect_right(self.shapes, tokens, key=lambda shape: shape.after_tokens)

    @property
    def usual_epoch_batches(self) -> int:
        """The batches of an epoch in the first shape, with no skip."""
        return self._batches_left_in_epoch(Cursor(), self.batching(0))

    def batching(self, tokens: int, step_offset: int = 0) -> Batching:
        """Return the batching of a step that starts after so many tokens, in an epoch of a length not yet known."""
        shape, topology = self.shapes[self._shapes_begun(tokens) - 1], self.topology
        size = shape.batch_size or topology.batch_size * shape.parts
        return Batching(
            size,
            topology.ranks,
            self.row_tokens,
            _ENDLESS,
            topology.accumulate,
            topology.overfit,
            step_offset,
            shape.parts,
            self.balance,
        )

    def numbered(self, cursor: Cursor, saved: Batching | None) -> Cursor:
        """Return the cursor with the index that its batch has in this topology. `saved` is a checkpoint's batching."""
        now = self.batching(cursor.tokens)
        has_epoch_per_pass = not self.is_endless and self.max_tokens is None
        if has_epoch_per_pass and cursor.position > self.epoch_rows:  # the run had `max_tokens` when it was saved
            passes, position = divmod(cursor.position, self.epoch_rows)
            cursor = replace(cursor, lap=cursor.lap + passes, position=position)
        if self.max_tokens is None and not self.skips and len(self.shapes) == 1:
            # All epochs are equally long. The rows behind may have gone in other batches, so count back from the end.
            whole = self.usual_epoch_batches
            rows = max(self.epoch_rows, whole * now.global_batch)
            batches_left = max(0, rows - cursor.position) // now.global_batch
            return replace(cursor, index=min(whole, rows // now.global_batch - batches_left))
        if saved is not None and (saved.global_batch != now.global_batch or cursor.index % now.accumulate):
            steps_begun = ceil_div(cursor.index, saved.accumulate)
            return replace(cursor, index=steps_begun * now.accumulate)
        return cursor

    def step_schedule(self, start: Start) -> StepSchedule:
        """Plan the run from `start`, one epoch at a time. Epochs that repeat each other are passed in one jump."""
        segments: list[ScheduleSegment] = []
        while True:
            epoch_segments, following = self._rest_of_epoch(start)
            segments += epoch_segments
            if following.epoch == start.cursor.epoch:
                return StepSchedule(merged(segments), following)
            if _is_whole_epoch(epoch_segments, following):
                first, batching = epoch_segments[0]
                repeats = self._epochs_before_a_change(first, following)
                if repeats is None:
                    return StepSchedule(merged(segments), None)
                following = batching.advance(first, max(1, repeats) * batching.epoch_batches)
            start = Start(following, following.tokens)

    def position_at(self, start: Start, tokens: int, needs_whole_rows: bool) -> int:
        """Return the rows that a Mix has consumed when it has trained on so many tokens, before any skip at that point.

        With `needs_whole_rows`, a point inside a step that divides its rows moves to the end of that step.
        """
        cursor, batching = start.cursor, self.batching(start.step_tokens, start.step_offset)
        if tokens > cursor.tokens:
            if start not in self._one_long_epoch:
                as_budget = replace(self, topology=replace(self.topology, limit=None), max_tokens=_ENDLESS >> 2)
                self._one_long_epoch[start] = as_budget.step_schedule(start).segments
            segments = self._one_long_epoch[start]
            cursor, batching = segments[bisect_left(segments, tokens, key=lambda segment: segment.start.tokens) - 1]
        if needs_whole_rows and batching.parts > 1:
            return cursor.consumed + batching.batches_to_reach(cursor, tokens) * batching.global_batch
        return cursor.consumed + ceil_div(tokens - cursor.tokens, self.row_tokens)

    def _rest_of_epoch(self, start: Start) -> tuple[list[ScheduleSegment], Cursor]:
        """Return the epoch's segments and the cursor after them, which stays in this epoch only if the run ends."""
        segments: list[ScheduleSegment] = []
        cursor, step_tokens = start.cursor, start.step_tokens
        while True:
            batching = self.batching(step_tokens, start.step_offset)
            length = cursor.index
            cursor = self._past_skip(cursor, batching)
            if cursor.epoch > start.cursor.epoch:
                break
            in_epoch = self._batches_left_in_epoch(cursor, batching)
            if not in_epoch and not cursor.index:  # an epoch is never empty
                cursor = replace(cursor, lap=cursor.lap + 1, position=0)
                continue
            left = min(in_epoch, self._batches_left_in_run(cursor, batching, step_tokens))
            if not left:
                if segments and batching.place_in_step(cursor.index):  # an epoch's last batch always steps
                    cursor = replace(cursor, step=cursor.step + 1)
                if not in_epoch and self.max_tokens is None:
                    cursor = cursor.next_epoch()
                break
            segments.append(ScheduleSegment(cursor, batching))
            cursor = batching.advance(cursor, min(left, self._batches_before_a_change(cursor, batching, step_tokens)))
            step_tokens = cursor.tokens
        return [ScheduleSegment(first, replace(batching, epoch_batches=length)) for first, batching in segments], cursor

    def _batches_left_in_epoch(self, cursor: Cursor, batching: Batching) -> int:
        length = cursor.index + max(0, self.epoch_rows - cursor.position) // batching.global_batch
        if self.max_tokens is not None:
            length = _ENDLESS
        elif self.is_endless:  # its epoch can end on a whole optimizer step, and leave no row out
            multiple = self.topology.epoch_multiple or self.topology.accumulate
            length = max(1, length // multiple) * multiple
        elif self.topology.has_whole_steps:
            length -= length % self.topology.accumulate
        return max(0, min(length, self.topology.limit or _ENDLESS) - cursor.index)

    def _batches_left_in_run(self, cursor: Cursor, batching: Batching, step_tokens: int) -> int:
        left = _ENDLESS
        if self.max_tokens is not None:
            left = batching.batches_to_reach(cursor, self.max_tokens) if step_tokens < self.max_tokens else 0
        if self.max_rows is not None:
            fitting = (self.max_rows - cursor.consumed) // batching.global_batch
            left = min(left, fitting - batching.place_in_step(cursor.index + fitting))
        return max(0, left)

    def _batches_before_a_change(self, cursor: Cursor, batching: Batching, step_tokens: int) -> int:
        distances = [batching.batches_until(cursor, step) for step in self.skips if step > cursor.step]
        if (begun := self._shapes_begun(step_tokens)) < len(self.shapes):
            distances.append(batching.batches_to_reach(cursor, self.shapes[begun].after_tokens))
        return max(1, min([*distances, _ENDLESS]))

    def _epochs_before_a_change(self, first: Cursor, following: Cursor) -> int | None:
        """Return how many epochs like the one between these cursors surely come in a row, or None if all do."""
        tokens = [shape.after_tokens - first.tokens for shape in self.shapes if shape.after_tokens > first.tokens]
        steps = [step - first.step for step in self.skips if step > first.step]
        epochs = [count // (following.tokens - first.tokens) for count in tokens]
        epochs += [count // (following.step - first.step) for count in steps]
        if self.max_rows is not None:
            epochs.append((self.max_rows - first.consumed) // (following.consumed - first.consumed))
        return min(epochs, default=None)

    def _past_skip(self, cursor: Cursor, batching: Batching) -> Cursor:
        """Return the cursor after the rows that are to be skipped at its step, if any are."""
        if cursor.step not in self.skips or cursor.step <= cursor.last_skip:
            return cursor
        steps, step_rows = self.skips[cursor.step], batching.global_batch * batching.accumulate
        cursor, rows = replace(cursor, last_skip=cursor.step), steps * step_rows
        if self.is_endless:  # its order does not go by epochs, so they keep their length
            return replace(cursor, consumed=cursor.consumed + rows)
        batches_left = max(0, self.epoch_rows - cursor.position) // batching.global_batch
        steps_left = ceil_div(batches_left, batching.accumulate)
        if self.max_tokens is not None or steps < steps_left:
            return replace(cursor, position=cursor.position + rows, consumed=cursor.consumed + rows)
        # The skip runs past the end of the pass, which ends the epoch if that has begun.
        pass_batches = self.epoch_rows // batching.global_batch
        whole_passes, steps_beyond = divmod(steps - steps_left, ceil_div(pass_batches, batching.accumulate))
        position = steps_beyond * step_rows
        rows = (batches_left + whole_passes * pass_batches) * batching.global_batch + position
        cursor = replace(cursor, lap=cursor.lap + 1 + whole_passes, position=position, consumed=cursor.consumed + rows)
        return replace(cursor, epoch=cursor.epoch + 1, index=0) if cursor.index else cursor


def _is_whole_epoch(segments: list[ScheduleSegment], following: Cursor) -> bool:
    """Return whether the segments are one epoch from its very start, in which nothing changes."""
    if len(segments) != 1:
        return False
    first, batching = segments[0]
    is_at_start = not (first.index or first.position or batching.step_offset)
    return is_at_start and segments[0].after(following.batches) == following
