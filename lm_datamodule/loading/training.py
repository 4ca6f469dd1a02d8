"""One rank's rows of an epoch, as requests for blocks."""

import itertools
from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of
from lm_datamodule.loading.blocks import BlockRequest, block_sizes
from lm_datamodule.loading.epoch import Epoch
from lm_datamodule.loading.loss_divisor import is_each_batch_a_step, loss_divisors
from lm_datamodule.order.shuffle import Locality
from lm_datamodule.rows.block import Rows

_ORDER_ROWS = 1 << 15  # computing the order has a high cost per call and a low one per row


def block_requests(
    epoch: Epoch, rows: Rows, rank: int, block_batches: int, blocks_ahead: int
) -> Iterator[BlockRequest]:
    """Up to `blocks_ahead` blocks of at most `block_batches` batches may be under way at once."""
    data, batch_size, global_batch = epoch.data, epoch.batching.batch_size, epoch.batching.global_batch
    first_rows = dict(zip(data.sizes, edges_of(list(data.sizes.values())).tolist()))
    streamed = _streamed_members(epoch)
    for name, locality in streamed.items():  # the blocks under way must not reach into shards that are not here yet
        group_rows = locality.group * data.sizes[name] // (len(locality.edges) - 1)
        block_batches = max(1, min(block_batches, group_rows // (4 * global_batch * blocks_ahead)))
    if data.has_masks:  # a block's divisors take the order of all ranks
        block_batches = max(1, min(block_batches, 4 * _ORDER_ROWS // global_batch))
    divisors = None if is_each_batch_a_step(epoch) else loss_divisors(epoch, block_batches)

    done, ready = 0, np.empty(0, np.int64)
    for batches in block_sizes(epoch.batches, block_batches):
        if len(ready) < batches * batch_size:
            blocks = max(1, _ORDER_ROWS // (batches * batch_size)) if done else 1
            ready = _own_rows(epoch, rank, np.arange(done, min(epoch.batches, done + blocks * batches)), first_rows)
        for name, (lap, index) in epoch.places(done * global_batch).items() if streamed else ():
            if name in streamed:
                rows.start_downloads(data.shuffles[name].upcoming(index, lap) + first_rows[name])
        own_divisors = None if divisors is None else list(itertools.islice(divisors, batches))
        yield BlockRequest(ready[: batches * batch_size], loss_divisors=own_divisors)
        done, ready = done + batches, ready[batches * batch_size :]


def _own_rows(epoch: Epoch, rank: int, batches: Ints, first_rows: dict[str, int]) -> Ints:
    """This rank's rows in these batches of the epoch, numbered one member after the other."""
    size = epoch.batching.batch_size
    offsets = (batches[:, None] * epoch.batching.global_batch + rank * size + np.arange(size)).ravel()
    numbers = np.empty_like(offsets)
    for name, slots, rows in epoch.draws(offsets):
        assert rows is not None
        numbers[slots] = rows + first_rows[name]
    return numbers


def _streamed_members(epoch: Epoch) -> dict[str, Locality]:
    """Those whose remote shards are downloaded a group at a time."""
    trains = {name: member.train for name, member in epoch.data.members.items()}
    return {
        name: train.locality for name, train in trains.items() if train.locality and train.stream.corpus.remote.any()
    }
