"""Decides which examples go into which row, and where their targets are."""

import functools
from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of, runs_of_about
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.rows.example_plan import PlacedExamples, RowTotals
from lm_datamodule.rows.fitting import Fitted, Fitting, Flaws, by_group
from lm_datamodule.rows.packing import pack

_CHUNK = 1 << 17  # even, so that no pair is divided


def plan_examples(index: Arrays, corpus: Corpus, is_chosen: Array, fitting: Fitting) -> Iterator[Arrays]:
    """The arrays of an `ExamplePlan` for the chosen documents of `index`.

    It goes a chunk at a time, and keeps a few bytes for each example, since the packing must see all their lengths.
    """
    group, span_edges = 2 if fitting.are_pairs else 1, edges_of(index["span_counts"])
    fit = functools.partial(Fitted.of, index, span_edges, corpus.size, fitting)
    documents = np.empty(np.count_nonzero(is_chosen), np.min_scalar_type(len(is_chosen)))
    group_widths = np.empty(len(documents) // group, np.min_scalar_type(group * fitting.seq_len))
    kept, flaws = 0, np.zeros(len(Flaws._fields), np.int64)
    first_overlong: list[int] = []
    for low in range(0, len(is_chosen), _CHUNK):
        own = fit(low + np.flatnonzero(is_chosen[low : low + _CHUNK]))
        first, kept = kept, kept + len(own.kept)
        documents[first:kept] = own.documents[own.kept]
        group_widths[first // group : kept // group] = by_group(own.widths, group).sum(1)
        flaws += own.flaws(index, group)
        first_overlong = first_overlong or own.first_overlong(group if fitting.packs else 1)
    yield {"flaws": flaws, "first_overlong": np.array(first_overlong, np.int64)}

    if fitting.packs:
        order, row_edges = pack(group_widths[: kept // group], fitting.seq_len)
        documents, row_edges = by_group(documents, group)[order].ravel(), row_edges * group
    else:
        row_edges = np.arange(kept + 1)
    before, none = np.zeros(len(RowTotals._fields), np.int64), np.empty(0, np.int64)
    yield {"rows": before, "examples": none, "target_ranges": none}
    for low, high in runs_of_about(row_edges, _CHUNK):
        own = fit(documents[row_edges[low] : row_edges[high]].astype(np.int64))
        totals, placed, target_ranges = _placed(own, row_edges[low : high + 1] - row_edges[low], index, corpus, fitting)
        rows = np.stack(totals, 1)[1:] + before
        before = rows[-1]
        examples = np.stack(placed, 1, dtype=np.int64)
        yield {"rows": rows.ravel(), "examples": examples.ravel(), "target_ranges": target_ranges.ravel()}


def _placed(
    fitted: Fitted, row_edges: Ints, index: Arrays, corpus: Corpus, fitting: Fitting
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
