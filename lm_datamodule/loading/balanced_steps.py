"""Which of its step's rows each rank takes in each batch under `balance`, and what those rows cost."""

import itertools
from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.loading.schedule_slice import ScheduleSlice
from lm_datamodule.order.balance import Cost, deal
from lm_datamodule.rows.block import lines_of
from lm_datamodule.rows.grouped import divided


def balanced_offsets(schedule_slice: ScheduleSlice, batches_at_once: int) -> Iterator[Ints]:
    """For each batch of the slice, [ranks, batch_size]: the offsets of its rows, or of its parts of rows.

    A step that began before the cursor is dealt whole, as it was then. So an offset may be negative.
    """
    batching, cost = schedule_slice.batching, schedule_slice.batching.balance
    assert cost is not None
    size, accumulate = batching.batch_size * batching.ranks, batching.accumulate
    first = -(schedule_slice.accumulated_rows // batching.global_batch)
    second = accumulate - batching.place_in_step(schedule_slice.cursor.index)
    starts = itertools.chain([first], range(second, schedule_slice.batches, accumulate), [schedule_slice.batches])
    steps = itertools.pairwise(starts)
    while some_steps := list(itertools.islice(steps, max(1, batches_at_once // accumulate))):
        low, high = some_steps[0][0], some_steps[-1][1]
        costs = row_costs(schedule_slice, low, high, cost)
        for start, stop in some_steps:
            dealt = deal(costs[(start - low) * size : (stop - low) * size], batching.ranks, batching.batch_size, cost)
            yield from dealt[max(0, -start) :] + start * size


def row_costs(schedule_slice: ScheduleSlice, first_batch: int, stop_batch: int, cost: Cost) -> Ints:
    """Return the cost of each row of these batches on all ranks, or of each part of a row, in the run's order."""
    data, batching = schedule_slice.data, schedule_slice.batching
    offsets = np.arange(first_batch * batching.global_batch, stop_batch * batching.global_batch)
    pairs = np.empty((len(offsets), batching.parts, data.source.lines_per_row), np.int64)
    for name, slots, rows in schedule_slice.draws(offsets):
        source = divided(data.members[name].train.rows, batching.parts)
        assert rows is not None and source is not None
        pairs[slots] = source.attention_pairs(lines_of(rows, batching.parts)).reshape(-1, *pairs.shape[1:])
    if cost == "attention":
        return pairs.sum(2).ravel()  # type: ignore[no-any-return]
    # Such a line is one document, whose n inputs make n (n + 1) / 2 pairs.
    return np.sqrt(2 * pairs.max(2).ravel()).astype(np.int64)  # type: ignore[no-any-return]
