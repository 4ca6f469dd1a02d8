"""What a batch of pairs has beyond any other: its lines in TRL's order, and the side that each target is of."""

from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.rows.block import IGNORE, Block


class PairedBlock(NamedTuple):
    """A block of pairs, ready to be cut into batches."""

    block: Block
    rows: Ints
    """The requested row that each line is of."""
    side_ids: Array
    """[lines, T]: 2i at the targets of the chosen side of its batch's pair i, 2i + 1 for the rejected, and else -1."""
    pair_counts: list[int]
    """For each batch. Filler has no targets, and is no pair."""


def paired(block: Block, rows: int, batch_size: int) -> PairedBlock:
    lines = len(block.tokens)
    if lines > rows:  # padded: in each batch, all the chosen sides come first
        order = np.arange(lines).reshape(-1, batch_size, 2).transpose(0, 2, 1).ravel()
        block = Block(**{name: array[order] for name, array in vars(block).items() if array is not None})
        side_ids = (order % (2 * batch_size))[:, None].astype(np.int32)
        pairs = (block.target_counts() > 0).reshape(-1, 2 * batch_size)[:, :batch_size]
    else:
        assert block.document_ids is not None and block.lengths is not None
        order, sides = np.arange(lines), block.document_ids[np.arange(lines), block.lengths - 1].astype(np.int32) + 1
        pairs = np.where(block.target_counts() > 0, sides // 2, 0).reshape(-1, batch_size)
        side_ids = block.document_ids + 2 * (pairs.cumsum(1) - pairs).reshape(-1, 1).astype(np.int32)
    side_ids = np.where(block.writable_targets() != IGNORE, side_ids, -1)
    return PairedBlock(block, order * rows // lines, side_ids, pairs.sum(1).tolist())
