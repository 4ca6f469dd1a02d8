"""The order in which evaluation reads a split. It depends on neither `seed`, the batch size nor the ranks."""

from typing import Self

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of
from lm_datamodule.base.hashing import order_key
from lm_datamodule.corpus.splits import Split
from lm_datamodule.order.mixture import interleave
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.rows.block import SourceRows
from lm_datamodule.sources.open_data import OpenData

_KEY = order_key("evaluation")


class EvalOrder:
    """Sources take turns in proportion to their rows, after `leading` rows of each."""

    def __init__(self, shuffles: list[Shuffle], counts: list[int], leading: int) -> None:
        """Source i gives the first `counts[i]` rows of `shuffles[i]`."""
        self._shuffles, self._counts, self._leading = shuffles, counts, leading
        self.count = sum(counts)

    @classmethod
    def mixed(cls, data: OpenData, split: Split) -> Self:
        """Any first part of it is a fair sample of the split, and holds every source early."""
        splits, options = data.splits(split), data.options
        shuffles = [Shuffle(opened.rows.count, _KEY, opened.locality) for opened in splits]
        counts = [
            shuffle.size
            if options.eval_tokens is None
            else _rows_for(options.eval_tokens, options.seq_len, opened.rows, shuffle)
            for opened, shuffle in zip(splits, shuffles)
        ]
        return cls(shuffles, counts, leading=1)

    @classmethod
    def unshuffled(cls, data: OpenData, split: Split) -> Self:
        """Every row, and each source in corpus order."""
        counts = [opened.rows.count for opened in data.splits(split)]
        return cls([Shuffle(count, None) for count in counts], counts, leading=0)

    def rows(self, positions: Ints) -> Ints:
        """The row at each position. Rows are numbered through the sources, one source after the other."""
        counts, head = np.array(self._counts), self._leading * len(self._counts)
        sources, indices = positions.copy(), np.zeros_like(positions)
        if len(later := np.flatnonzero(positions >= head)):
            longer = np.flatnonzero(counts > self._leading)
            turns = interleave(positions[later] - head, (counts[longer] - self._leading).tolist())
            for source, (where, earlier) in zip(longer.tolist(), turns):
                sources[later[where]], indices[later[where]] = source, earlier + self._leading
        rows = edges_of([shuffle.size for shuffle in self._shuffles])[sources]
        for source, shuffle in enumerate(self._shuffles):
            rows[sources == source] += shuffle.rows(indices[sources == source], 0)
        return rows


def _rows_for(targets: int, seq_len: int, rows: SourceRows, shuffle: Shuffle) -> int:
    """The fewest first rows of this order that hold so many targets, or else all rows."""
    done = 0
    while done < shuffle.size:
        stop = min(shuffle.size, done + max(16, min(targets, 1 << 22) // seq_len))
        totals = rows.count_targets(shuffle.rows(np.arange(done, stop), 0)).cumsum()
        if totals[-1] >= targets:
            return done + int(totals.searchsorted(targets)) + 1
        done, targets = stop, targets - int(totals[-1])
    return done
