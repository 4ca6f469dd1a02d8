"""Examples in rows: one each and padded, or packed.

An example of n tokens takes n - 1 positions. Its last token is a target and never an input.
"""

import math
from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of, ragged
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.rows.block import Block, Usage, check_row_numbers
from lm_datamodule.rows.packing import pack


def plan_examples(
    index: Arrays, size: int, documents: Ints, seq_len: int, cut: bool, whole: bool, packed: bool
) -> Arrays:
    """Fit `documents` to rows. With `cut`, overlong ones are truncated; with `whole`, every token is a target."""
    room = seq_len + 1
    starts = index["starts"][documents]
    lengths = np.diff(index["starts"], append=size)[documents]
    counts = index["span_counts"][documents]
    spans = ragged(edges_of(index["span_counts"])[documents], counts)
    owners = np.arange(len(documents)).repeat(counts)
    firsts, stops = np.maximum(index["span_starts"][spans], 1), index["span_stops"][spans]
    is_overlong = lengths > room
    # A span that does not fit needs room for one token of its own and for its end token.
    fits = (firsts < stops) & ((stops <= room) | (firsts + 2 <= room)) & (cut | ~is_overlong[owners])
    spans, firsts, stops = spans[fits], firsts[fits], np.minimum(stops[fits], room)
    counts = np.bincount(owners[fits], minlength=len(documents))
    kept = np.flatnonzero(counts)
    lasts = counts.cumsum()[kept] - 1
    widths = np.where(is_overlong[kept], stops[lasts], lengths[kept]) - 1
    order, row_edges = pack(widths, seq_len) if packed else (np.arange(len(kept)), np.arange(len(kept) + 1))
    # Everything is stored in row order and as columns of the row, so a row is a few neighbouring values.
    kept, lasts, widths = kept[order], lasts[order], widths[order]
    counts, edges = counts[kept], edges_of(widths)
    columns = edges[:-1] - edges[row_edges[:-1]].repeat(np.diff(row_edges))
    own = ragged(lasts + 1 - counts, counts)
    runs = np.stack([np.zeros_like(own) if whole else firsts[own] - 1, stops[own] - 1], 1)
    runs += columns.repeat(counts)[:, None]
    runs_edges = edges_of(counts)[row_edges]
    return {
        "rows": np.stack(
            [row_edges, runs_edges, edges[row_edges], edges_of(runs[:, 1] - runs[:, 0])[runs_edges]], 1
        ).ravel(),
        "examples": np.stack(
            [starts[kept], widths, columns, columns + stops[lasts] - 2, index["span_ends"][spans[lasts]]],
            1,
            dtype=np.int64,
        ).ravel(),
        "runs": runs.ravel(),
        "losses": np.array([is_overlong[kept].sum(), len(documents) - len(kept), index["span_is_empty"][spans].sum()]),
        "first_overlong": np.stack([documents[is_overlong][:1], lengths[is_overlong][:1]]).ravel(),
    }


@dataclass(frozen=True)
class Examples:
    """The plan's arrays are flattened tables.

    rows: before each row, and after the last: the number of examples, of runs of targets, of inputs and of targets.
    examples: the start in the corpus, the positions taken, the first column, and the last target's column and id.
    runs: the first column of a run of targets, and the one after its last.
    """

    corpus: Corpus
    plan: Arrays
    seq_len: int
    pad_id: int
    keeps_documents_apart: bool
    laid_out: Corpus | None = None
    """The tokens of all rows, padded and in order. One read then fetches a packed row, in place of one per example."""

    @property
    def count(self) -> int:
        return len(self._rows) - 1

    @property
    def countable_rows(self) -> float:
        return math.inf

    def count_targets(self, rows: Ints) -> Ints:
        before = self._rows[:, 3]
        return before[rows + 1] - before[rows]

    def gather(self, rows: Ints) -> Block:
        check_row_numbers(rows, self.count)
        width = self.seq_len
        before = self._rows.take(rows, 0)
        examples, runs, lengths, targets = (self._rows.take(rows + 1, 0) - before).T
        columns, end_columns, end_ids = self._examples(rows)[2:]
        firsts = (np.arange(len(rows)) * width).repeat(examples)
        block = Block(self.tokens(rows), lengths=lengths, counts=targets)
        kept = self.plan["runs"].reshape(-1, 2).take(ragged(before[:, 1], runs), 0).ravel()
        block.keep_targets(kept + (np.arange(len(rows)) * width).repeat(2 * runs))
        block.writable_targets().reshape(-1)[firsts + end_columns] = end_ids
        if self.keeps_documents_apart:
            block.segment((firsts + columns)[columns > 0])
        return block

    def tokens(self, rows: Ints) -> Array:
        shape, fill = (len(rows), self.seq_len + 1), self.pad_id if self.laid_out is None else None
        return (self.laid_out or self.corpus).read(self._pieces(rows), shape, fill)

    def read_soon(self, rows: Ints) -> None:
        (self.laid_out or self.corpus).read_soon(self._pieces(rows))

    def start_downloads(self, rows: Ints) -> None:
        """Examples are always in the cache."""

    def ranges(self, row: int) -> list[tuple[int, int]]:
        return [(start, start + width + 1) for start, width in self._examples(np.array([row]))[:2].T.tolist()]

    def usage(self) -> Usage:
        return Usage(*self._rows[-1, 2:].tolist())

    @property
    def _rows(self) -> Ints:
        return self.plan["rows"].reshape(-1, 4)

    def _pieces(self, rows: Ints) -> Pieces:
        width = self.seq_len + 1
        firsts = np.arange(len(rows)) * width
        if self.laid_out is not None:
            return Pieces(rows * width, np.full(len(rows), width), firsts)
        starts, widths, columns = self._examples(rows)[:3]
        return Pieces(starts, widths, firsts[(columns == 0).cumsum() - 1] + columns)

    def _examples(self, rows: Ints) -> Ints:
        firsts = self._rows[rows, 0]
        return self.plan["examples"].reshape(-1, 5).take(ragged(firsts, self._rows[rows + 1, 0] - firsts), 0).T
