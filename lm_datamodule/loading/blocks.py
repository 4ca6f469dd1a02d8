"""Requests to blocks in this process, ahead of their use."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.memory import disk_reads
from lm_datamodule.base.prefetch import prefetch
from lm_datamodule.rows.block import IGNORE, Block, Rows


class BlockRequest(NamedTuple):
    """The rows of a block, and what its batches need that the rows do not say."""

    rows: Ints
    target_slices: Ints | None = None
    """[rows, 2]: the start and step of the slice of its targets that each row keeps. A step of 0 keeps none."""
    row_ids: Ints | None = None
    loss_divisors: list[float] | None = None
    """One for each batch. None means each batch's own number of targets."""
    parts: int = 1
    """Above 1, `rows` are numbers among the rows that are divided into so many parts each."""


def block_sizes(batches: int, largest: int) -> Iterator[int]:
    """The batches in each block. Of several blocks the first is smaller, so that the first batch comes at once."""
    size = max(1, largest // 4) if batches > largest else largest
    while batches > 0:
        yield min(size, batches)
        batches -= size
        size = largest


class Gatherer:
    """Answers requests with blocks."""

    def __init__(self, rows: Mapping[int, Rows], prefers_thread: bool = False) -> None:
        """`rows` go by a request's `parts`. With `prefers_thread`, use a thread even when no read reaches the disk."""
        self._rows, self._is_cold, self._prefers_thread = rows, True, prefers_thread

    def block(self, request: BlockRequest) -> Block:
        """Gather one block. While reads reach the disk, first ask for all its pages, which costs a call per row."""
        rows, reads = self._rows[request.parts], disk_reads()
        if self._is_cold:
            rows.read_soon(request.rows)
        block = rows.gather(request.rows)
        self._is_cold = disk_reads() != reads
        if request.target_slices is not None:
            _slice_targets(block, request.target_slices.repeat(len(block.tokens) // len(request.rows), 0))
        return block

    def blocks(self, requests: Iterator[BlockRequest]) -> Iterator[tuple[BlockRequest, Block]]:
        """Once reads have reached the disk, a thread gathers each block while the one before it is being used."""
        for request in requests:
            ready = request, self.block(request)
            if self._is_cold or self._prefers_thread:
                with prefetch((request, self.block(request)) for request in requests) as later:
                    yield from itertools.chain([ready], later)
                return
            yield ready


def _slice_targets(block: Block, slices: Ints) -> None:
    for row in np.flatnonzero(slices[:, 1] != 1).tolist():
        first, step = slices[row].tolist()
        columns = np.flatnonzero(block.writable_targets()[row] != IGNORE)
        dropped = np.delete(columns, slice(first, None, step)) if step else columns
        block.mask(np.full_like(dropped, row), dropped)
