"""From the depths of a block's positions to the keys that each query may see."""

import numpy as np

from lm_datamodule.base.arrays import Array, Ints


def attention_ends(depths: Array, lengths: Ints) -> Array:
    """Return for each position the column after its last descendant. Padding has none.

    `depths` are the `position_ids` of trees in depth-first order, and a plain document is a tree with no branch.
    """
    ends = np.tile(np.arange(1, depths.shape[1] + 1, dtype=np.int32), (len(depths), 1))
    for line, length in enumerate(lengths.tolist()):
        line_depths = depths[line, :length].astype(np.int32)
        firsts = np.flatnonzero(np.diff(line_depths, prepend=-2) != 1)
        # The unbranched runs on the path from the root: the first column and depth of each, and the depth after it.
        path: list[tuple[int, int, int]] = []
        columns = [*firsts.tolist(), length]
        for column, stop, depth in zip(columns, [*columns[1:], length], [*line_depths[firsts].tolist(), 0]):
            while path and path[-1][2] > depth:
                first, low, high = path.pop()
                ends[line, first + max(0, depth - low) : first + high - low] = column
                if low < depth:
                    path.append((first, low, depth))
            path.append((column, depth, depth + stop - column))
    return ends
