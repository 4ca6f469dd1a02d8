"""What a batch of pairs has beyond any other: its lines in TRL's order, and the side that each target is of."""

from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.rows.block import IGNORE, Block


class PairedBlock(NamedTuple):
    """A block of pairs, ready to be cut into batches."""

    block: Block
    rows: Ints
    """The requested row that each line is of."""
    side_ids: Array
    """[lines, T]: 2i at the targets of the chosen side of its batch's pair i, 2i + 1 for the rejected, and else -1."""
    pair_counts: list[int]
    """For each batch. Filler and masked pairs have no targets, and do not count."""


def paired(block: Block, rows: int, batch_size: int) -> PairedBlock:
    lines = len(block.tokens)
    if lines > rows:  # padded: in each batch, all the chosen sides come first
        numbers, pair_counts = _numbered(block.target_counts() > 0, np.arange(0, lines + 1, 2 * batch_size))
        order = np.arange(lines).reshape(-1, batch_size, 2).transpose(0, 2, 1).ravel()
        block = Block(**{name: array[order] for name, array in vars(block).items() if array is not None})
        is_target, side_ids = block.writable_targets() != IGNORE, numbers[order, None]
    else:
        assert block.position_ids is not None
        is_target, starts = block.writable_targets() != IGNORE, np.flatnonzero(block.position_ids == 0)
        batch_edges = starts.searchsorted(np.arange(0, lines + 1, batch_size) * is_target.shape[1])
        numbers, pair_counts = _numbered(np.logical_or.reduceat(is_target.ravel(), starts), batch_edges)
        order, side_ids = np.arange(lines), numbers.repeat(np.diff(starts, append=is_target.size)).reshape(lines, -1)
    return PairedBlock(block, order * rows // lines, np.where(is_target, side_ids, -1), pair_counts)


def _numbered(has_targets: Array, batch_edges: Ints) -> tuple[Array, list[int]]:
    """Each side's number among those of its batch that have targets, and each batch's pairs."""
    before = edges_of(has_targets.astype(np.int64))
    numbers = before[:-1] - before[batch_edges[:-1]].repeat(np.diff(batch_edges))
    return numbers.astype(np.int32), (np.diff(before[batch_edges]) // 2).tolist()
