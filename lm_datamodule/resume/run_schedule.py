"""What lies ahead of a run: when it takes how many rows, and which. What cannot work is refused here."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lm_datamodule.base.errors import ConfigError, DataError, counted
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.plan import Plan, Start, Topology
from lm_datamodule.order.schedule import Change, Schedule
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.order.step_schedule import StepSchedule
from lm_datamodule.sources.checks import shortage
from lm_datamodule.sources.open_data import OpenData


class NoBatch(ConfigError):
    """Raised where the rows cannot make a batch of some phase on these ranks."""


class RunSchedule(NamedTuple):
    """A run from some point on, in one topology."""

    start: Cursor
    step_schedule: StepSchedule
    schedule: Schedule

    @property
    def epoch_end(self) -> Cursor:
        """Where the epoch under way ends, or the run if that ends first."""
        return self.step_schedule.at_epoch(self.start.epoch + 1)

    @property
    def epoch_batches(self) -> int:
        """The number of batches in the whole epoch under way."""
        return self.start.index + self.epoch_end.batches - self.start.batches


def plan_of(data: OpenData, topology: Topology, tokens: int) -> Plan:
    """Return the plan of a run that has trained on `tokens`. Raise if a phase that is not over lacks rows."""
    options, is_endless = data.options, data.source.is_endless
    max_tokens = None if options.max_tokens is None else math.ceil(options.max_tokens)
    plan = Plan(topology, data.row_tokens, data.epoch_rows, is_endless, options.shapes, options.skips, max_tokens)
    plan = dataclasses.replace(plan, balance=data.batch_cost if options.balance else None)
    for start in [tokens, *(shape.after_tokens for shape in plan.shapes if shape.after_tokens > tokens)]:
        batching = plan.batching(start)
        size, ranks, parts = batching.batch_size, batching.ranks, batching.parts
        if size * ranks % parts:
            raise NoBatch(
                f"A phase has seq_len={options.seq_len // parts} and batch_size={size}, which on "
                f"{counted(ranks, 'rank')} is no whole number of rows of seq_len={options.seq_len}. "
                f"Make its batch_size a multiple of {parts // math.gcd(parts, ranks)}."
            )
        batches = topology.accumulate if topology.has_whole_steps else 1
        needed_rows = 1 if max_tokens else batches * batching.global_batch  # under a budget, a batch may span passes
        if not is_endless and data.epoch_rows < needed_rows:
            (member,) = data.members.values()
            raise NoBatch(shortage(member.train, options, size, ranks, parts, batches))
    return plan


def schedule_at(
    data: OpenData, shuffles: Mapping[str, Shuffle], cursor: Cursor, past: Sequence[Change], restarted: Sequence[str]
) -> Schedule:
    """Return a schedule that is valid for the rows before `cursor`.

    Where a Mix's later phases start depends on the topology, so `run_schedule_of` settles that.
    """
    for name, member in data.members.items():
        if data.source.is_mix and not data.sizes[name] and data.source.trains_on(name):
            problem = shortage(member.train, data.options, 1, 1)
            raise DataError(f'Mix source "{name}": {problem} Or give it the weight 0.')

    def position_at(tokens: int, _: bool) -> int:
        return cursor.consumed - (cursor.tokens - tokens) // data.row_tokens

    return data.source.schedule(shuffles, position_at, cursor.consumed, past, restarted)


def run_schedule_of(data: OpenData, plan: Plan, start: Start, before: Schedule) -> RunSchedule:
    """Return the schedule from `start` on. `before` is the schedule that led up to there."""
    position_at = functools.partial(plan.position_at, start)
    schedule = data.source.schedule(before.shuffles, position_at, start.cursor.consumed, before.changes, ())
    step_schedule = dataclasses.replace(plan, max_rows=schedule.end).step_schedule(start)
    if step_schedule.end is not None and schedule.end is not None and plan.topology.limit is None:
        _refuse_unfilled_budget(plan.max_tokens, step_schedule.end.tokens)
    return RunSchedule(start.cursor, step_schedule, schedule)


def _refuse_unfilled_budget(max_tokens: int | None, available: int) -> None:
    if available < (max_tokens or 1):
        wanted = f"max_tokens={max_tokens:,}" if max_tokens else "one optimizer step"
        lower = f"set max_tokens={available} or less, " if available else ""
        raise ConfigError(
            f"max_passes leaves too little for {wanted}: the sources that have weight run out after "
            f"{available:,} tokens. Either {lower}raise max_passes, or give weight to a source that has no cap."
        )
