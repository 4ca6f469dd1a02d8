"""The rows of several batches, in compact dtypes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from lm_datamodule.base.arrays import Array, Ints

IGNORE = -100


BATCH_KEYS = {
    *("input_ids", "targets", "num_targets", "loss_divisor", "padding_mask", "position_ids", "document_ids"),
    "attention_ends",
    *("labels", "shift_labels", "num_items_in_batch", "attention_mask", "use_cache", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("side_ids", "num_pairs", "example_ids", "num_examples", "example_numbers", "last_positions"),
    *("source_ids", "row_ids", "eval_set", "references"),
}
"""Every key that some batch has. No carried column may have such a name."""


@dataclass
class Block:
    """The rows of several batches. T is `seq_len`, and an array is None where it would say nothing."""

    tokens: Array
    """[lines, T + 1]. The inputs are all but the last column."""
    targets: Array | None = None
    """[lines, T] int32. None where every target is simply the next token."""
    lengths: Ints | None = None
    """[lines]: the inputs that are not padding. None where lines are full."""
    counts: Ints | None = None
    """[lines]: the targets that are not masked. None where all count."""
    named: dict[str, Array] = field(default_factory=dict)
    """Integer arrays of [lines] or [lines, T]. Each reaches the batch under its name, through Mixes and workers."""

    @classmethod
    def of(cls, arrays: dict[str, Array]) -> "Block":
        named = dict(arrays)
        targets, lengths, counts = (named.pop(name, None) for name in ("targets", "lengths", "counts"))
        return cls(named.pop("tokens"), targets, lengths, counts, named)

    def arrays(self) -> dict[str, Array]:
        """Return all its arrays by name. `Block.of` makes the same block of them."""
        found = {"tokens": self.tokens, "targets": self.targets, "lengths": self.lengths, "counts": self.counts}
        return {name: array for name, array in found.items() if array is not None} | self.named

    def take(self, lines: Ints) -> "Block":
        return Block.of({name: array[lines] for name, array in self.arrays().items()})

    def writable_targets(self) -> Array:
        """The targets, as an array that may be written to."""
        if self.targets is None:
            self.targets = self.tokens[:, 1:].astype(np.int32)
        return self.targets

    def target_counts(self) -> Ints:
        if self.counts is None:
            self.counts = np.full(len(self.tokens), self.tokens.shape[1] - 1)
        return self.counts

    def mask(self, rows: Ints, columns: Ints) -> None:
        targets, counts = self.writable_targets(), self.target_counts()
        counts -= np.bincount(rows[targets[rows, columns] != IGNORE], minlength=len(counts))
        targets[rows, columns] = IGNORE

    def keep_targets(self, ranges: Ints) -> None:
        """Mask all targets but these ranges: each one's start and stop, as ascending flat positions in [rows, T]."""
        following = self.tokens[:, 1:]
        edges = np.concatenate([[0], ranges, [following.size]])
        ceilings = np.full(len(edges) - 1, IGNORE, np.int32)
        ceilings[1::2] = np.iinfo(np.int32).max
        targets = ceilings.repeat(edges[1:] - edges[:-1]).reshape(following.shape)
        self.targets = np.minimum(targets, following, out=targets, dtype=np.int32, casting="unsafe")

    def number_documents(self, starts: Ints) -> None:
        """Fill in `document_ids` and `position_ids`.

        A document starts with each row, with each row's padding, and at these flat positions in [rows, T].
        """
        rows, width = len(self.tokens), self.tokens.shape[1] - 1
        firsts = np.arange(rows) * width
        padding = firsts[:0] if self.lengths is None else (firsts + self.lengths)[self.lengths < width]
        edges = np.sort(np.concatenate([firsts, padding, starts, [rows * width]]), kind="stable")
        lengths, openers = edges[1:] - edges[:-1], edges.searchsorted(np.append(firsts, rows * width))
        each, dtype = openers[1:] - openers[:-1], np.min_scalar_type(max(width, 256))
        numbers = np.arange(len(lengths)) - openers[:-1].repeat(each)
        self.named["document_ids"] = numbers.astype(dtype).repeat(lengths).reshape(rows, width)
        offsets = (edges[:-1] - firsts.repeat(each)).astype(dtype).repeat(lengths).reshape(rows, width)
        self.named["position_ids"] = np.subtract(np.arange(width, dtype=dtype), offsets, out=offsets)


