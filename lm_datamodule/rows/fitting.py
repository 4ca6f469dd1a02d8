"""What of each example fits a row, and which examples are dropped."""

from typing import Literal, NamedTuple, Self

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, ragged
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
    are_pairs: bool
    """Every two examples are a pair, which is kept or dropped as one, and packed into one row."""


class Flaws(NamedTuple):
    """The counts of examples that users are warned of."""

    truncated: int
    dropped: int
    empty_answers: int
    unanswered: int
    """Those of the dropped that have no target at any length."""


class _Spans(NamedTuple):
    """The spans of target tokens that fit a row, in corpus order. Tokens count from their example's first."""

    numbers: Ints
    """In the index."""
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

    @classmethod
    def of(cls, index: Arrays, span_edges: Ints, corpus_size: int, fitting: Fitting, documents: Ints) -> Self:
        starts, count = index["starts"][documents], len(index["starts"])
        ends = np.where(documents + 1 < count, index["starts"].take(documents + 1, mode="clip"), corpus_size)
        lengths, group = ends - starts, 2 if fitting.are_pairs else 1
        rooms = _rooms(lengths, fitting)
        is_overlong = lengths > rooms
        spans = _spans_that_fit(index, span_edges, documents, rooms, is_overlong, fitting)
        # An example with no span is dropped, and one that is too long ends with its last span that fits.
        kept = np.flatnonzero(by_group(spans.counts > 0, group).all(1).repeat(group))
        last_spans = spans.counts.cumsum()[kept] - 1
        widths = np.where(is_overlong[kept], spans.stops[last_spans], lengths[kept]) - 1
        return cls(documents, starts, lengths, is_overlong, spans, kept, last_spans, widths)

    def flaws(self, index: Arrays, group: int) -> Flaws:
        return Flaws(
            by_group(self.is_overlong[self.kept], group).any(1).sum(),
            (len(self.documents) - len(self.kept)) // group,
            index["span_is_empty"][self.spans.numbers].sum(),
            by_group(index["span_counts"][self.documents] == 0, group).any(1).sum(),
        )

    def first_overlong(self, sharing_a_row: int) -> list[int]:
        """See `ExamplePlan.first_overlong`."""
        if not self.is_overlong.any():
            return []
        first = int(self.is_overlong.argmax())
        return [self.documents[first], by_group(self.lengths - 1, sharing_a_row)[first // sharing_a_row].sum() + 1]


def by_group(values: Array, group: int) -> Array:
    """A line for each pair, or with a `group` of 1 for each example."""
    return values.reshape(-1, group)


def _rooms(lengths: Ints, fitting: Fitting) -> Ints:
    """The most tokens that each example may keep. A side of a packed pair has half a row, and what the other leaves."""
    if not (fitting.are_pairs and fitting.packs):
        return np.broadcast_to(fitting.seq_len + 1, len(lengths))
    halves = fitting.seq_len // 2, fitting.seq_len - fitting.seq_len // 2
    taken = np.minimum(by_group(lengths - 1, 2), halves)
    return fitting.seq_len + 1 - taken[:, ::-1].ravel()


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
