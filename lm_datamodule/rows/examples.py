"""Examples in rows: one each and padded, or packed.

An example of n tokens takes n - 1 positions. Its last token is a target and never an input.
"""

from dataclasses import dataclass

import numpy as np

from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces, edges_of, ragged
from lm_datamodule.order.permutation import Ints
from lm_datamodule.rows.block import Block, Usage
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
    span_edges = edges_of(counts[kept])
    lasts = span_edges[1:] - 1
    plan = {
        "starts": starts[kept],
        "widths": np.where(is_overlong[kept], stops[lasts], lengths[kept]) - 1,
        "ends": index["span_ends"][spans[lasts]],
        "span_edges": span_edges,
        "span_starts": np.zeros_like(firsts) if whole else firsts - 1,
        "span_stops": stops - 1,
        "truncated_dropped": np.array([is_overlong[kept].sum(), len(documents) - len(kept)]),
        "first_overlong": np.stack([documents[is_overlong][:1], lengths[is_overlong][:1]]).ravel(),
    }
    if packed:
        plan["members"], plan["row_edges"] = pack(plan["widths"], seq_len)
    return plan


@dataclass(frozen=True)
class Examples:
    corpus: Corpus
    plan: Arrays
    seq_len: int
    pad_id: int
    segmented: bool

    @property
    def count(self) -> int:
        return len(self.plan["row_edges"]) - 1 if "row_edges" in self.plan else len(self.plan["starts"])

    def gather(self, rows: Ints) -> Block:
        plan, width = self.plan, self.seq_len
        examples, row, column, lengths = self._members(rows)
        widths = plan["widths"][examples]
        pieces = Pieces(plan["starts"][examples], widths, row * (width + 1) + column)
        block = Block(self.corpus.read(pieces, (len(rows), width + 1), self.pad_id), lengths=lengths)
        places = row * width + column
        firsts = plan["span_edges"][examples]
        counts = plan["span_edges"][examples + 1] - firsts
        spans, bases = ragged(firsts, counts), places.repeat(counts)
        stops = bases + plan["span_stops"][spans]
        block.keep_targets(bases + plan["span_starts"][spans], stops)
        block.shifted().reshape(-1)[stops[counts.cumsum() - 1] - 1] = plan["ends"][examples]
        if self.segmented:
            block.segment(places[column > 0])
        return block

    def read_soon(self, rows: Ints) -> None:
        examples = self._members(rows)[0]
        self.corpus.read_soon(Pieces(self.plan["starts"][examples], self.plan["widths"][examples], examples))

    def want(self, rows: Ints) -> None:
        """Examples are always in the cache."""

    def ranges(self, row: int) -> list[tuple[int, int]]:
        examples = self._members(np.array([row]))[0]
        starts, widths = self.plan["starts"][examples], self.plan["widths"][examples]
        return list(zip(starts.tolist(), (starts + widths + 1).tolist()))

    def usage(self) -> Usage:
        return Usage(int(self.plan["widths"].sum()), int((self.plan["span_stops"] - self.plan["span_starts"]).sum()))

    def _members(self, rows: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """The examples of these rows, the row and the column at which each starts, and each row's length."""
        if "row_edges" not in self.plan:
            return rows, np.arange(len(rows)), np.zeros_like(rows), self.plan["widths"][rows]
        firsts = self.plan["row_edges"][rows]
        counts = self.plan["row_edges"][rows + 1] - firsts
        examples = self.plan["members"][ragged(firsts, counts)]
        edges = edges_of(self.plan["widths"][examples])
        row_edges = edges[edges_of(counts)]
        row = np.arange(len(rows)).repeat(counts)
        return examples, row, edges[:-1] - row_edges[row], np.diff(row_edges)
