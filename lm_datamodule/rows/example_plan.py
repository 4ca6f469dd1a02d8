"""Which examples go into which row, and where their targets are.

An example of n tokens takes n - 1 columns: its last token is a target and never an input.
"""

from typing import Literal, NamedTuple, Self

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of, ragged
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.rows.block import lines_of
from lm_datamodule.rows.packing import pack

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


class ExamplePlan:
    """A plan, over the arrays that the cache keeps. They are flattened from 2-D, so one read gets a row's values."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    @classmethod
    def make(cls, index: Arrays, corpus: Corpus, documents: Ints, fitting: Fitting) -> Self:
        """Plan rows for `documents`, which are numbers in `index`."""
        starts, lengths = index["starts"][documents], np.diff(index["starts"], append=corpus.size)[documents]
        group = 2 if fitting.are_pairs else 1
        rooms = _rooms(lengths, fitting)
        is_overlong = lengths > rooms
        spans = _spans_that_fit(index, documents, rooms, is_overlong, fitting)

        # An example with no span is dropped, and one that is too long ends with its last span that fits.
        kept = np.flatnonzero(_by_group(spans.counts > 0, group).all(1).repeat(group))
        last_spans = spans.counts.cumsum()[kept] - 1
        widths = np.where(is_overlong[kept], spans.stops[last_spans], lengths[kept]) - 1

        order, row_edges = np.arange(len(kept)), np.arange(len(kept) + 1)
        if fitting.packs:
            order, row_edges = pack(_by_group(widths, group).sum(1), fitting.seq_len)
            order, row_edges = lines_of(order, group), row_edges * group
        kept, last_spans, widths = kept[order], last_spans[order], widths[order]
        input_edges = edges_of(widths)
        columns = input_edges[:-1] - input_edges[row_edges[:-1]].repeat(np.diff(row_edges))

        target_ranges = _target_ranges(spans, last_spans, spans.counts[kept], columns, fitting)
        range_edges = edges_of(spans.counts[kept])[row_edges]
        totals = RowTotals(
            row_edges,
            range_edges,
            input_edges[row_edges],
            edges_of(target_ranges[:, 1] - target_ranges[:, 0])[range_edges],
        )
        end_columns, end_ids = columns + spans.stops[last_spans] - 2, index["span_ends"][spans.numbers[last_spans]]
        if fitting.overlong == "cut" and (cut := np.flatnonzero(is_overlong[kept])).size:
            ends = Pieces(starts[kept[cut]] + widths[cut], np.ones_like(cut), np.arange(len(cut)))
            end_ids[cut] = corpus.read(ends, (len(cut), 1), None)[:, 0]
        placed = PlacedExamples(starts[kept], widths, columns, end_columns, end_ids)
        flaws = Flaws(
            _by_group(is_overlong[kept], group).any(1).sum(),
            (len(documents) - len(kept)) // group,
            index["span_is_empty"][spans.numbers].sum(),
            _by_group(index["span_counts"][documents] == 0, group).any(1).sum(),
        )
        first = np.flatnonzero(is_overlong)[:1]
        needed = _by_group(lengths - 1, group).sum(1)[first // group] + 1 if fitting.packs else lengths[first]
        return cls(
            {
                "rows": np.stack(totals, 1).ravel(),
                "examples": np.stack(placed, 1, dtype=np.int64).ravel(),
                "target_ranges": target_ranges.ravel(),
                "flaws": np.array(flaws),
                "first_overlong": np.concatenate([documents[first], needed]),
            }
        )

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


def _by_group(values: Array, group: int) -> Array:
    return values.reshape(-1, group)


def _rooms(lengths: Ints, fitting: Fitting) -> Ints:
    """The most tokens that each example may keep. A side of a packed pair has half a row, and what the other leaves."""
    if not (fitting.are_pairs and fitting.packs):
        return np.broadcast_to(fitting.seq_len + 1, len(lengths))
    halves = fitting.seq_len // 2, fitting.seq_len - fitting.seq_len // 2
    taken = np.minimum(_by_group(lengths - 1, 2), halves)
    return fitting.seq_len + 1 - taken[:, ::-1].ravel()


def _spans_that_fit(index: Arrays, documents: Ints, rooms: Ints, is_overlong: Array, fitting: Fitting) -> _Spans:
    counts = index["span_counts"][documents]
    numbers = ragged(edges_of(index["span_counts"])[documents], counts)
    owners = np.arange(len(documents)).repeat(counts)
    firsts, stops = np.maximum(index["span_starts"][numbers], 1), index["span_stops"][numbers]  # token 0 is no target
    room = rooms[owners]
    least = 2 if fitting.overlong == "truncate" else 1  # one token of its own, and any end token
    has_room = (stops <= room) | (firsts + least <= room)
    fits = (firsts < stops) & has_room & ((fitting.overlong in ("cut", "truncate")) | ~is_overlong[owners])
    counts = np.bincount(owners[fits], minlength=len(documents))
    return _Spans(numbers[fits], firsts[fits], np.minimum(stops, room)[fits], counts)


def _target_ranges(spans: _Spans, last_spans: Ints, counts: Ints, columns: Ints, fitting: Fitting) -> Ints:
    """The spans of the placed examples, as columns of their rows. Token t is the target of column t - 1."""
    own = ragged(last_spans + 1 - counts, counts)
    target_ranges = np.stack(
        [np.zeros_like(own) if fitting.trains_on_all else spans.firsts[own] - 1, spans.stops[own] - 1], 1
    )
    target_ranges += columns.repeat(counts)[:, None]
    return target_ranges
