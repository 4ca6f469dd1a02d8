"""What of each example fits a row, and which examples are dropped."""

import operator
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
    targets: int
    """All that the examples have, before any is cut or dropped."""
    lost_targets: int
    seq_len_needed: int
    """A `seq_len` at which no example with a target is too long. It is 0 if none is too long now."""

    def plus(self, other: "Flaws") -> "Flaws":
        sums = Flaws(*map(operator.add, self, other))
        return sums._replace(seq_len_needed=max(self.seq_len_needed, other.seq_len_needed))


class _Spans(NamedTuple):
    """The spans of target tokens that fit a row, in corpus order. Tokens count from their example's first."""

    numbers: Ints
    """The place of each span in the index."""
    firsts: Ints
    stops: Ints
    counts: Ints
    """How many each document has."""
    targets_before_fitting: int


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
        if fitting.packs and fitting.overlong == "drop":  # the sides of a pair may be divided into many documents
            unit_widths = sums_between(lengths - fitting.unused_tokens - shared, unit_edges)
            is_overlong |= (unit_widths > fitting.seq_len).repeat(np.diff(unit_edges))
        spans = _spans_that_fit(index, span_edges, documents, rooms, is_overlong, fitting)
        # An example with no span is dropped, and one that is too long ends with its last span that fits.
        kept = np.flatnonzero((sums_between(spans.counts == 0, unit_edges) == 0).repeat(np.diff(unit_edges)))
        last_spans = spans.counts.cumsum()[kept] - 1
        widths = np.where(is_overlong[kept], spans.stops[last_spans], lengths[kept]) - fitting.unused_tokens
        return cls(documents, starts, lengths, is_overlong, spans, kept, last_spans, widths, unit_edges, shared)

    def flaws(self, index: Arrays, fitting: Fitting) -> Flaws:
        def in_any(values: Array) -> Array:
            return sums_between(values, self.unit_edges) > 0

        spans, sizes = self.spans, np.diff(self.unit_edges)
        is_dropped, is_unanswered = in_any(spans.counts == 0), in_any(index["span_counts"][self.documents] == 0)
        is_span_kept = ~is_dropped.repeat(sizes).repeat(spans.counts)
        kept_targets = _target_counts(spans.firsts, spans.stops, fitting)[is_span_kept].sum()
        is_unfit = (in_any(self.is_overlong) & ~is_unanswered).repeat(sizes)
        return Flaws(
            truncated=(in_any(self.is_overlong) & ~is_dropped).sum(),
            dropped=is_dropped.sum(),
            empty_answers=index["span_is_empty"][self.spans.numbers].sum(),
            unanswered=is_unanswered.sum(),
            targets=spans.targets_before_fitting,
            lost_targets=spans.targets_before_fitting - kept_targets,
            seq_len_needed=self._widths_needed(fitting)[is_unfit].max(initial=0),
        )

    def first_overlong(self, fitting: Fitting) -> list[int]:
        """See `ExamplePlan.first_overlong`."""
        if not self.is_overlong.any():
            return []
        first = int(self.is_overlong.argmax())
        return [self.documents[first], self._widths_needed(fitting)[first] + fitting.unused_tokens]

    def _widths_needed(self, fitting: Fitting) -> Ints:
        """Return the columns that each document needs, together with those that must be packed beside it."""
        widths = self.lengths - fitting.unused_tokens
        if fitting.packs and fitting.sides > 1:
            return sums_between(widths - self.shared, self.unit_edges).repeat(np.diff(self.unit_edges))
        return widths


def _target_counts(firsts: Ints, stops: Ints, fitting: Fitting) -> Ints:
    return (stops - (1 if fitting.trains_on_all else firsts)).clip(0)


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
    targets = int(_target_counts(firsts, stops, fitting).sum())
    return _Spans(numbers[fits], firsts[fits], np.minimum(stops, room)[fits], counts, targets)
