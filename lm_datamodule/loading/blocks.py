"""Jobs to blocks in this process, with the disk kept one block ahead."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lm_datamodule.memory import disk_reads
from lm_datamodule.order.permutation import Ints
from lm_datamodule.rows.block import IGNORE, Block, Rows


class Job(NamedTuple):
    rows: Ints
    shares: Ints | None = None
    """[rows, 2]: of a row's targets, keep every `shares[i, 1]`-th from number `shares[i, 0]`. (0, 0) keeps none."""
    row_ids: Ints | None = None


class Gatherer:
    """While reads reach the disk, it asks for all of a block's pages at once, so that they come in the background.

    That costs a system call per row, so it stops once a block has come wholly from memory.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._is_cold, self._reads = True, 0

    def block(self, job: Job, is_asked_for: bool = False) -> Block:
        if not is_asked_for:
            self._reads = disk_reads()
            self._ask_for(job)
        block = self.rows.gather(job.rows)
        self._is_cold, self._reads = (now := disk_reads()) != self._reads, now
        for i, first, step in [] if job.shares is None else _divided(job.shares):
            columns = np.flatnonzero(block.shifted()[i] != IGNORE)
            columns = np.delete(columns, slice(first, None, step)) if step else columns
            block.mask(np.full_like(columns, i), columns)
        return block

    def blocks(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Block]]:
        """Each block is asked for while the one before it is being used."""
        job, is_asked_for = next(jobs, None), False
        while job is not None:
            block, following = self.block(job, is_asked_for), next(jobs, None)
            is_asked_for = following is not None and self._ask_for(following)
            yield job, block
            job = following

    def _ask_for(self, job: Job) -> bool:
        if self._is_cold:
            self.rows.read_soon(job.rows)
        return self._is_cold


def _divided(shares: Ints) -> list[list[int]]:
    rows = np.flatnonzero(shares[:, 1] != 1)
    return np.column_stack([rows, shares[rows]]).tolist()  # type: ignore[no-any-return]
