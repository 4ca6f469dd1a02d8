"""One rank's rows of a slice, as requests for blocks."""

import itertools
from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of
from lm_datamodule.loading.balanced_steps import balanced_offsets
from lm_datamodule.loading.blocks import BlockRequest, block_sizes
from lm_datamodule.loading.loss_divisor import is_each_batch_a_step, loss_divisors
from lm_datamodule.loading.schedule_slice import ScheduleSlice
from lm_datamodule.order.shuffle import Locality
from lm_datamodule.rows.block import Rows

_ORDER_ROWS = 1 << 15  # computing the order has a high cost per call and a low one per row
_STREAM_TOKENS = 1 << 19  # of all ranks in one block


def block_requests(
    schedule_slice: ScheduleSlice, rows: Rows, rank: int, block_batches: int, blocks_ahead: int
) -> Iterator[BlockRequest]:
    """Up to `blocks_ahead` blocks of at most `block_batches` batches may be under way at once."""
    data, batch_size, global_batch = (
        schedule_slice.data,
        schedule_slice.batching.batch_size,
        schedule_slice.batching.global_batch,
    )
    parts, shuffles = schedule_slice.batching.parts, schedule_slice.schedule.shuffles
    first_rows = dict(zip(data.sizes, edges_of(list(data.divided_sizes(parts).values())).tolist()))
    remote = _downloaded_in_groups(schedule_slice)
    for name, locality in remote.items():  # the blocks under way must not reach into shards that are not here yet
        group_rows = locality.group * data.sizes[name] // (len(locality.edges) - 1)
        block_batches = max(1, min(block_batches, group_rows // (4 * global_batch * blocks_ahead)))
    if data.has_masks:  # a block's divisors take the order of all ranks
        block_batches = max(1, min(block_batches, 4 * _ORDER_ROWS // global_batch))
    order_rows = _ORDER_ROWS
    if data.source.is_streamed:  # the order of later rows would wait for their groups
        block_batches, order_rows = max(1, min(block_batches, _STREAM_TOKENS // (global_batch * data.row_tokens))), 0
    divisors = None if is_each_batch_a_step(schedule_slice) else loss_divisors(schedule_slice, block_batches)
    balanced = balanced_offsets(schedule_slice, block_batches) if schedule_slice.batching.balance else None

    done, ready = 0, np.empty(0, np.int64)
    for batches in block_sizes(schedule_slice.batches, block_batches):
        if balanced is not None:
            offsets = np.concatenate([batch[rank] for batch in itertools.islice(balanced, batches)])
            ready = _numbers_at(schedule_slice, offsets, first_rows)
        elif len(ready) < batches * batch_size:
            blocks = max(1, order_rows // (batches * batch_size)) if done else 1
            ahead = np.arange(done, min(schedule_slice.batches, done + blocks * batches))
            offsets = (
                (ahead[:, None] * schedule_slice.batching.ranks + rank) * batch_size + np.arange(batch_size)
            ).ravel()
            ready = _numbers_at(schedule_slice, offsets, first_rows)
        places = schedule_slice.places(done * global_batch) if remote else {}
        for name, (lap, index) in places.items():
            if name in remote:
                rows.start_downloads(shuffles[name].upcoming(index, lap) * parts + first_rows[name])
        block_divisors = None if divisors is None else list(itertools.islice(divisors, batches))
        yield BlockRequest(ready[: batches * batch_size], loss_divisors=block_divisors, parts=parts)
        done, ready = done + batches, ready[batches * batch_size :]


def _numbers_at(schedule_slice: ScheduleSlice, offsets: Ints, first_rows: dict[str, int]) -> Ints:
    """The rows at these offsets, or the parts of rows, numbered one member after the other."""
    if schedule_slice.batching.balance and (offsets[1:] < offsets[:-1]).any():  # a schedule takes them ascending
        order = offsets.argsort()
        return _numbers_at(schedule_slice, offsets[order], first_rows)[order.argsort()]
    parts, numbers = schedule_slice.batching.parts, np.empty_like(offsets)
    for name, slots, rows in schedule_slice.draws(offsets if parts == 1 else offsets // parts):
        assert rows is not None
        numbers[slots] = rows * parts + first_rows[name]
    return numbers if parts == 1 else numbers + offsets % parts


def _downloaded_in_groups(schedule_slice: ScheduleSlice) -> dict[str, Locality]:
    """Return the locality of each member whose remote shards are downloaded a group at a time."""
    trains = {name: member.train for name, member in schedule_slice.data.members.items()}
    return {
        name: train.locality for name, train in trains.items() if train.locality and train.tokens.corpus.remote.any()
    }
