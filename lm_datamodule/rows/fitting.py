"""What of each example fits a row, and which examples are dropped."""

from typing import Literal, NamedTuple, Self

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, ragged, sums_between
from lm_datamodule.cache.entry import Arrays

Overlong = Literal["cut", "truncate", "drop", "error"]
"""What becomes of an example that is too long. Truncated, it keeps its end token. Cut, it does not."""


class Fitting(NamedTuple):
    """How examples are fitted to rows."""

    seq_len: int
    overlong: Overlong
    trains_on_all: bool
    """Every token is a target, and not only those of the answer. This needs examples of one span each."""
    packs: bool
    sides: int
    """2 where a record is a pair, whose documents are kept or dropped as one. Otherwise 1."""
    keeps_groups: bool
    """The documents of one record must share a row."""
    keeps_end: bool
    """A document's last token is an input too."""
    shares_prefixes: bool
    """Positions that documents have in common stand in a row once."""

    @property
    def unused_tokens(self) -> int:
        """How many tokens of a document take no column."""
        return 0 if self.keeps_end else 1


class Flaws(NamedTuple):
    """The counts of examples that users are warned of."""

    truncated: int
    dropped: int
    empty_answers: int
    unanswered: int
    """The dropped examples that have no target at any length."""


class _Spans(NamedTuple):
    """The spans of target tokens that fit a row, in corpus order. Tokens count from their example's first."""

    numbers: Ints
    """The place of each span in the index."""
    firsts: Ints
    stops: Ints
    counts: Ints
    """How many each document has."""


class Fitted(NamedTuple):
    """Some documents, and what of each fits a row."""

    documents: Ints
    starts: Ints
    lengths: Ints
    is_overlong: Array
    spans: _Spans
    kept: Ints
    """Which of them are not dropped. The two arrays below are of those alone."""
    last_spans: Ints
    widths: Ints
    unit_edges: Ints
    """The edges, among `documents`, of what is kept or dropped as one: a pair's documents, or else each by itself."""
    shared: Ints
    """How many positions each document can take from the one before it."""

    @classmethod
    def of(
        cls, index: Arrays, span_edges: Ints, corpus_size: int, fitting: Fitting, shared: Ints, documents: Ints
    ) -> Self:
        starts, count = index["starts"][documents], len(index["starts"])
        ends = np.where(documents + 1 < count, index["starts"].take(documents + 1, mode="clip"), corpus_size)
        opens_unit = index["opens_record"][documents] if fitting.sides > 1 else np.ones(len(documents), bool)
        lengths, unit_edges = ends - starts, np.append(np.flatnonzero(opens_unit), len(documents))
        rooms = _rooms(lengths, unit_edges, shared := shared[documents], fitting)
        is_overlong = lengths > rooms
        spans = _spans_that_fit(index, span_edges, documents, rooms, is_overlong, fitting)
        # An example with no span is dropped, and one that is too long ends with its last span that fits.
        kept = np.flatnonzero((sums_between(spans.counts == 0, unit_edges) == 0).repeat(np.diff(unit_edges)))
        last_spans = spans.counts.cumsum()[kept] - 1
        widths = np.where(is_overlong[kept], spans.stops[last_spans], lengths[kept]) - fitting.unused_tokens
        return cls(documents, starts, lengths, is_overlong, spans, kept, last_spans, widths, unit_edges, shared)

    def flaws(self, index: Arrays) -> Flaws:
        def in_any(values: Array) -> Array:
            return sums_between(values, self.unit_edges) > 0

        is_dropped = in_any(self.spans.counts == 0)
        return Flaws(
            truncated=(in_any(self.is_overlong) & ~is_dropped).sum(),
            dropped=is_dropped.sum(),
            empty_answers=index["span_is_empty"][self.spans.numbers].sum(),
            unanswered=in_any(index["span_counts"][self.documents] == 0).sum(),
        )

    def first_overlong(self, fitting: Fitting) -> list[int]:
        """See `ExamplePlan.first_overlong`."""
        if not self.is_overlong.any():
            return []
        first, widths = int(self.is_overlong.argmax()), self.lengths - fitting.unused_tokens
        unit, is_packed_pair = self.unit_edges.searchsorted(first, "right") - 1, fitting.packs and fitting.sides > 1
        width = sums_between(widths - self.shared, self.unit_edges)[unit] if is_packed_pair else widths[first]
        return [self.documents[first], width + fitting.unused_tokens]


def _rooms(lengths: Ints, unit_edges: Ints, shared: Ints, fitting: Fitting) -> Ints:
    """Return the most tokens that each document may keep."""
    rooms = np.full(len(lengths), fitting.seq_len + fitting.unused_tokens)
    if fitting.packs:
        # A side of a packed pair has half of the row after what both share, and what the other leaves of its half.
        pairs: Ints = unit_edges[:-1][np.diff(unit_edges) == 2, None] + np.arange(2)
        common = shared[pairs[:, 1:]]
        halves = (fitting.seq_len - common + np.arange(2)) // 2
        rooms[pairs] -= np.minimum(lengths[pairs] - fitting.unused_tokens - common, halves)[:, ::-1]
    return rooms


def _spans_that_fit(
    index: Arrays, span_edges: Ints, documents: Ints, rooms: Ints, is_overlong: Array, fitting: Fitting
) -> _Spans:
    counts = index["span_counts"][documents]
    numbers = ragged(span_edges[documents], counts)
    owners = np.arange(len(documents)).repeat(counts)
    firsts, stops = np.maximum(index["span_starts"][numbers], 1), index["span_stops"][numbers]  # token 0 is no target
    room = rooms[owners]
    least = 2 if fitting.overlong == "truncate" else 1  # one token of its own, and any end token
    has_room = (stops <= room) | (firsts + least <= room)
    fits = (firsts < stops) & has_room & ((fitting.overlong in ("cut", "truncate")) | ~is_overlong[owners])
    counts = np.bincount(owners[fits], minlength=len(documents))
    return _Spans(numbers[fits], firsts[fits], np.minimum(stops, room)[fits], counts)
