"""Decides which examples go into which row, and where their targets are."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of, runs_of_about, sums_between
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.rows.example_plan import PlacedExamples, RowTotals
from lm_datamodule.rows.fitting import Fitted, Fitting, Flaws
from lm_datamodule.rows.packing import pack, pack_runs
from lm_datamodule.rows.trees import depths_of_kept, divide_into_trees, pack_trees, shared_positions

_AT_ONCE = 1 << 17  # even, so that no pair is divided


def plan_examples(index: Arrays, corpus: Corpus, is_chosen: Array, fitting: Fitting) -> Iterator[Arrays]:
    """Yield the arrays of an `ExamplePlan` for the chosen documents of `index`.

    It goes a part at a time, and keeps a few bytes for each example, since the packing must see all their lengths.
    """
    seq_len, shares = fitting.seq_len, fitting.shares_prefixes
    shared = shared_positions(index, corpus, is_chosen, seq_len) if shares else _zeros(len(is_chosen))
    fit = functools.partial(Fitted.of, index, edges_of(index["span_counts"]), corpus.size, fitting, shared)
    documents, widths, reported = _kept_documents(fit, index, is_chosen, fitting)
    depths = depths_of_kept(shared, documents, widths) if shares else _zeros(len(documents))
    has_groups = fitting.keeps_groups and "opens_record" in index
    record_starts = np.flatnonzero(index["opens_record"]) if has_groups else None
    group_edges = None
    if record_starts is not None:
        group_edges = np.append(np.flatnonzero(_opens_group(documents, record_starts)), len(documents))
    scattered = []
    if group_edges is not None and _are_scattered(widths - depths, group_edges, fitting):
        whole_widths = np.diff(index["starts"], append=corpus.size) - fitting.unused_tokens - shared
        scattered = _widest_divided(index, whole_widths * is_chosen, fitting)
    yield reported | {"widest_scattered": np.array(scattered, np.int64)}
    if scattered:
        return
    if shares:
        tree_edges = divide_into_trees(depths, widths, seq_len) if group_edges is None else group_edges
        order, row_edges = pack_trees(index, corpus, documents, widths, depths, tree_edges, seq_len)
        documents, depths = documents[order], depths[order]
    elif fitting.packs:
        order, row_edges = pack(widths, seq_len) if group_edges is None else pack_runs(widths, group_edges, seq_len)
        documents = documents[order]
    else:
        row_edges = np.arange(len(documents) + 1)

    before, none = np.zeros(len(RowTotals._fields), np.int64), np.empty(0, np.int64)
    yield {"rows": before, "examples": none, "target_ranges": none}
    for low, high in runs_of_about(row_edges, _AT_ONCE):
        part = slice(row_edges[low], row_edges[high])
        fitted = fit(documents[part].astype(np.int64))
        opens_group = _opens_group(fitted.documents, record_starts)
        edges = row_edges[low : high + 1] - row_edges[low]
        totals, placed, target_ranges = _placed(fitted, depths[part], edges, opens_group, index, corpus, fitting)
        rows = np.stack(totals, 1)[1:] + before
        before = rows[-1]
        examples = np.stack(placed, 1, dtype=np.int64)
        yield {"rows": rows.ravel(), "examples": examples.ravel(), "target_ranges": target_ranges.ravel()}


def _kept_documents(
    fit: Callable[[Ints], Fitted], index: Arrays, is_chosen: Array, fitting: Fitting
) -> tuple[Array, Array, dict[str, Array]]:
    """Return the documents that are not dropped, the columns that each takes, and what users are told of the rest."""
    documents = np.empty(np.count_nonzero(is_chosen), np.min_scalar_type(len(is_chosen)))
    widths = np.empty(len(documents), np.min_scalar_type(fitting.seq_len))
    kept, flaws = 0, Flaws(*[0] * len(Flaws._fields))
    first_overlong: list[int] = []
    lows = range(0, len(is_chosen), _AT_ONCE)
    if fitting.sides > 1:  # no pair is divided
        lows = np.flatnonzero(index["opens_record"])[::_AT_ONCE].tolist()
    for low, high in itertools.pairwise([*lows, len(is_chosen)]):
        fitted = fit(low + np.flatnonzero(is_chosen[low:high]))
        first, kept = kept, kept + len(fitted.kept)
        documents[first:kept], widths[first:kept] = fitted.documents[fitted.kept], fitted.widths
        flaws = flaws.plus(fitted.flaws(index, fitting))
        first_overlong = first_overlong or fitted.first_overlong(fitting)
    reported = {"flaws": np.array(flaws, np.int64), "first_overlong": np.array(first_overlong, np.int64)}
    return documents[:kept], widths[:kept], reported


def _opens_group(documents: Array, record_starts: Ints | None) -> Array:
    """Return whether each document is of another record than the one before it."""
    if record_starts is None:
        return np.ones(len(documents), bool)
    opens: Array = np.diff(record_starts.searchsorted(documents, "right"), prepend=0) != 0
    return opens


def _are_scattered(widths: Array, group_edges: Ints, fitting: Fitting) -> bool:
    """Return whether some group needs several rows. Without packing, a row has a line for each side and no more."""
    if fitting.packs:
        return bool((sums_between(widths, group_edges) > fitting.seq_len).any())
    return bool((np.diff(group_edges) > fitting.sides).any())


def _widest_divided(index: Arrays, widths: Ints, fitting: Fitting) -> list[int]:
    """Return the first document and the width of the widest divided record. Nothing is cut, so that width will do."""
    edges = np.append(np.flatnonzero(index["opens_record"]), len(widths))
    record_widths = sums_between(widths, edges) * (np.diff(edges) > fitting.sides)
    return [edges[record_widths.argmax()], record_widths.max()]


def _zeros(count: int) -> Ints:
    """Return an array of zeros that takes no memory."""
    return np.broadcast_to(np.int64(0), count)


def _placed(
    fitted: Fitted, depths: Ints, row_edges: Ints, opens_group: Array, index: Arrays, corpus: Corpus, fitting: Fitting
) -> tuple[RowTotals, PlacedExamples, Ints]:
    """For examples that are all kept and in row order: the rows' running totals, the examples and the ranges."""
    starts, spans, last_spans, widths = fitted.starts, fitted.spans, fitted.last_spans, fitted.widths
    input_edges = edges_of(widths - depths)
    columns = input_edges[:-1] - input_edges[row_edges[:-1]].repeat(np.diff(row_edges))
    origins = columns - depths  # where each example's first position would stand
    # Token t is the target of column t - 1.
    target_ranges = np.stack(
        [np.zeros_like(spans.stops) if fitting.trains_on_all else spans.firsts - 1, spans.stops - 1], 1
    )
    target_ranges = target_ranges + origins.repeat(spans.counts)[:, None]
    range_edges = edges_of(spans.counts)[row_edges]
    targets = edges_of(target_ranges[:, 1] - target_ranges[:, 0])[range_edges]
    end_columns, end_ids = origins + spans.stops[last_spans] - 2, index["span_ends"][spans.numbers[last_spans]]
    if fitting.overlong == "cut" and (cut := np.flatnonzero(fitted.is_overlong)).size:
        ends = Pieces(starts[cut] + widths[cut] - fitting.keeps_end, np.ones_like(cut), np.arange(len(cut)))
        end_ids[cut] = corpus.read(ends, (len(cut), 1), None)[:, 0]
    totals = RowTotals(row_edges, range_edges, input_edges[row_edges], targets)
    return (
        totals,
        PlacedExamples(starts, depths, widths - depths, columns, end_columns, end_ids, opens_group),
        target_ranges,
    )
