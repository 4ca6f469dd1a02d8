"""From a step of a run to its rows, and from each row to its files. Nothing is replayed."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.corpus.indexed_corpus import Place
from lm_datamodule.feed import Feed
from lm_datamodule.loading.balanced_steps import balanced_offsets
from lm_datamodule.loading.rank_topology import RankTopology
from lm_datamodule.loading.schedule_slice import ScheduleSlice
from lm_datamodule.order.step_schedule import StepSchedule
from lm_datamodule.reports.text_runs import Kind, runs_of_line
from lm_datamodule.resume.restore import new_run, restored_run
from lm_datamodule.resume.state import state_in
from lm_datamodule.rows.grouped import divided
from lm_datamodule.sources.open_data import OpenData


@dataclass(frozen=True)
class TracedRow:
    """One row of a step. If its source has since left the Mix or restarted, only the source's name is known."""

    step: int
    batch: int | None
    """Which of the step's accumulated batches it was in, from 0."""
    rank: int | None
    """None, as is `batch`, in a balanced step of which some row is no longer known."""
    source: str
    row: int | None = None
    """Its number among the source's training rows, in corpus order."""
    places: list[Place] = field(default_factory=list)
    input_ids: list[int] = field(default_factory=list, repr=False)
    """For a padded pair, the chosen side's line is followed by the rejected side's."""
    targets: list[int] = field(default_factory=list, repr=False)
    runs: list[tuple[Kind, str]] = field(default_factory=list, repr=False)
    """The text, by whether it is a target, with the boundaries, the padding and spelt-out special tokens marked."""
    part: int | None = None
    """Which part of the row this is, from 0, in a phase with a shorter `seq_len`."""

    @property
    def text(self) -> str:
        """The decoded tokens, or their ids where there is no tokenizer."""
        return "".join(text for kind, text in self.runs if kind in ("loss", "masked"))


def trace_step(feed: Feed, checkpoint: Any, step: int, rank_topology: RankTopology) -> list[TracedRow]:
    """Return the rows of a step of the checkpoint's run, or else of a new run.

    A run that has not begun is taken to have this `rank_topology`.
    """
    state = None if checkpoint is None else state_in(checkpoint)
    data = feed.data_for(state)
    run = new_run(data) if state is None else restored_run(state, data, False, "Trace with the config of that run.")
    topology = run.history.topology or rank_topology.topology(feed.batch_size)
    past = run.segments_before(run.cursor)
    run_schedule = run.run_schedule(topology, None if past and past[-1].batching.step_offset else run.cursor)
    step_schedule = StepSchedule(past + run_schedule.step_schedule.segments, run_schedule.step_schedule.end)
    first = step_schedule.segments[0].start if step_schedule.segments else run.cursor
    if step < first.step:
        raise ConfigError(f"This data starts at step {first.step}, so step {step} cannot be traced in it.")
    if step_schedule.end is not None and step >= step_schedule.end.step:
        raise ConfigError(
            f"This run has {step_schedule.end.step:,} steps, which count from 0, so there is no step {step}."
        )
    batches = range(step_schedule.at_step(step).batches, step_schedule.at_step(step + 1).batches)
    rows: list[TracedRow] = []
    for number, batch in enumerate(batches):
        ((segment, _),) = step_schedule.between(batch, batch + 1)
        rows += _trace_batch(ScheduleSlice(data, run_schedule.schedule, *segment, 1), step, number)
    (first_segment, _), *_ = step_schedule.between(batches.start, batches.stop)
    if first_segment.batching.balance:
        return _as_dealt(rows, ScheduleSlice(data, run_schedule.schedule, *first_segment, len(batches)))
    return rows


def _as_dealt(rows: list[TracedRow], step: ScheduleSlice) -> list[TracedRow]:
    """Return the rows of a balanced step, which are given in the run's order, in the places that they were dealt."""
    if any(row.row is None for row in rows):  # the deal depends on the cost of every row
        return [replace(row, batch=None, rank=None) for row in rows]
    offsets = np.concatenate(list(balanced_offsets(step, 1)), axis=None).tolist()
    return [replace(rows[offset], batch=place.batch, rank=place.rank) for place, offset in zip(rows, offsets)]


def _trace_batch(schedule_slice: ScheduleSlice, step: int, batch: int) -> list[TracedRow]:
    batching, traced = schedule_slice.batching, {}
    offsets = np.arange(batching.global_batch)
    for name, slots, rows in schedule_slice.draws(offsets):
        for i, offset in enumerate(offsets[slots].tolist()):
            for part in range(batching.parts):
                known: dict[str, Any] = {"source": name}
                if rows is not None:
                    known = _describe(schedule_slice.data, name, int(rows[i]), part, batching.parts)
                line = offset * batching.parts + part
                traced[line] = TracedRow(step, batch, line // batching.batch_size, **known)
    return [traced[line] for line in sorted(traced)]


def sample_rows(data: OpenData, count: int) -> list[TracedRow]:
    """Return the first `count` rows that each source gives in a new run."""
    return [
        TracedRow(0, 0, 0, **_describe(data, name, row))
        for name, shuffle in data.shuffles().items()
        if shuffle.size and count
        for row in shuffle.rows(np.arange(min(count, shuffle.size)), 0).tolist()
    ]


def _describe(data: OpenData, name: str, row: int, part: int = 0, parts: int = 1) -> dict[str, Any]:
    """Return the fields of a `TracedRow` that follow from the row alone."""
    group, row_in_group = data.members[name].train.holding(row)
    rows, number = divided(group.rows, parts), row_in_group * parts + part
    assert rows is not None
    block = rows.gather(np.array([number]))
    codec = data.vocabulary.codec if data.vocabulary.size is not None else None
    runs = runs_of_line(block, 0, codec)
    for line in range(1, len(block.tokens)):
        runs += [("boundary", ""), *runs_of_line(block, line, codec)]
    ranges, index = rows.ranges(number), group.indexed_corpus.index
    if data.source.group_size > 1 and index is not None:  # the documents of a pair have one place
        ranges = [found for found in ranges if index["opens_record"][index["starts"].searchsorted(found[0])]]
    places = (place for start, stop in ranges for place in group.indexed_corpus.places(start, stop))
    return {
        "source": name,
        "row": row,
        "part": part if parts > 1 else None,
        "places": list(places),
        "input_ids": block.tokens[:, :-1].ravel().tolist(),
        "targets": block.writable_targets().ravel().tolist(),
        "runs": runs,
    }
