"""The training rows at a cursor."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lm_datamodule.corpus.pieces import edges_of
from lm_datamodule.errors import ConfigError
from lm_datamodule.loading.blocks import Job
from lm_datamodule.loading.data import Data
from lm_datamodule.order.pace import Cursor, Pace
from lm_datamodule.order.permutation import Ints
from lm_datamodule.order.schedule import Schedule
from lm_datamodule.rows.block import Rows

_ORDER_ROWS = 1 << 15  # computing the order has a high cost per call and a low one per row


def whole_epochs(data: Data, batch_size: int, ranks: int) -> Pace:
    needed = batch_size * ranks
    if data.epoch_rows >= needed:
        return Pace(batch_size, ranks, data.epoch_rows, data.epoch_rows // needed)
    if data.mix is None:
        raise ConfigError(data.shortage("", batch_size, ranks))
    data.schedule()
    raise ConfigError(f"An epoch of {data.epoch_rows} rows has no batch of {needed}. Set epoch_rows={needed} or more.")


def block_sizes(batches: int, largest: int) -> Iterator[int]:
    """The first is smaller, so that the first batch comes at once."""
    size = max(1, largest // 4)
    while batches > 0:
        yield min(size, batches)
        batches -= size
        size = largest


@dataclass(frozen=True)
class Epoch:
    """What is left of an epoch from `cursor` on."""

    data: Data
    schedule: Schedule | None
    cursor: Cursor
    pace: Pace

    @property
    def batches(self) -> int:
        return self.pace.epoch_batches - self.pace.index(self.cursor.position)

    def draws(self, offsets: Ints) -> Iterator[tuple[str, Ints | slice, Ints | None]]:
        """For the rows so far past the cursor: a source, which of them it gives, and its own numbers for those.

        A source that has since left the mix has no numbers.
        """
        if self.schedule is None:
            yield "", slice(None), self.data.shuffles[""].rows(self._start + offsets, self._lap)
            return
        for name, where, counts in self.schedule.draws(self._start + offsets):
            if (shuffle := self.data.shuffles.get(name)) is None:
                yield name, where, None
            else:
                laps, indices = np.divmod(counts, shuffle.size)
                yield name, where, shuffle.rows(indices, int(laps[0]) if laps[0] == laps[-1] else laps)

    def jobs(self, rows: Rows, rank: int, block_batches: int, blocks_ahead: int) -> Iterator[Job]:
        size, stride = self.pace.batch_size, self.pace.global_batch
        firsts = dict(zip(self.data.sizes, edges_of(list(self.data.sizes.values())).tolist()))
        streams = self._streaming()
        for name in streams:  # blocks that are under way must not reach into shards that are not here yet
            locality = self.data.shuffles[name].locality
            assert locality is not None
            group_rows = locality.group * self.data.sizes[name] // (len(locality.edges) - 1)
            block_batches = max(1, min(block_batches, group_rows // (4 * stride * blocks_ahead)))
        done, ready = 0, np.empty(0, np.int64)
        for batches in block_sizes(self.batches, block_batches):
            if len(ready) < batches * size:
                steps = min(self.batches - done, batches * max(1, _ORDER_ROWS // (batches * size) if done else 1))
                offsets = (np.arange(done, done + steps)[:, None] * stride + rank * size + np.arange(size)).ravel()
                ready = np.empty_like(offsets)
                for name, where, own in self.draws(offsets):
                    assert own is not None
                    ready[where] = own + firsts[name]
            for name, (index, lap) in self._places(streams, done * stride).items():
                rows.want(self.data.shuffles[name].upcoming(index, lap) + firsts[name])
            yield Job(ready[: batches * size])
            done, ready = done + batches, ready[batches * size :]

    @property
    def _start(self) -> int:
        return self.cursor.position if self.schedule is None or self.pace.overfit else self.cursor.consumed

    @property
    def _lap(self) -> int:
        return 0 if self.pace.overfit else self.cursor.lap

    def _streaming(self) -> list[str]:
        members = self.data.members.items()
        return [name for name, m in members if m.locality is not None and m.splits["train"].stream.corpus.remote.any()]

    def _places(self, names: list[str], offset: int) -> dict[str, tuple[int, int]]:
        """How far into which lap these sources are, `offset` rows past the cursor."""
        position = self._start + offset
        if self.schedule is None or not names:
            return dict.fromkeys(names, (position, self._lap))
        cursors, active = self.schedule.cursors(position), self.schedule.at(position)["weights"]
        return {name: divmod(cursors[name], self.data.sizes[name])[::-1] for name in names if name in active}
