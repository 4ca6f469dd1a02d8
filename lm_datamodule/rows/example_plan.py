"""Which examples go into which row, and where their targets are.

An example of n tokens takes n - 1 columns: its last token is a target and never an input.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple, Self

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of, ragged
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.rows.block import lines_of
from lm_datamodule.rows.packing import pack

_CHUNK = 1 << 18  # even, so that no pair is divided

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


class RowTotals(NamedTuple):
    """How much of each thing some rows hold. The plan stores running totals of these."""

    examples: Ints
    target_ranges: Ints
    inputs: Ints
    targets: Ints


class PlacedExamples(NamedTuple):
    """Examples in row order."""

    starts: Ints
    """In the corpus."""
    widths: Ints
    columns: Ints
    """The first that each takes in its row."""
    end_columns: Ints
    """The column of each one's last target."""
    end_ids: Ints
    """That target. In a truncated example it is the end token, and not the corpus's next."""


class Flaws(NamedTuple):
    """The counts of examples that users are warned of."""

    truncated: int
    dropped: int
    empty_answers: int
    unanswered: int
    """Those of the dropped that have no target at any length."""


def plan_examples(index: Arrays, corpus: Corpus, documents: Ints, fitting: Fitting) -> Iterator[Arrays]:
    """The arrays of an `ExamplePlan` for `documents`, which are numbers in `index`.

    Only the packing sees all examples at once. The rest goes a chunk at a time, which bounds the memory.
    """
    group, span_edges = 2 if fitting.are_pairs else 1, edges_of(index["span_counts"])
    fit = functools.partial(_Fitted.of, index, span_edges, corpus.size, fitting)
    kept, widths, flaws = [documents[:0]], [documents[:0]], np.zeros(len(Flaws._fields), np.int64)
    first_overlong: list[int] = []
    for low in range(0, len(documents), _CHUNK):
        own = fit(documents[low : low + _CHUNK])
        kept.append(own.documents[own.kept])
        widths.append(_by_group(own.widths, group).sum(1))
        flaws += own.flaws(index, group)
        first_overlong = first_overlong or own.first_overlong(group if fitting.packs else 1)
    yield {"flaws": flaws, "first_overlong": np.array(first_overlong, np.int64)}

    documents, group_widths = np.concatenate(kept), np.concatenate(widths)
    del kept, widths
    if fitting.packs:
        order, row_edges = pack(group_widths, fitting.seq_len)
        documents, row_edges = documents[lines_of(order, group)], row_edges * group
    else:
        row_edges = np.arange(len(documents) + 1)
    before = np.zeros(len(RowTotals._fields), np.int64)
    yield {"rows": before, "examples": documents[:0], "target_ranges": documents[:0]}
    firsts = np.unique(row_edges.searchsorted([*range(0, len(documents), _CHUNK), len(documents)]))
    for low, high in itertools.pairwise(firsts.tolist()):
        own = fit(documents[row_edges[low] : row_edges[high]])
        totals, placed, target_ranges = _placed(own, row_edges[low : high + 1] - row_edges[low], index, corpus, fitting)
        rows = np.stack(totals, 1)[1:] + before
        before = rows[-1]
        examples = np.stack(placed, 1, dtype=np.int64)
        yield {"rows": rows.ravel(), "examples": examples.ravel(), "target_ranges": target_ranges.ravel()}


