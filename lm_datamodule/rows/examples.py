"""Examples in rows: one each and padded, or packed."""

import math
from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.rows.block import Block, Usage, check_row_numbers
from lm_datamodule.rows.example_plan import ExamplePlan, PlacedExamples


@dataclass(frozen=True)
class Examples:
    """The rows of a plan, filled with the tokens of its corpus."""

    corpus: Corpus
    plan: ExamplePlan
    seq_len: int
    pad_id: int
    keeps_documents_apart: bool
    laid_out: Corpus | None = None
    """The tokens of all rows, padded and in order. One read then fetches a packed row, in place of one per example."""

    @property
    def count(self) -> int:
        return self.plan.row_count

    @property
    def countable_rows(self) -> float:
        return math.inf

    def count_targets(self, rows: Ints) -> Ints:
        return self.plan.extents(rows)[1].targets

    count_loss_terms = count_targets

    def gather(self, rows: Ints) -> Block:
        check_row_numbers(rows, self.count)
        before, within = self.plan.extents(rows)
        block = Block(self.tokens(rows), lengths=within.inputs, counts=within.targets)
        # Below, columns are made flat positions in the block by adding where their row starts.
        row_starts = np.arange(len(rows)) * self.seq_len
        block.keep_targets(
            self.plan.target_ranges(before.target_ranges, within.target_ranges).ravel()
            + row_starts.repeat(2 * within.target_ranges)
        )
        examples, own_row_starts = (
            self.plan.examples(before.examples, within.examples),
            row_starts.repeat(within.examples),
        )
        block.writable_targets().reshape(-1)[own_row_starts + examples.end_columns] = examples.end_ids
        if self.keeps_documents_apart:
            block.number_documents((own_row_starts + examples.columns)[examples.columns > 0])
        return block

    def tokens(self, rows: Ints) -> Array:
        shape, fill = (len(rows), self.seq_len + 1), self.pad_id if self.laid_out is None else None
        return (self.laid_out or self.corpus).read(self._pieces(rows), shape, fill)

    def read_soon(self, rows: Ints) -> None:
        (self.laid_out or self.corpus).read_soon(self._pieces(rows))

    def start_downloads(self, rows: Ints) -> None:
        """Examples are always in the cache."""

    def target_pieces(self, rows: Ints) -> Pieces:
        examples = self._examples(rows)
        lines = (examples.columns == 0).cumsum() - 1
        return Pieces(examples.starts + 1, examples.widths, lines * self.seq_len + examples.columns)

    def ranges(self, row: int) -> list[tuple[int, int]]:
        examples = self._examples(np.array([row]))
        return list(zip(examples.starts.tolist(), (examples.starts + examples.widths + 1).tolist()))

    def usage(self) -> Usage:
        totals = self.plan.before(np.array([self.count]))
        return Usage(int(totals.inputs[0]), int(totals.targets[0]))

    def _pieces(self, rows: Ints) -> Pieces:
        width = self.seq_len + 1
        row_starts = np.arange(len(rows)) * width
        if self.laid_out is not None:
            return Pieces(rows * width, np.full(len(rows), width), row_starts)
        examples = self._examples(rows)
        own_rows = (examples.columns == 0).cumsum() - 1
        return Pieces(examples.starts, examples.widths, row_starts[own_rows] + examples.columns)

    def _examples(self, rows: Ints) -> PlacedExamples:
        before, within = self.plan.extents(rows)
        return self.plan.examples(before.examples, within.examples)
