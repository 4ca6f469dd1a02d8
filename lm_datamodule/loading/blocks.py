"""Jobs to blocks in this process, ahead of their use."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.memory import disk_reads
from lm_datamodule.base.prefetch import read_ahead
from lm_datamodule.rows.block import IGNORE, Block, Rows


class Job(NamedTuple):
    rows: Ints
    shares: Ints | None = None
    """[rows, 2]: of a row's targets, keep every `shares[i, 1]`-th from number `shares[i, 0]`. (0, 0) keeps none."""
    row_ids: Ints | None = None
    loss_divisors: list[float] | None = None
    """One for each batch. None means each batch's own number of targets."""


class Gatherer:
    def __init__(self, rows: Rows, prefers_thread: bool = False) -> None:
        """`prefers_thread` uses the thread from memory too."""
        self._rows, self._is_cold, self._prefers_thread = rows, True, prefers_thread

    def block(self, job: Job) -> Block:
        """While reads reach the disk, ask for all pages at once. That costs a call per row, so only then."""
        reads = disk_reads()
        if self._is_cold:
            self._rows.read_soon(job.rows)
        block = self._rows.gather(job.rows)
        self._is_cold = disk_reads() != reads
        for i, first, step in [] if job.shares is None else _divided(job.shares):
            columns = np.flatnonzero(block.shifted()[i] != IGNORE)
            columns = np.delete(columns, slice(first, None, step)) if step else columns
            block.mask(np.full_like(columns, i), columns)
        return block

    def blocks(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Block]]:
        """Once reads have reached the disk, a thread gathers each block while the one before it is being used."""
        for job in jobs:
            ready = job, self.block(job)
            if self._is_cold or self._prefers_thread:
                with read_ahead((job, self.block(job)) for job in jobs) as later:
                    yield from itertools.chain([ready], later)
                return
            yield ready


def _divided(shares: Ints) -> list[list[int]]:
    rows = np.flatnonzero(shares[:, 1] != 1)
    return np.column_stack([rows, shares[rows]]).tolist()  # type: ignore[no-any-return]