class ExamplePlan:
    """A plan, over the arrays that the cache keeps. They are flattened from 2-D, so one read gets a row's values."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    @property
    def row_count(self) -> int:
        return len(self.arrays["rows"]) // len(RowTotals._fields) - 1

    @property
    def flaws(self) -> Flaws:
        return Flaws(*self.arrays["flaws"].tolist())

    @property
    def first_overlong(self) -> list[int]:
        """The document and the length of the first example that is too long. Empty if none is."""
        return self.arrays["first_overlong"].tolist()  # type: ignore[no-any-return]

    def before(self, rows: Ints) -> RowTotals:
        return RowTotals(*self.arrays["rows"].reshape(-1, len(RowTotals._fields)).take(rows, 0).T)

    def extents(self, rows: Ints) -> tuple[RowTotals, RowTotals]:
        """What lies before each of these rows, and what lies within it."""
        table = self.arrays["rows"].reshape(-1, len(RowTotals._fields))
        before = table.take(rows, 0)
        return RowTotals(*before.T), RowTotals(*(table.take(rows + 1, 0) - before).T)

    def examples(self, firsts: Ints, counts: Ints) -> PlacedExamples:
        table = self.arrays["examples"].reshape(-1, len(PlacedExamples._fields))
        return PlacedExamples(*table.take(ragged(firsts, counts), 0).T)

    def target_ranges(self, firsts: Ints, counts: Ints) -> Ints:
        """[ranges, 2]: the first column of each range of targets, and the column after its last."""
        return self.arrays["target_ranges"].reshape(-1, 2).take(ragged(firsts, counts), 0)


class _Spans(NamedTuple):
    """The spans of target tokens that fit a row, in corpus order. Tokens count from their example's first."""

    numbers: Ints
    """In the index."""
    firsts: Ints
    stops: Ints
    counts: Ints
    """How many each document has."""


class _Fitted(NamedTuple):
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
        kept = np.flatnonzero(_by_group(spans.counts > 0, group).all(1).repeat(group))
        last_spans = spans.counts.cumsum()[kept] - 1
        widths = np.where(is_overlong[kept], spans.stops[last_spans], lengths[kept]) - 1
        return cls(documents, starts, lengths, is_overlong, spans, kept, last_spans, widths)

    def flaws(self, index: Arrays, group: int) -> Flaws:
        return Flaws(
            _by_group(self.is_overlong[self.kept], group).any(1).sum(),
            (len(self.documents) - len(self.kept)) // group,
            index["span_is_empty"][self.spans.numbers].sum(),
            _by_group(index["span_counts"][self.documents] == 0, group).any(1).sum(),
        )

    def first_overlong(self, sharing_a_row: int) -> list[int]:
        """See `ExamplePlan.first_overlong`."""
        for first in np.flatnonzero(self.is_overlong)[:1]:
            return [self.documents[first], _by_group(self.lengths - 1, sharing_a_row)[first // sharing_a_row].sum() + 1]
        return []


def _placed(
    fitted: _Fitted, row_edges: Ints, index: Arrays, corpus: Corpus, fitting: Fitting
) -> tuple[RowTotals, PlacedExamples, Ints]:
    """For examples that are all kept and in row order: the rows' running totals, the examples and the ranges."""
    _, starts, _, is_overlong, spans, _, last_spans, widths = fitted
    input_edges = edges_of(widths)
    columns = input_edges[:-1] - input_edges[row_edges[:-1]].repeat(np.diff(row_edges))
    # Token t is the target of column t - 1.
    target_ranges = np.stack(
        [np.zeros_like(spans.stops) if fitting.trains_on_all else spans.firsts - 1, spans.stops - 1], 1
    )
    target_ranges = target_ranges + columns.repeat(spans.counts)[:, None]
    range_edges = edges_of(spans.counts)[row_edges]
    targets = edges_of(target_ranges[:, 1] - target_ranges[:, 0])[range_edges]
    end_columns, end_ids = columns + spans.stops[last_spans] - 2, index["span_ends"][spans.numbers[last_spans]]
    if fitting.overlong == "cut" and (cut := np.flatnonzero(is_overlong)).size:
        ends = Pieces(starts[cut] + widths[cut], np.ones_like(cut), np.arange(len(cut)))
        end_ids[cut] = corpus.read(ends, (len(cut), 1), None)[:, 0]
    totals = RowTotals(row_edges, range_edges, input_edges[row_edges], targets)
    return totals, PlacedExamples(starts, widths, columns, end_columns, end_ids), target_ranges


def _by_group(values: Array, group: int) -> Array:
    return values.reshape(-1, group)


def _rooms(lengths: Ints, fitting: Fitting) -> Ints:
    """The most tokens that each example may keep. A side of a packed pair has half a row, and what the other leaves."""
    if not (fitting.are_pairs and fitting.packs):
        return np.broadcast_to(fitting.seq_len + 1, len(lengths))
    halves = fitting.seq_len // 2, fitting.seq_len - fitting.seq_len // 2
    taken = np.minimum(_by_group(lengths - 1, 2), halves)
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