def lines_of(rows: Ints, lines_per_row: int) -> Ints:
    """A padded pair is one row that takes two lines of a block, one after the other. Any other row takes one."""
    return rows if lines_per_row == 1 else (rows[:, None] * lines_per_row + np.arange(lines_per_row)).ravel()


def merged_blocks(places: Sequence[Ints], blocks: Sequence[Block]) -> Block:
    """One block, in which the rows of `blocks[i]` stand at `places[i]`."""
    lines_per_row, lines = len(blocks[0].tokens) // len(places[0]), sum(len(block.tokens) for block in blocks)

    def merged(arrays: list[Any]) -> Array:
        out = np.empty((lines, *arrays[0].shape[1:]), np.result_type(*arrays))
        for where, array in zip(places, arrays):
            out[lines_of(where, lines_per_row)] = array
        return out

    whole = Block(merged([block.tokens for block in blocks]))
    if any(block.targets is not None for block in blocks):
        whole.targets = merged([block.writable_targets() for block in blocks])
        whole.counts = merged([block.target_counts() for block in blocks])
    if any(block.lengths is not None for block in blocks):
        full = np.array(whole.tokens.shape[1] - 1)
        whole.lengths = merged([full if block.lengths is None else block.lengths for block in blocks])
    if differing := {name for block in blocks for name in block.named.keys() ^ blocks[0].named.keys()}:
        raise ValueError(f"Only some of the sources of a Mix give {sorted(differing)}, and all must.")
    whole.named = {name: merged([block.named[name] for block in blocks]) for name in blocks[0].named}
    return whole


def causal_pairs(widths: Ints, lines: Ints, line_count: int, depths: Ints | int = 0) -> Ints:
    """Return each line's pairs of a query and a key, where documents with so many inputs are in these lines.

    In a tree, each input of a document also sees the `depths` positions that the document shares.
    """
    return np.bincount(lines, widths * (depths + (widths + 1.0) / 2), line_count).astype(np.int64)


def check_row_numbers(rows: Ints, count: int) -> None:
    """NumPy would wrap a negative number, and a window past the end could lie in another split."""
    if rows.min() < 0 or rows.max() >= count:
        raise IndexError(f"Rows {rows.min()} to {rows.max()} were asked for, and there are {count}.")


class Usage(NamedTuple):
    """Of all the positions in some rows: how many hold a real input, and how many have a target."""

    inputs: int
    targets: int


class Rows(Protocol):
    """Numbered rows that can be read in any order."""

    @property
    def count(self) -> int: ...

    def gather(self, rows: Ints) -> Block: ...

    def read_soon(self, rows: Ints) -> None:
        """Start the disk reads for these rows."""

    def start_downloads(self, rows: Ints) -> None:
        """Start to download the remote shards that these rows start in."""


class SourceRows(Rows, Protocol):
    """The rows of one source."""

    @property
    def countable_rows(self) -> float:
        """The most rows of one optimizer step whose targets are worth counting one by one."""

    def count_targets(self, rows: Ints) -> Ints:
        """The targets of each row, found with as little reading as can be."""

    def count_loss_terms(self, rows: Ints) -> Ints:
        """What a step's loss is the mean over, in each row: its targets, its examples or its pairs."""

    def attention_pairs(self, rows: Ints) -> Ints:
        """For each line of these rows: the keys that its inputs see, which is the sum of their `position_ids + 1`."""

    def ranges(self, row: int) -> list[tuple[int, int]]:
        """The ranges of the corpus that the row is made of."""

    def usage(self) -> Usage: ...
