"""The training rows at a cursor."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.loading.blocks import BlockRequest
from lm_datamodule.order.batching import Batching, Cursor
from lm_datamodule.order.schedule import Draw, Schedule
from lm_datamodule.rows.block import Rows, SourceRows
from lm_datamodule.sources.open_data import OpenData

_ORDER_ROWS = 1 << 15  # computing the order has a high cost per call and a low one per row


def block_sizes(batches: int, largest: int) -> Iterator[int]:
    """The first is smaller, so that the first batch comes at once."""
    size = max(1, largest // 4)
    while batches > 0:
        yield min(size, batches)
        batches -= size
        size = largest


def targets_by_step(source: SourceRows, rows: Ints, steps: Ints, step_count: int) -> Array:
    """The targets that `rows` give to each step. `steps` says which step each row is in, and ascends.

    A step with too many rows to count is estimated from evenly spaced ones. They depend on the step's rows alone, and
    so not on how ranks and batches divide it.
    """
    sizes = np.bincount(steps, minlength=step_count)
    if sizes.max() > source.countable_rows:
        spacings = np.ceil(sizes / source.countable_rows).astype(np.int64)
        is_counted = (np.arange(len(steps)) - edges_of(sizes)[steps]) % spacings[steps] == 0
        rows, steps = rows[is_counted], steps[is_counted]
    scales = sizes / np.maximum(1, np.bincount(steps, minlength=step_count))
    return np.bincount(steps, source.count_targets(rows), step_count) * scales


@dataclass(frozen=True)
class Epoch:
    """What is left of an epoch from `cursor` on."""

    data: OpenData
    schedule: Schedule
    cursor: Cursor
    batching: Batching
    accumulated_rows: int = 0
    """The rows before the cursor that belong to the optimizer step under way."""

    @property
    def batches(self) -> int:
        return self.batching.epoch_batches - self.batching.index(self.cursor.position)

    def draws(self, offsets: Ints) -> Iterator[Draw]:
        """The rows that lie so far past the cursor."""
        return self.schedule.draws(self._cursor_in_order, offsets)

    def requests(self, rows: Rows, rank: int, block_batches: int, blocks_ahead: int) -> Iterator[BlockRequest]:
        size, stride = self.batching.batch_size, self.batching.global_batch
        firsts = dict(zip(self.data.sizes, edges_of(list(self.data.sizes.values())).tolist()))
        streams = self._streaming()
        for name in streams:  # blocks that are under way must not reach into shards that are not here yet
            locality = self.data.shuffles[name].locality
            assert locality is not None
            group_rows = locality.group * self.data.sizes[name] // (len(locality.edges) - 1)
            block_batches = max(1, min(block_batches, group_rows // (4 * stride * blocks_ahead)))
        if self.data.has_masks:  # a block's divisors take the order of all ranks
            block_batches = max(1, min(block_batches, 4 * _ORDER_ROWS // stride))
        divisors = None if self._is_one_counted_batch_a_step() else self.loss_divisors(block_batches)
        done, ready = 0, np.empty(0, np.int64)
        for batches in block_sizes(self.batches, block_batches):
            if len(ready) < batches * size:
                steps = min(self.batches - done, batches * max(1, _ORDER_ROWS // (batches * size) if done else 1))
                offsets = (np.arange(done, done + steps)[:, None] * stride + rank * size + np.arange(size)).ravel()
                ready = np.empty_like(offsets)
                for name, where, own in self.draws(offsets):
                    assert own is not None
                    ready[where] = own + firsts[name]
            places = self.schedule.places(self._cursor_in_order, done * stride) if streams else {}
            for name in places.keys() & streams:
                lap, index = places[name]
                rows.want(self.data.shuffles[name].upcoming(index, lap) + firsts[name])
            own_divisors = None if divisors is None else list(itertools.islice(divisors, batches))
            yield BlockRequest(ready[: batches * size], loss_divisors=own_divisors)
            done, ready = done + batches, ready[batches * size :]

    def loss_divisors(self, batches_at_once: int) -> Iterator[float]:
        """For each batch: the targets of its optimizer step on all ranks, over `ranks * accumulate`."""
        batching, stop = self.batching, self.batches
        span = max(1, batches_at_once // batching.accumulate) * batching.accumulate
        for first in range(-batching.place_in_step(self.cursor.position), stop, span):
            batch_edges = np.append(np.arange(first, min(first + span, stop), batching.accumulate), first + span)
            batch_edges = batch_edges.clip(0, stop)
            row_edges = batch_edges * batching.global_batch
            row_edges[0] -= self.accumulated_rows if first <= 0 else 0
            divisors = np.maximum(1, self._step_targets(row_edges)) / (batching.ranks * batching.accumulate)
            yield from divisors.repeat(np.diff(batch_edges)).tolist()

    def _step_targets(self, edges: Ints) -> Array:
        """The targets of the steps between these offsets from the cursor."""
        if not self.data.has_masks:
            return np.diff(edges) * self.batching.seq_len
        steps = np.arange(len(edges) - 1).repeat(np.diff(edges))
        totals = np.zeros(len(edges) - 1)
        for name, where, rows in self.draws(np.arange(edges[0], edges[-1])):
            assert rows is not None
            totals += targets_by_step(self.data.members[name].train.rows, rows, steps[where], len(totals))
        return totals

    def _is_one_counted_batch_a_step(self) -> bool:
        """Then a batch's own count is the divisor, and nothing needs counting twice."""
        countable = min(member.train.rows.countable_rows for member in self.data.members.values())
        is_alone = self.batching.ranks == self.batching.accumulate == 1 and not self.accumulated_rows
        return is_alone and self.batching.batch_size <= countable

    @property
    def _cursor_in_order(self) -> Cursor:
        """When overfitting, every epoch reads the first one's rows."""
        return replace(self.cursor, lap=0, consumed=self.cursor.position) if self.batching.overfit else self.cursor

    def _streaming(self) -> list[str]:
        trains = {name: member.train for name, member in self.data.members.items()}
        return [name for name, train in trains.items() if train.locality and train.stream.corpus.remote.any()]
