"""Where a run stands in its data, and how it got there."""

import copy
import dataclasses
import enum
from typing import Any

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.counter import BatchCounter
from lm_datamodule.order.plan import Start, Topology
from lm_datamodule.order.schedule import Schedule
from lm_datamodule.order.step_schedule import ScheduleSegment, StepSchedule, merged
from lm_datamodule.resume.fingerprints import Fingerprint
from lm_datamodule.resume.run_schedule import RunSchedule, plan_of, run_schedule_of
from lm_datamodule.resume.state import VERSION
from lm_datamodule.sources.open_data import OpenData


class Status(enum.Enum):
    """How far a run has come in this process."""

    NEW = "It has no state behind it, and no batch was asked for."
    RESTORED = "It comes from a state, and no batch was asked for since."
    UNDER_WAY = "A loop has begun."


@dataclasses.dataclass
class History:
    """What lies behind a run."""

    fingerprints: list[Fingerprint]
    """The fingerprint of each source, also of any that has left a Mix."""
    segments: list[ScheduleSegment]
    skips: dict[int, int]
    topology: Topology | None
    """The topology of the latest loop."""


class Run:
    """The only holder of the position in the training data: where the latest loop began, and its batches since."""

    def __init__(self, data: OpenData, history: History, schedule: Schedule, start: Cursor, status: Status) -> None:
        self.data, self.history, self.schedule, self.status = data, history, schedule, status
        self._counter, self._is_cut_short = BatchCounter(), False
        self._loop_start = self._step_start = start
        self._step_schedule = StepSchedule([], start)

    @property
    def cursor(self) -> Cursor:
        """The point just before the next batch."""
        start = self._loop_start
        now = self._step_schedule.after(start.batches + self._counter.batches)
        is_cut_short = self._is_cut_short and now.epoch == start.epoch and now != self._step_schedule.end
        return self.after_early_end(now) if is_cut_short else now

    @property
    def step_start(self) -> Cursor:
        """Where the optimizer step under way began. A checkpoint holds no gradients, so it goes back to there."""
        return self._step_start_at(self.cursor)

    @property
    def is_over(self) -> bool:
        """Whether the latest loop has come to the end of `max_tokens`, or of what `max_passes` allows."""
        return self.status is Status.UNDER_WAY and self.cursor == self._step_schedule.end

    def after_early_end(self, cursor: Cursor) -> Cursor:
        """Return where a run goes on once a trainer ends its epoch early: in a new pass, unless it is all one epoch."""
        return cursor.next_epoch() if self.data.options.max_tokens is None else cursor

    def run_schedule(self, topology: Topology, cursor: Cursor | None = None) -> RunSchedule:
        """Return what lies ahead in this topology, without moving the run.

        A trainer that has its own say in where steps and epochs start gives the `cursor`. Any other loop goes on from
        where the run stands, and first finishes an optimizer step that is partly accumulated.
        """
        now, segments = self.cursor, self.history.segments
        start = cursor or now
        step_start = self._step_start_at(now) if start == now else start
        plan = plan_of(self.data, topology, step_start.tokens)
        saved_batching = segments[-1].batching if segments and self.status is Status.RESTORED else None
        start = plan.numbered(start, saved_batching)
        offset = 0 if cursor else (start.batches - step_start.batches - start.index) % topology.accumulate
        return run_schedule_of(self.data, plan, Start(start, step_start.tokens, offset), self.schedule)

    def begin_loop(self, topology: Topology, cursor: Cursor | None = None) -> tuple[RunSchedule, BatchCounter]:
        """Begin a loop on the `run_schedule` for these arguments. Earlier loops go stale."""
        run_schedule = self.run_schedule(topology, cursor)
        now, step_start = self.cursor, self.step_start
        goes_on_from_now = cursor is None or cursor == now
        is_inside_a_step = now != step_start
        if is_inside_a_step and self.data.options.balance and run_schedule.start.position:
            self._refuse_another_deal(run_schedule, goes_on_from_now)
        if not (goes_on_from_now and is_inside_a_step):
            step_start = run_schedule.step_schedule.after(run_schedule.start.batches)
        self._step_start = step_start
        self.history.segments, self.history.topology = self.segments_before(run_schedule.start), topology
        self.end_loop()
        self._loop_start, self._step_schedule, self.schedule = run_schedule
        self._counter, self._is_cut_short, self.status = BatchCounter(), False, Status.UNDER_WAY
        return run_schedule, self._counter

    def end_loop(self) -> None:
        self._counter.is_stale = True

    def recount(self, total_batches: int, has_ended_epoch: bool) -> None:
        """Take a trainer's word over the loader's: a batch that was handed out may not have trained yet."""
        self._counter.batches = max(0, total_batches - self._loop_start.batches)
        self._is_cut_short = has_ended_epoch

    def segments_before(self, cursor: Cursor) -> list[ScheduleSegment]:
        past = [segment for segment in self.history.segments if segment.start.batches < cursor.batches]
        latest = [segment for segment in self._step_schedule.segments if segment.start.batches < cursor.batches]
        return past[:-1] + merged(past[-1:] + latest)

    def state(self, cursor: Cursor) -> dict[str, Any]:
        vocabulary, topology = self.data.vocabulary, self.history.topology
        skips = {step: steps for step, steps in self.data.options.skips.items() if step <= cursor.last_skip}
        segments = self.segments_before(cursor)
        return copy.deepcopy(
            {
                "version": VERSION,
                "cursor": dataclasses.asdict(cursor),
                "segments": tuple({"start": vars(start), "batching": vars(batching)} for start, batching in segments),
                "layouts": () if topology is None else (vars(topology),),
                "skips": tuple({"step": step, "steps": steps} for step, steps in (skips | self.history.skips).items()),
                "changes": tuple(change for change in self.schedule.changes if change["position"] <= cursor.consumed),
                "sources": tuple(self._fingerprints_at(cursor)),
                "vocabulary": {"size": vocabulary.size, "name": vocabulary.id_hash},
            }
        )

    def _refuse_another_deal(self, run_schedule: RunSchedule, goes_on_from_now: bool) -> None:
        """A balanced step's first batches do not hold its first rows, so only the same deal can finish it."""
        now = self.cursor

        def rest_of_step(steps: StepSchedule) -> list[tuple[int, int, int]]:
            segments = steps.between(now.batches, steps.at_step(now.step + 1).batches)
            return [(batching.ranks, batching.batch_size, batches) for (_, batching), batches in segments]

        if not goes_on_from_now or rest_of_step(run_schedule.step_schedule) != rest_of_step(self._step_schedule):
            raise ConfigError(
                "With balance=True, an optimizer step must end with the ranks, batch_size and accumulation that it "
                "began with, or rows would repeat. Change them between steps, or first go back to the step's start "
                "with load_state_dict(state_dict())."
            )

    def _step_start_at(self, now: Cursor) -> Cursor:
        if now.epoch > self._loop_start.epoch and not now.index:
            return now
        return self._step_start if now.step == self._loop_start.step else self._step_schedule.at_step(now.step)

    def _fingerprints_at(self, cursor: Cursor) -> list[Fingerprint]:
        """Return the fingerprints, with how far each stream has come at the cursor."""
        rows_given = self.schedule.rows_given(cursor.consumed)
        fingerprints = {fingerprint["name"]: dict(fingerprint) for fingerprint in self.history.fingerprints}
        for name, member in self.data.members.items():
            if (groups := member.train.groups) is not None:
                fingerprints[self.data.source.stored_name(name)]["progress"] = groups.progress(rows_given.get(name, 0))
        return list(fingerprints.values())
