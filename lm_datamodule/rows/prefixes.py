"""Finds the tokens that documents start with in common. Rows follow from it, so it is part of the stored format."""

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of, runs_of_about
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces

_LEAST_OPENING = 16  # tokens
_COMPARED_TOKENS = 1 << 20  # at a time


def common_lengths(corpus: Corpus, ones: Ints, others: Ints, most: Ints) -> Ints:
    """Return for how many tokens the corpus is the same from `ones[i]` as from `others[i]`, up to `most[i]`."""
    found, compared = np.zeros(len(most), np.int64), np.flatnonzero(most > 0)
    for low, high in runs_of_about(edges_of(most[compared]), _COMPARED_TOKENS):
        some = compared[low:high]
        lengths, edges = most[some], edges_of(most[some])
        one, other = (corpus.read(Pieces(at[some], lengths, edges[:-1]), (1, edges[-1]), 0) for at in (ones, others))
        differences = np.append(np.flatnonzero(one != other), edges[-1])
        found[some] = np.minimum(differences[differences.searchsorted(edges[:-1])] - edges[:-1], lengths)
    return found


def common_openings(corpus: Corpus, starts: Ints, most: Ints, widths: Ints, seq_len: int) -> tuple[Ints, Ints]:
    """Sort trees into classes that open with the same tokens, such as a system prompt.

    A tree takes `widths[i]` columns, and may share `most[i]` tokens from `starts[i]`. Return each one's class, and the
    tokens that its class has in common. All start in class 0, which has none. Some leave a class for a new one where
    they go on alike, are enough to fill a row, and save more than the row that they may leave part empty costs.
    """
    classes, common = np.zeros(len(starts), np.int64), np.zeros(len(starts), np.int64)
    trees = np.arange(len(starts))
    while len(trees := trees[most[trees] >= common[trees] + _LEAST_OPENING]):
        leaders, kinds = _alike(corpus, starts[trees] + common[trees], classes[trees])
        leaders, sizes = trees[leaders], np.bincount(kinds)
        fills_a_row = (sizes > 1) & (np.bincount(kinds, widths[trees] - common[trees]) >= seq_len)
        trees, kinds = trees[fills_a_row[kinds]], kinds[fills_a_row[kinds]]

        gains = np.full(len(leaders), seq_len)
        np.minimum.at(gains, kinds, most[trees] - common[trees])
        following = starts[trees] + common[trees], (starts[leaders] + common[leaders])[kinds]
        np.minimum.at(gains, kinds, common_lengths(corpus, *following, gains[kinds]))
        pays = (sizes - 1) * gains > common[leaders]
        trees, kinds = trees[pays[kinds]], kinds[pays[kinds]]
        classes[trees] = classes.max() + 1 + kinds
        common[trees] += gains[kinds]
    return classes, common


def _alike(corpus: Corpus, starts: Ints, classes: Ints) -> tuple[Ints, Ints]:
    """Group those of one class whose next tokens agree. Return the first of each group, and each one's group."""
    count = len(starts)
    pieces = Pieces(starts, np.full(count, _LEAST_OPENING), np.arange(count) * _LEAST_OPENING)
    keys = np.empty((count, 1 + _LEAST_OPENING), ">u4")  # compared as bytes, so in one order on every platform
    keys[:, 0], keys[:, 1:] = classes, corpus.read(pieces, (count, _LEAST_OPENING))
    _, firsts, groups = np.unique(keys.view(f"V{keys[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    return firsts, groups
