"""Rows of whole documents. The plan is part of the stored format: checkpoints imply it.

A document of n tokens takes n - 1 columns, as its last token is a target and never an input. One that is longer than a
row is cut into full rows and a rest. Each of those is a piece, and the rests are packed like any short document.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of, ragged
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.corpus.split_tokens import SplitTokens
from lm_datamodule.rows.block import Block, Usage, causal_pairs, check_row_numbers
from lm_datamodule.rows.packing import pack

PART_DOCUMENTS = 1 << 18
"""So many documents of the corpus are planned at a time, which bounds the memory."""
_FULL_ROWS_AT_ONCE = 1 << 18


def plan_rows(tokens: SplitTokens, starts: Ints, seq_len: int, shard_edges: Ints) -> Iterator[Arrays]:
    """Yield the plan of a split in parts. `starts` are the corpus's documents. No row crosses one of `shard_edges`.

    "starts" and "widths" are of each piece, in row order. "pieces_before" and "targets_before" are of each row, and
    end with the totals. "rows_before" is of each of `shard_edges`. "lone_tokens" counts documents that have no target.
    """
    none, zero = np.empty(0, np.int64), np.zeros(1, np.int64)
    yield {"starts": none, "widths": none.astype(np.int32), "pieces_before": zero, "targets_before": zero}
    rows = pieces = targets = lone_tokens = 0
    rows_before = [0]
    for first, stop in itertools.pairwise(starts.searchsorted(shard_edges).tolist()):
        for low in range(first, stop, PART_DOCUMENTS):
            high = min(low + PART_DOCUMENTS, stop)
            end = int(starts[high]) if high < len(starts) else tokens.corpus.size
            firsts, lengths = _documents_in_split(tokens, np.append(starts[low:high], end))
            lone_tokens += int((lengths == 1).sum())
            for piece_starts, widths, row_edges in _rows_of(firsts, lengths - 1, seq_len):
                yield {
                    "starts": piece_starts,
                    "widths": widths.astype(np.int32),
                    "pieces_before": pieces + row_edges[1:],
                    "targets_before": targets + edges_of(widths)[row_edges[1:]],
                }
                rows, pieces, targets = rows + len(row_edges) - 1, pieces + len(widths), targets + int(widths.sum())
        rows_before.append(rows)
    yield {"rows_before": np.array(rows_before), "lone_tokens": np.array([lone_tokens])}


def _documents_in_split(tokens: SplitTokens, edges: Ints) -> tuple[Ints, Ints]:
    """The start and length of each document between these edges, or of the part of it that the split has."""
    low, high = tokens.spans["starts"].searchsorted([edges[0], edges[-1]], "right")
    low = max(0, low - 1)
    span_starts = tokens.spans["starts"][low:high]
    span_edges = np.stack([span_starts, span_starts + np.diff(tokens.spans["edges"][low : high + 1])], 1).ravel()
    edges = np.sort(np.concatenate([edges, span_edges.clip(edges[0], edges[-1])]), kind="stable")
    lengths = np.diff(edges)
    is_kept = (lengths > 0) & (span_edges.searchsorted(edges[:-1], "right") % 2 == 1)
    return edges[:-1][is_kept], lengths[is_kept]


def _rows_of(starts: Ints, widths: Ints, seq_len: int) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Some rows at a time: their pieces' starts and widths, and the edges between rows."""
    full_rows, rests = np.divmod(widths, seq_len)
    before = edges_of(full_rows)
    for low in range(0, before[-1], _FULL_ROWS_AT_ONCE):
        rows = np.arange(low, min(low + _FULL_ROWS_AT_ONCE, before[-1]))
        owners = before.searchsorted(rows, "right") - 1
        yield starts[owners] + (rows - before[owners]) * seq_len, np.full(len(rows), seq_len), np.arange(len(rows) + 1)
    rest_starts, rests = (starts + full_rows * seq_len)[rests > 0], rests[rests > 0]
    order, row_edges = pack(rests, seq_len)
    yield rest_starts[order], rests[order], row_edges


@dataclass(frozen=True)
class PackedDocuments:
    """The rows of what `plan_rows` gave, filled with the tokens of its corpus."""

    corpus: Corpus
    plan: Arrays
    seq_len: int
    pad_id: int
    evaluating: bool

    @property
    def count(self) -> int:
        return len(self.plan["pieces_before"]) - 1

    @property
    def countable_rows(self) -> float:
        return math.inf

    def count_targets(self, rows: Ints) -> Ints:
        before: Ints = self.plan["targets_before"]
        return before[rows + 1] - before[rows]

    count_loss_terms = count_targets

    def attention_pairs(self, rows: Ints) -> Ints:
        _, widths, lines, _ = self._pieces(rows)
        return causal_pairs(widths, lines, len(rows))

    def gather(self, rows: Ints) -> Block:
        check_row_numbers(rows, self.count)
        starts, widths, lines, columns = self._pieces(rows)
        lengths, width = self.count_targets(rows), self.seq_len + 1
        # Each piece's last target has no column of its own, so those are read into spare rows below the others.
        size, ones = len(rows) * width, np.ones_like(widths)
        pieces = Pieces(
            np.concatenate([starts, starts + widths]),
            np.concatenate([widths, ones]),
            np.concatenate([lines * width + columns, size + np.arange(len(starts))]),
        )
        shape = (len(rows) + math.ceil(len(starts) / width), width)
        tokens = self.corpus.read(pieces, shape, self.pad_id, 0 if self.evaluating else len(starts))

        block = Block(tokens[: len(rows)], lengths=lengths, counts=lengths.copy())
        row_starts, places = np.arange(len(rows)) * self.seq_len, lines * self.seq_len + columns
        block.keep_targets(np.stack([row_starts, row_starts + lengths], 1).ravel())
        block.writable_targets().reshape(-1)[places + widths - 1] = tokens.reshape(-1)[size : size + len(starts)]
        block.number_documents(places[columns > 0])
        return block

    def read_soon(self, rows: Ints) -> None:
        starts, widths, *_ = self._pieces(rows)
        self.corpus.read_soon(Pieces(starts, widths + 1, np.zeros_like(starts)))

    def start_downloads(self, rows: Ints) -> None:
        self.corpus.start_downloads(self.plan["starts"][self.plan["pieces_before"][rows]])

    def target_pieces(self, rows: Ints) -> Pieces:
        starts, widths, lines, columns = self._pieces(rows)
        return Pieces(starts + 1, widths, lines * self.seq_len + columns)

    def ranges(self, row: int) -> list[tuple[int, int]]:
        starts, widths, *_ = self._pieces(np.array([row]))
        return list(zip(starts.tolist(), (starts + widths + 1).tolist()))

    def usage(self) -> Usage:
        targets = int(self.plan["targets_before"][-1])
        return Usage(targets, targets)

    def _pieces(self, rows: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """The start and width of each piece of these rows, which of the rows it is in, and its first column there."""
        firsts = self.plan["pieces_before"][rows]
        counts = self.plan["pieces_before"][rows + 1] - firsts
        numbers = ragged(firsts, counts)
        widths = self.plan["widths"][numbers].astype(np.int64)
        lines = np.arange(len(rows)).repeat(counts)
        columns = edges_of(widths)[:-1] - edges_of(self.count_targets(rows))[lines]
        return self.plan["starts"][numbers], widths, lines, columns
