"""Examples in rows: padded, with a line for each, or packed."""

import math
from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, ragged
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.rows.block import Block, Usage, causal_pairs, check_row_numbers, lines_of
from lm_datamodule.rows.example_plan import ExamplePlan, PlacedExamples
from lm_datamodule.rows.fitting import Fitting

DOCUMENT_STARTS = "document_starts"
"""A block's array of [lines, T]: where in the corpus the document of each input starts, or -1 in padding."""


@dataclass(frozen=True)
class Examples:
    """The lines of a plan, filled with the tokens of its corpus. A row is one line, or the two of a padded pair."""

    corpus: Corpus
    plan: ExamplePlan
    fitting: Fitting
    pad_id: int
    keeps_documents_apart: bool
    counts_groups: bool
    """The loss is a mean over pairs or whole examples, and not over targets."""
    laid_out: Corpus | None = None
    """The tokens of all lines, padded and in order. One read then fetches a packed row, in place of one per example."""

    @property
    def seq_len(self) -> int:
        return self.fitting.seq_len

    @property
    def lines_per_row(self) -> int:
        return 1 if self.fitting.packs else self.fitting.sides

    @property
    def count(self) -> int:
        return self.plan.row_count // self.lines_per_row

    @property
    def countable_rows(self) -> float:
        return math.inf

    def count_targets(self, rows: Ints) -> Ints:
        by_line = self.plan.extents(self._lines(rows))[1].targets
        return by_line.reshape(-1, self.lines_per_row).sum(1)  # type: ignore[no-any-return]

    def count_loss_terms(self, rows: Ints) -> Ints:
        if not self.counts_groups:
            return self.count_targets(rows)
        return np.bincount(self.groups(rows)[0], minlength=len(rows))

    def attention_pairs(self, rows: Ints) -> Ints:
        examples, lines = self._examples(rows)
        return causal_pairs(examples.widths, lines, len(rows) * self.lines_per_row, examples.depths)

    def groups(self, rows: Ints) -> tuple[Ints, Ints]:
        """For each pair or whole example: which of these rows it is in, and where in the corpus it starts."""
        examples, lines = self._examples(rows)
        opening = np.flatnonzero(examples.opens_group)
        return lines[opening] // self.lines_per_row, examples.starts[opening]

    def gather(self, rows: Ints) -> Block:
        check_row_numbers(rows, self.count)
        before, within = self.plan.extents(self._lines(rows))
        block = Block(self.tokens(rows), lengths=within.inputs, counts=within.targets)
        # Below, columns are made flat positions in the block by adding where their line starts.
        line_starts = np.arange(len(block.tokens)) * self.seq_len
        ranges = self.plan.target_ranges(before.target_ranges, within.target_ranges).ravel()
        block.keep_targets(ranges + line_starts.repeat(2 * within.target_ranges))
        examples = self.plan.examples(before.examples, within.examples)
        lines = np.arange(len(block.tokens)).repeat(within.examples)
        block.writable_targets()[lines, examples.end_columns] = examples.end_ids
        if self.fitting.keeps_end:
            block.tokens[lines, examples.end_columns + 1] = examples.end_ids
        positions = line_starts[lines] + examples.columns
        if self.keeps_documents_apart:
            block.number_documents(positions[examples.columns > 0])
        if self.fitting.shares_prefixes:
            depths = block.named["position_ids"].reshape(-1)
            depths[ragged(positions, examples.widths)] = ragged(examples.depths, examples.widths)
        if self.fitting.keeps_groups:
            starts = block.named[DOCUMENT_STARTS] = np.full((len(block.tokens), self.seq_len), -1)
            starts.reshape(-1)[ragged(positions, examples.widths)] = examples.starts.repeat(examples.widths)
        return block

    def tokens(self, rows: Ints) -> Array:
        shape, fill = (len(rows) * self.lines_per_row, self.seq_len + 1), self.pad_id if self.laid_out is None else None
        return (self.laid_out or self.corpus).read(self._input_pieces(rows), shape, fill)

    def read_soon(self, rows: Ints) -> None:
        (self.laid_out or self.corpus).read_soon(self._input_pieces(rows))

    def start_downloads(self, rows: Ints) -> None:
        """Examples are always in the cache."""

    def target_pieces(self, rows: Ints) -> Pieces:
        examples, lines = self._examples(rows)
        widths = examples.widths - self.fitting.keeps_end
        return Pieces(examples.starts + examples.depths + 1, widths, lines * self.seq_len + examples.columns)

    def ranges(self, row: int) -> list[tuple[int, int]]:
        examples, _ = self._examples(np.array([row]))
        stops = examples.starts + examples.depths + examples.widths + self.fitting.unused_tokens
        return list(zip(examples.starts.tolist(), stops.tolist()))

    def usage(self) -> Usage:
        totals = self.plan.before(np.array([self.plan.row_count]))
        return Usage(int(totals.inputs[0]), int(totals.targets[0]))

    def _lines(self, rows: Ints) -> Ints:
        return lines_of(rows, self.lines_per_row)

    def _input_pieces(self, rows: Ints) -> Pieces:
        width = self.seq_len + 1
        if self.laid_out is not None:
            return Pieces(rows * width, np.full(len(rows), width), np.arange(len(rows)) * width)
        examples, lines = self._examples(rows)
        return Pieces(examples.starts + examples.depths, examples.widths, lines * width + examples.columns)

    def _examples(self, rows: Ints) -> tuple[PlacedExamples, Ints]:
        """Return the examples of these rows, and the line of a block that each would be in."""
        before, within = self.plan.extents(self._lines(rows))
        lines = np.arange(len(within.examples)).repeat(within.examples)
        return self.plan.examples(before.examples, within.examples), lines
