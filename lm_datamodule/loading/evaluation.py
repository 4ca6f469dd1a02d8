"""Which rows of a held-out split go into which batch.

Every target counts once, every rank gets the same number of full batches, and every batch has a target,
except where rows cannot be divided.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import DataError
from lm_datamodule.corpus.splits import SPLITS
from lm_datamodule.loading.blocks import BlockRequest, block_sizes
from lm_datamodule.loading.eval_order import EvalOrder
from lm_datamodule.rows.block import Rows


class _BatchPlaces(NamedTuple):
    """What some batches hold. The rest of each is filled with copies that have no targets."""

    positions: Ints
    """The position of each batch's first row, in the order of evaluation."""
    sizes: Ints
    """How many real rows each batch has."""
    target_slices: Ints
    """[batches, 2]: as in `BlockRequest`."""


class EvalPlan:
    """Batch j, counted over all ranks, is number `j // ranks` of rank `j % ranks`. Each rank has `length` batches."""

    def __init__(
        self, name: str, order: EvalOrder, rows: Rows, batch_size: int, ranks: int, predicting: bool, divides_rows: bool
    ) -> None:
        if not order.count:
            fix = f" or {name}_fraction, or set it to 0 and name no {name}_path" if name in SPLITS else ""
            raise DataError(
                f"{_subject(name)} has no targets: it is a single token, or all its examples were dropped. "
                f"Raise seq_len (or eval_seq_len, if that is set){fix}."
            )
        self._order, self._batch_size, self._ranks, self._predicting = order, batch_size, ranks, predicting
        self._divides_rows = divides_rows
        self.length = -(-order.count // (batch_size * ranks))
        self._shared = _share_last_rows(name, order, rows, self.length * ranks if self._divides_rows else 0)

    def requests(self, rank: int, block_batches: int, done: int) -> Iterator[BlockRequest]:
        """Yield the requests of one rank, after its first `done` batches."""
        slots = np.arange(self._batch_size)
        for count in block_sizes(self.length - done, block_batches):
            batches = self._batches(np.arange(done, done + count) * self._ranks + rank)
            is_real = (slots < batches.sizes[:, None]).ravel()
            positions = (batches.positions[:, None] + slots % np.maximum(batches.sizes, 1)[:, None]).ravel()
            target_slices = batches.target_slices.repeat(self._batch_size, 0) * is_real[:, None]
            row_ids = np.where(is_real, positions, -1) if self._predicting else None
            yield BlockRequest(self._order.rows(positions), target_slices, row_ids)
            done += count

    def _batches(self, numbers: Ints) -> _BatchPlaces:
        each, extra = divmod(self._order.count, self.length * self._ranks)
        all_targets = np.tile([0, 1], (len(numbers), 1))
        if each or not self._divides_rows:  # where rows stay whole, a batch may be all filler
            positions = np.minimum(numbers * each + np.minimum(numbers, extra), self._order.count - 1)
            return _BatchPlaces(positions, each + (numbers < extra), all_targets)
        batches = _BatchPlaces(numbers.copy(), np.ones_like(numbers), all_targets)
        place = numbers - (self.length * self._ranks - len(self._shared.positions))
        batches.positions[place >= 0] = self._shared.positions[place[place >= 0]]
        batches.target_slices[place >= 0] = self._shared.target_slices[place[place >= 0]]
        return batches


def _subject(name: str) -> str:
    return f"The {name} split" if name in SPLITS else f'The evaluation set "{name}"'


def _share_last_rows(name: str, order: EvalOrder, rows: Rows, batches: int) -> _BatchPlaces:
    """The last batches, where there are fewer rows than batches. Several of them divide one row's targets."""
    position, lacking = order.count, batches - order.count
    shared: list[tuple[int, int, int]] = []
    while lacking > 0:
        if not position:
            raise DataError(
                f"{_subject(name)} has {len(shared)} targets, too few for {batches} batches on all ranks. "
                "Hold out more, or evaluate on fewer devices."
            )
        position -= 1
        copies = min(lacking + 1, int(rows.gather(order.rows(np.array([position]))).target_counts()[0]))
        shared[:0] = [(position, first, copies) for first in range(copies)]
        lacking -= copies - 1
    table = np.array(shared, np.int64).reshape(-1, 3)
    return _BatchPlaces(table[:, 0], np.ones(len(table), np.int64), table[:, 1:])
