"""Rows in which some ranges of the corpus are no targets. The rows, their inputs and their order stay as they are."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from lm_datamodule.base.arrays import Ints, ragged
from lm_datamodule.corpus.pieces import Pieces, cut
from lm_datamodule.rows.block import IGNORE, Block, SourceRows, Usage
from lm_datamodule.rows.examples import DOCUMENT_STARTS, Examples

_GATHERED_TOKENS = 1 << 20


@runtime_checkable
class MaskableRows(SourceRows, Protocol):
    """Rows that can say where in the corpus their targets are from."""

    @property
    def seq_len(self) -> int: ...

    def target_pieces(self, rows: Ints) -> Pieces:
        """The ranges of the corpus that may be targets, each with its flat position in the block's [lines, T]."""


@dataclass(frozen=True)
class MaskedRows:
    """A row that would lose all its targets keeps the last, so that a mean loss is never NaN.

    Where batches count their pairs or examples, a masked one keeps no target, and so is not counted.
    """

    rows: MaskableRows
    edges: Ints
    """0, the start and the stop of each masked range in ascending order, and the size of the corpus."""

    @property
    def count(self) -> int:
        return self.rows.count

    @property
    def countable_rows(self) -> float:
        return self.rows.countable_rows

    def count_targets(self, rows: Ints) -> Ints:
        """Only the rows that a masked range touches are read."""
        counts, touched = self.rows.count_targets(rows).copy(), np.unique(self._rows_of(self._masked_pieces(rows)))
        at_once = max(1, _GATHERED_TOKENS // self.rows.seq_len)
        for first in range(0, len(touched), at_once):
            some = touched[first : first + at_once]
            counts[some] = self.gather(rows[some]).target_counts().reshape(len(some), -1).sum(1)
        return counts

    def count_loss_terms(self, rows: Ints) -> Ints:
        if not (isinstance(self.rows, Examples) and self.rows.counts_groups):
            return self.count_targets(rows)
        places, starts = self.rows.groups(rows)
        is_kept = self.edges.searchsorted(starts + 1, "right") % 2 == 1
        return np.bincount(places[is_kept], minlength=len(rows))

    def attention_pairs(self, rows: Ints) -> Ints:
        return self.rows.attention_pairs(rows)

    def gather(self, rows: Ints) -> Block:
        block, pieces = self.rows.gather(rows), self._masked_pieces(rows)
        if not len(pieces.starts):
            return block
        lines, columns = np.divmod(ragged(pieces.destinations, pieces.lengths), self.rows.seq_len)
        touched, targets = np.unique(pieces.destinations // self.rows.seq_len), block.writable_targets()
        last_columns = self.rows.seq_len - 1 - (targets[touched, ::-1] != IGNORE).argmax(1)
        last_targets = targets[touched, last_columns]
        block.mask(lines, columns)
        if DOCUMENT_STARTS not in block.named:
            is_emptied = (block.target_counts()[touched] == 0) & (last_targets != IGNORE)
            targets[touched[is_emptied], last_columns[is_emptied]] = last_targets[is_emptied]
            block.target_counts()[touched[is_emptied]] = 1
        return block

    def read_soon(self, rows: Ints) -> None:
        self.rows.read_soon(rows)

    def start_downloads(self, rows: Ints) -> None:
        self.rows.start_downloads(rows)

    def ranges(self, row: int) -> list[tuple[int, int]]:
        return self.rows.ranges(row)

    def usage(self) -> Usage:
        """The targets that are lost are estimated from a sample, where there are many rows."""
        inputs, targets = self.rows.usage()
        if not self.count:
            return Usage(inputs, targets)
        sample = np.arange(0, self.count, 1 + self.count * self.rows.seq_len // (16 * _GATHERED_TOKENS))
        lost = int((self.rows.count_targets(sample) - self.count_targets(sample)).sum())
        return Usage(inputs, targets - round(lost * self.count / len(sample)))

    def _masked_pieces(self, rows: Ints) -> Pieces:
        ranges, pieces = cut(self.rows.target_pieces(rows), self.edges)
        is_masked = (ranges % 2 == 1) & (pieces.lengths > 0)
        return Pieces(*(array[is_masked] for array in pieces))

    def _rows_of(self, pieces: Pieces) -> Ints:
        lines_per_row = self.rows.lines_per_row if isinstance(self.rows, Examples) else 1
        return pieces.destinations // (self.rows.seq_len * lines_per_row)
