"""Sliding windows over the tokens of a split."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, ragged
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.corpus.split_tokens import SplitTokens
from lm_datamodule.rows.block import Block, Usage, causal_pairs, check_row_numbers

_SCAN_TOKENS, _STEP_TOKENS = 1 << 26, 1 << 20
# Every rank counts the targets of a whole step. These bound that work, with an index and by reading the tokens.
COUNTED_ROWS, _COUNTED_TOKENS, _FEWEST_COUNTED_ROWS = 4096, 1 << 18, 64


@dataclass(frozen=True)
class Boundaries:
    """Where documents start: after each `eos_id`, at each `bos_id`, or else at the index's "starts"."""

    index: Arrays | None = None
    eos_id: int | None = None
    bos_id: int | None = None

    def find(self, pieces: Pieces, tokens: Callable[[], Array]) -> Ints:
        """Flat positions in the block of `tokens()`. Some may be in a row's first column, or in its padding."""
        if self.eos_id is not None:
            return np.flatnonzero(tokens() == self.eos_id) + 1
        if self.index is None:
            return np.flatnonzero(tokens() == self.bos_id)
        starts = self.index["starts"]
        firsts = starts.searchsorted(pieces.starts)
        counts = starts.searchsorted(pieces.starts + pieces.lengths) - firsts
        return starts[ragged(firsts, counts)] + (pieces.destinations - pieces.starts).repeat(counts)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Windows:
    """Window i covers tokens `i * stride` to `i * stride + seq_len`.

    For evaluation there is a last, padded window, and each target counts only in the first window that has it.
    """

    tokens: SplitTokens
    seq_len: int
    stride: int
    evaluating: bool
    pad_id: int = 0
    keeps_documents_apart: bool = False
    boundaries: Boundaries | None = None
    parts: int = 1
    """Every so many training windows follow on from each other, as the parts of one longer window."""

    @property
    def count(self) -> int:
        return self._windows if self._kept is None else len(self._kept)

    def divided(self, parts: int) -> "Windows":
        """Each training window as so many shorter ones, which have the same targets between them."""
        return replace(self, seq_len=self.seq_len // parts, parts=parts)

    @property
    def countable_rows(self) -> float:
        if self.boundaries is None:
            return math.inf
        if self.boundaries.index is not None:
            return COUNTED_ROWS
        return min(COUNTED_ROWS, max(_FEWEST_COUNTED_ROWS, _COUNTED_TOKENS // self.seq_len))

    def count_targets(self, rows: Ints) -> Ints:
        numbers = self._numbers(rows)
        pieces, sizes = self._pieces(numbers)
        context = self._context(numbers)
        if self.boundaries is None:
            return sizes - 1 - context
        starts = self.boundaries.find(pieces, lambda: self._read(pieces, sizes))
        row, column = np.divmod(starts[starts % (self.seq_len + 1) > 0], self.seq_len + 1)
        is_masked = (column > context[row]) & (column < sizes[row])  # the target that starts a document
        return sizes - 1 - context - np.bincount(row[is_masked], minlength=len(rows))

    count_loss_terms = count_targets

    def attention_pairs(self, rows: Ints) -> Ints:
        """These are training windows. With no index their tokens are read, a few rows at a time."""
        is_read = self.boundaries is not None and self.boundaries.index is None
        if is_read and len(rows) > max(1, _STEP_TOKENS // self.seq_len):
            return np.concatenate([self.attention_pairs(half) for half in np.array_split(rows, 2)])
        edges = np.arange(len(rows) + 1) * self.seq_len
        if self.boundaries is not None:
            pieces, sizes = self._pieces(rows)
            starts = self.boundaries.find(pieces, lambda: self._read(pieces, sizes))
            edges = np.sort(np.append(edges, starts - starts // (self.seq_len + 1)))
        return causal_pairs(np.diff(edges), (edges[:-1] // self.seq_len).clip(max=len(rows) - 1), len(rows))

    def gather(self, rows: Ints) -> Block:
        check_row_numbers(rows, self.count)
        return self._gather(self._numbers(rows))

    def read_soon(self, rows: Ints) -> None:
        self.tokens.corpus.read_soon(self._pieces(self._numbers(rows))[0])

    def start_downloads(self, rows: Ints) -> None:
        self.tokens.corpus.start_downloads(self._pieces(rows)[0].starts[: len(rows)])

    def target_pieces(self, rows: Ints) -> Pieces:
        (starts, lengths, places), _ = self._pieces(self._numbers(rows))
        lines, columns = np.divmod(places, self.seq_len + 1)
        opens_row = columns == 0  # a row's first token is no target
        return Pieces(starts + opens_row, lengths - opens_row, lines * self.seq_len + columns - 1 + opens_row)

    def ranges(self, row: int) -> list[tuple[int, int]]:
        pieces, _ = self._pieces(self._numbers(np.array([row])))
        return [(start, start + length) for start, length in zip(pieces.starts.tolist(), pieces.lengths.tolist())]

    def usage(self) -> Usage:
        """The targets of isolated windows are estimated from a sample, where they do not fit in one block."""
        inputs = targets = self._windows * self.seq_len
        if self.evaluating and inputs:
            targets = self.tokens.size - 1
            inputs = targets + (self._windows - 1) * (self.seq_len - self.stride)
        if self.boundaries is not None and self.count:
            sample = min(self.count, max(1, 4 * _STEP_TOKENS // self.seq_len))
            first = 0 if self.tokens.corpus.remote.any() else self.count // sample  # nearby rows share a download
            found = int(self.gather(np.arange(sample) * max(1, first)).target_counts().sum())
            targets = round(found * self.count / sample)
        return Usage(inputs - (self._windows - self.count) * self.seq_len, targets)

    @cached_property
    def _windows(self) -> int:
        spare = self.tokens.size - 1 - self.seq_len * self.parts
        if self.evaluating:
            return 1 + -(-max(0, spare) // self.stride) if self.tokens.size > 1 else 0
        return max(0, spare // self.stride + 1) * self.parts

    @cached_property
    def _kept(self) -> Ints | None:
        """The evaluation windows that have a target, or None if all have. The others' mean loss would be NaN.

        Only isolation can mask all of a window, and only where each of its targets starts a document. That is so rare
        in a whole window that a long split is searched at its short last window alone.
        """
        if not self.evaluating or self.boundaries is None or not self._windows:
            return None
        is_long = self._windows * self.seq_len > _SCAN_TOKENS and self.stride > 4
        step, empty = max(1, _STEP_TOKENS // self.seq_len), []
        for start in range(self._windows - 1 if is_long else 0, self._windows, step):
            numbers = np.arange(start, min(start + step, self._windows))
            empty += numbers[self._gather(numbers).target_counts() == 0].tolist()
        return np.delete(np.arange(self._windows), empty) if empty else None

    def _numbers(self, rows: Ints) -> Ints:
        return rows if self._kept is None else self._kept[rows]

    def _pieces(self, numbers: Ints) -> tuple[Pieces, Ints]:
        starts = numbers * self.stride
        if self.parts > 1:
            starts = numbers // self.parts * self.stride + numbers % self.parts * self.seq_len
        sizes = np.minimum(self.seq_len + 1, self.tokens.size - starts)
        return self.tokens.pieces(starts, sizes, self.seq_len + 1), sizes

    def _context(self, numbers: Ints) -> Ints:
        """How many of each window's first targets an earlier window has already counted."""
        return (numbers > 0) * (self.seq_len - self.stride if self.evaluating else 0)

    def _read(self, pieces: Pieces, sizes: Ints) -> Array:
        shape = (len(sizes), self.seq_len + 1)
        if not self.evaluating:
            return self.tokens.corpus.read(pieces, shape, pieces_to_download=len(sizes))
        return self.tokens.corpus.read(pieces, shape, fill=self.pad_id if sizes.min() <= self.seq_len else None)

    def _gather(self, numbers: Ints) -> Block:
        width = self.seq_len
        pieces, sizes = self._pieces(numbers)
        short = np.flatnonzero(sizes <= width) if self.evaluating else ()
        block = Block(self._read(pieces, sizes))
        if len(short) or (self.evaluating and self.stride < width):
            context = self._context(numbers)
            block.lengths, block.counts = sizes - 1, sizes - 1 - context
            block.keep_targets((np.stack([context, sizes - 1]) + np.arange(len(numbers)) * width).T.ravel())
        starts = numbers[:0]
        if self.boundaries is not None:
            row, column = np.divmod(self.boundaries.find(pieces, lambda: block.tokens), width + 1)
            row, column = row[column > 0], column[column > 0]
            block.mask(row, column - 1)
            starts = (row * width + column)[column < sizes[row] - 1]
        if len(short):
            block.tokens[short, sizes[short] - 1] = self.pad_id  # the split's last token is a target and no input
        if self.keeps_documents_apart:
            block.number_documents(starts)
        return block
