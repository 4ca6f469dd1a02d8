"""Rows of preference pairs."""

from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.rows.block import Block, Usage, lines_of
from lm_datamodule.rows.examples import Examples


@dataclass(frozen=True)
class PairRows:
    """A row is a padded pair, which gives two lines of a block, or else some pairs packed into one line."""

    lines: Examples
    """Each line as a row of examples, in which every chosen side is followed by its rejected one."""
    lines_per_row: int

    @property
    def count(self) -> int:
        return self.lines.count // self.lines_per_row

    @property
    def seq_len(self) -> int:
        return self.lines.seq_len

    @property
    def countable_rows(self) -> float:
        return self.lines.countable_rows

    def count_targets(self, rows: Ints) -> Ints:
        return self._summed(self.lines.count_targets(self._lines(rows)))

    def count_loss_terms(self, rows: Ints) -> Ints:
        """The pairs of each row."""
        return self._summed(self.lines.plan.extents(self._lines(rows))[1].examples) // 2

    def gather(self, rows: Ints) -> Block:
        return self.lines.gather(self._lines(rows))

    def read_soon(self, rows: Ints) -> None:
        self.lines.read_soon(self._lines(rows))

    def start_downloads(self, rows: Ints) -> None:
        """Examples are always in the cache."""

    def target_pieces(self, rows: Ints) -> Pieces:
        return self.lines.target_pieces(self._lines(rows))

    def ranges(self, row: int) -> list[tuple[int, int]]:
        return [own for line in self._lines(np.array([row])).tolist() for own in self.lines.ranges(line)]

    def usage(self) -> Usage:
        return self.lines.usage()

    def _lines(self, rows: Ints) -> Ints:
        return lines_of(rows, self.lines_per_row)

    def _summed(self, by_line: Ints) -> Ints:
        return by_line.reshape(-1, self.lines_per_row).sum(1)  # type: ignore[no-any-return]
