"""The targets of each optimizer step, or its pairs, which every rank counts alone from the order."""

from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.loading.schedule_slice import ScheduleSlice
from lm_datamodule.rows.block import SourceRows, lines_of
from lm_datamodule.rows.grouped import divided


def loss_divisors(schedule_slice: ScheduleSlice, batches_at_once: int) -> Iterator[float]:
    """For each batch of the slice: the targets of its optimizer step on all ranks, over `ranks * accumulate`."""
    batching, accumulate = schedule_slice.batching, schedule_slice.batching.accumulate
    batches_per_call = max(1, batches_at_once // accumulate) * accumulate
    # The first step may have begun before the cursor, and the last may be short.
    for first in range(-batching.place_in_step(schedule_slice.cursor.index), schedule_slice.batches, batches_per_call):
        step_starts = np.arange(first, min(first + batches_per_call, schedule_slice.batches), accumulate)
        batch_edges = np.append(step_starts, first + batches_per_call).clip(0, schedule_slice.batches)
        row_edges = batch_edges * batching.global_batch
        if first <= 0:
            row_edges[0] -= schedule_slice.accumulated_rows
        divisors = np.maximum(1, _step_targets(schedule_slice, row_edges)) / (batching.ranks * accumulate)
        yield from divisors.repeat(np.diff(batch_edges)).tolist()


def is_each_batch_a_step(schedule_slice: ScheduleSlice) -> bool:
    """Then a batch's own number of targets is its divisor, and nothing needs counting twice."""
    batching = schedule_slice.batching
    is_exact = all(
        batching.global_batch <= member.train.rows.countable_rows for member in schedule_slice.data.members.values()
    )
    return is_exact and batching.ranks == batching.accumulate == 1 and not schedule_slice.accumulated_rows


def _step_targets(schedule_slice: ScheduleSlice, edges: Ints) -> Array:
    """The targets of the steps that lie between these offsets."""
    if not schedule_slice.data.has_masks:
        return np.diff(edges) * schedule_slice.batching.seq_len
    steps = np.arange(len(edges) - 1).repeat(np.diff(edges))
    totals = np.zeros(len(edges) - 1)
    for name, slots, rows in schedule_slice.draws(np.arange(edges[0], edges[-1])):
        assert rows is not None
        source = schedule_slice.data.members[name].train.rows
        totals += _targets_by_step(source, rows, steps[slots], len(totals), schedule_slice.batching.parts)
    return totals


def _targets_by_step(source: SourceRows, rows: Ints, steps: Ints, step_count: int, parts: int) -> Array:
    """The targets that one source's `rows` give to each step. `steps` says which step each row is in, and ascends.

    A step with too many rows to count is estimated from evenly spaced ones. They depend on the step's rows alone, and
    so not on how ranks and batches divide it.
    """
    sizes = np.bincount(steps, minlength=step_count)
    if sizes.max() > source.countable_rows:
        spacings = np.ceil(sizes / source.countable_rows).astype(np.int64)
        is_counted = (np.arange(len(steps)) - edges_of(sizes)[steps]) % spacings[steps] == 0
        rows, steps = rows[is_counted], steps[is_counted]
    scales = sizes / np.maximum(1, np.bincount(steps, minlength=step_count))
    if parts > 1 and len(rows):  # masks leave each part a target, and so count otherwise than in whole rows
        source, rows, steps = divided(source, parts) or source, lines_of(rows, parts), steps.repeat(parts)
    return np.bincount(steps, source.count_loss_terms(rows), step_count) * scales
