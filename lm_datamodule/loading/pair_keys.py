"""What a batch of pairs has beyond any other: its lines in TRL's order, and the side that each target is of."""

from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.rows.block import IGNORE, Block, lines_of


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
    """Sides are first numbered through the block, with or without targets, and then within each batch."""
    lines = len(block.tokens)
    if lines > rows:  # padded: in each batch, all the chosen sides come first
        order = np.arange(lines).reshape(-1, batch_size, 2).transpose(0, 2, 1).ravel()
        block = Block(**{name: array[order] for name, array in vars(block).items() if array is not None})
        sides, pairs_before_row = order[:, None].astype(np.int32), np.arange(rows + 1)
    else:
        assert block.document_ids is not None and block.lengths is not None
        order, last_sides = np.arange(lines), block.document_ids[np.arange(lines), block.lengths - 1]
        pairs_before_row = edges_of((last_sides.astype(np.int64) + 1) // 2)
        sides = block.document_ids + 2 * pairs_before_row[:-1, None].astype(np.int32)
    sides = np.where(block.writable_targets() != IGNORE, sides, -1)
    has_target = np.zeros(2 * pairs_before_row[-1] + 1, bool)  # the last entry is for -1
    has_target[sides] = True
    counted_before = edges_of((has_target[:-1:2] | has_target[1::2]).astype(np.int64))
    batch_edges = pairs_before_row[::batch_size]
    numbers = counted_before[:-1] - counted_before[batch_edges[:-1]].repeat(np.diff(batch_edges))
    side_ids = np.append(lines_of(numbers, 2), -1).astype(np.int32)[sides]
    return PairedBlock(block, order * rows // lines, side_ids, np.diff(counted_before[batch_edges]).tolist())
