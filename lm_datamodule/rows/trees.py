"""Packs examples that share their first positions. The plan is part of the stored format: checkpoints imply it.

A document's *depth* is how many of its first positions it takes from the document before it in its row. Only the rest
of it is laid out, so a row holds trees in depth-first order. A document never leaves a target to another.
"""

import itertools

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of, ragged, sums_between
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.rows.packing import pack, pack_runs
from lm_datamodule.rows.prefixes import common_lengths, common_openings


def shared_positions(index: Arrays, corpus: Corpus, is_chosen: Array, seq_len: int) -> Ints:
    """Return for each document how many positions it could take from the one before it, of the same record."""
    starts, shared = index["starts"], np.zeros(len(is_chosen), np.int64)
    later = np.flatnonzero(is_chosen & ~index["opens_record"])
    most = np.minimum(_before_targets(index, later), seq_len)
    # A position is its input and the token after that, so n tokens in common are n - 1 positions.
    tokens = np.minimum(most + 1, starts[later] - starts[later - 1])
    shared[later] = np.maximum(0, common_lengths(corpus, starts[later], starts[later - 1], tokens) - 1)
    return shared


def depths_of_kept(shared: Ints, documents: Array, widths: Array) -> Ints:
    """Return the depths within each record, now that some documents are dropped and others cut to `widths`."""
    if not len(documents):
        return shared[:0]
    stops = documents.astype(np.int64) + 1
    depths: Ints = np.minimum.reduceat(shared[: stops[-1]], np.append(0, stops[:-1]))
    depths[1:] = np.minimum(depths[1:], widths[:-1] - 1)
    return depths


def divide_into_trees(depths: Ints, widths: Array, seq_len: int) -> Ints:
    """Return the edges of the trees. One that outgrows a row ends there, and `depths` gets a 0 for the next."""
    edges = np.append(np.flatnonzero(depths == 0), len(depths))
    for tree in np.flatnonzero(sums_between(widths - depths, edges) > seq_len).tolist():
        used = 0
        for document in range(edges[tree], edges[tree + 1]):
            if used + widths[document] - depths[document] > seq_len:
                used = depths[document] = 0
            used += int(widths[document] - depths[document])
    return np.append(np.flatnonzero(depths == 0), len(depths))


def pack_trees(
    index: Arrays, corpus: Corpus, documents: Array, widths: Array, depths: Ints, tree_edges: Ints, seq_len: int
) -> tuple[Ints, Ints]:
    """Return the places of `documents` in row order, and the edges of the rows among those.

    Trees that open alike are first packed into bunches that hold their opening once, and `depths` is raised for that.
    """
    roots, tree_widths = tree_edges[:-1], sums_between(widths - depths, tree_edges)
    if not len(roots):
        return roots, tree_edges
    # Every document of a tree must hang below the opening, since the next tree goes on from the last one's path.
    most = depths.copy()
    most[roots] = _before_targets(index, documents[roots])
    most = np.minimum.reduceat(most, roots)
    classes, common = common_openings(corpus, index["starts"][documents[roots]], most + 1, tree_widths, seq_len)
    openings = np.maximum(0, common - 1)

    trees, bunch_edges = _bunches(classes, openings, tree_widths, seq_len)
    followers = np.delete(trees, bunch_edges[:-1])
    depths[roots[followers]] = openings[followers]
    tree_widths[followers] -= openings[followers]
    in_rows, row_edges = pack_runs(tree_widths[trees], bunch_edges, seq_len)
    sizes = np.diff(tree_edges)[trees[in_rows]]
    return ragged(roots[trees[in_rows]], sizes), edges_of(sizes)[row_edges]


def _bunches(classes: Ints, openings: Ints, widths: Ints, seq_len: int) -> tuple[Ints, Ints]:
    """Return the trees in the order of their bunches, and the edges of those. A tree of class 0 is by itself."""
    by_class = classes.argsort(kind="stable")
    class_edges = np.append(np.flatnonzero(np.diff(classes[by_class], prepend=0)), len(classes))
    trees, sizes = [by_class[: class_edges[0]]], [np.ones(class_edges[0], np.int64)]
    for low, high in itertools.pairwise(class_edges.tolist()):
        members, opening = by_class[low:high], int(openings[by_class[low]])
        order, edges = pack(widths[members] - opening, seq_len - opening)
        trees.append(members[order])
        sizes.append(np.diff(edges))
    return np.concatenate(trees), edges_of(np.concatenate(sizes))


def _before_targets(index: Arrays, documents: Array) -> Ints:
    """Return how many positions of each document come before its first target. With no target, that is 0."""
    before, has_spans = np.zeros(len(documents), np.int64), index["span_counts"][documents] > 0
    first_spans = edges_of(index["span_counts"])[documents[has_spans]]
    before[has_spans] = np.maximum(index["span_starts"][first_spans], 1) - 1
    return before
