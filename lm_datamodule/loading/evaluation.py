"""Evaluation rows, dealt so that every target counts once and every rank gets the same number of full batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import DataError
from lm_datamodule.corpus.splits import Split
from lm_datamodule.loading.blocks import BlockRequest
from lm_datamodule.loading.eval_order import EvalOrder
from lm_datamodule.loading.training import block_sizes
from lm_datamodule.rows.block import Rows


@dataclass(frozen=True)
class EvalPlan:
    """Batch j, counted over all ranks, goes to rank `j % ranks` at step `j // ranks`."""

    split: Split
    order: EvalOrder
    rows: Rows
    batch_size: int
    ranks: int
    predicting: bool

    @cached_property
    def steps(self) -> int:
        if not self.order.count:
            raise DataError(
                f"The {self.split} split has no targets: it is a single token, or all its examples were dropped. "
                f"Raise seq_len or {self.split}_fraction, or set it to 0 and name no {self.split}_path."
            )
        return -(-self.order.count // (self.batch_size * self.ranks))

    def check(self) -> None:
        """Raise now what the first batch would."""
        if self.order.count < self.steps * self.ranks:
            _ = self._divided

    def requests(self, rank: int, block_batches: int, done: int) -> Iterator[BlockRequest]:
        for steps in block_sizes(self.steps - done, block_batches):
            batches = np.arange(done, done + steps) * self.ranks + rank
            firsts, counts, target_slices = self._batches(batches)
            slots = np.arange(self.batch_size)
            is_real = (slots < counts[:, None]).ravel()
            positions = (firsts[:, None] + slots % np.maximum(counts, 1)[:, None]).ravel()
            target_slices = target_slices.repeat(self.batch_size, 0) * is_real[:, None]
            row_ids = np.where(is_real, positions, -1) if self.predicting else None
            yield BlockRequest(self.order.rows(positions), target_slices, row_ids)
            done += steps

    def _batches(self, batches: Ints) -> tuple[Ints, Ints, Ints]:
        """Each batch's first position, its number of real rows, and which share of their targets it keeps."""
        each, extra = divmod(self.order.count, self.steps * self.ranks)
        target_slices = np.tile([0, 1], (len(batches), 1))
        if each:
            return batches * each + np.minimum(batches, extra), each + (batches < extra), target_slices
        if self.predicting:  # a row is predicted once, whole
            return np.minimum(batches, extra - 1), (batches < extra).astype(np.int64), target_slices
        first, tail = self._divided
        positions, is_late = batches.copy(), batches >= first
        positions[is_late], target_slices[is_late] = (
            tail[batches[is_late] - first, 0],
            tail[batches[is_late] - first, 1:],
        )
        return positions, np.ones_like(batches), target_slices

    @cached_property
    def _divided(self) -> tuple[int, Ints]:
        """With fewer rows than batches, the last rows each serve several.

        Gives the first such batch, and from there on each batch's position, share and number of target_slices.
        """
        position, spare = self.order.count, self.steps * self.ranks - self.order.count
        tail: list[tuple[int, int, int]] = []
        while spare and not self.predicting:
            if not position:
                raise DataError(
                    f"The {self.split} split has {len(tail)} targets, too few for {len(tail) + spare} batches on "
                    f"{self.ranks} ranks. Hold out more, or evaluate on fewer devices."
                )
            position -= 1
            row = self.order.rows(np.array([position]))
            copies = min(spare + 1, int(self.rows.gather(row).counted()[0]))
            tail[:0] = [(position, share, copies) for share in range(copies)]
            spare -= copies - 1
        return position, np.array(tail, np.int64)
