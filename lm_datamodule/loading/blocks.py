"""Jobs to blocks in this process, with the disk kept one block ahead."""

import itertools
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


def gather(rows: Rows, job: Job) -> Block:
    block = rows.gather(job.rows)
    if job.shares is not None:
        for i in np.flatnonzero(job.shares[:, 1] != 1).tolist():
            targets, (first, step) = block.shifted()[i], job.shares[i]
            places = np.flatnonzero(targets != IGNORE)
            targets[np.delete(places, slice(first, None, step)) if step else places] = IGNORE
    return block


def blocks_here(rows: Rows, jobs: Iterator[Job]) -> Iterator[tuple[Job, Block]]:
    """While reads reach the disk, ask for the next block's pages before handing this one out.

    That costs a system call per row, so it stops once a block has come wholly from memory.
    """
    is_cold, is_asked, reads = True, False, disk_reads()
    for job, following in itertools.pairwise(itertools.chain(jobs, [None])):
        assert job is not None
        if is_cold and not is_asked:
            rows.read_soon(job.rows)
        block = gather(rows, job)
        is_cold, reads = (now := disk_reads()) != reads, now
        if is_asked := is_cold and following is not None:
            rows.read_soon(following.rows)
        yield job, block
