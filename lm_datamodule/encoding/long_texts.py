"""Encodes a long text in slices that give the same ids.

That bounds a tokenizer's memory, and spreads one document over the cores.
"""

import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of

Encode = Callable[[Sequence[str]], tuple[Array, Ints]]
"""A function from texts to all their ids, and the edges between the texts."""

SLICE_CHARS = 1 << 17
# A slice is encoded behind this, whose ids are then dropped: tokenizers may add a space at the very start of a text.
_ANCHOR = "a"
_GAPS = (re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])"), re.compile(r"(?<=\w)\W"), re.compile(r"(?<=\S)\s"))
_CONTEXT, _TRIES = 256, 8


def encode_in_slices(encode: Encode, texts: Sequence[str], continued: bool) -> tuple[Array, Ints]:
    """Return what `encode(texts)` would. With `continued`, the first text is what follows a `safe_cut`."""
    if not continued and max(map(len, texts), default=0) <= SLICE_CHARS:
        return encode(texts)
    slices: list[str] = []
    first_slices, anchored = [], []  # both hold numbers of slices
    for number, text in enumerate(texts):
        first_slices.append(len(slices))
        for start, stop in itertools.pairwise(_slice_edges(encode, text)):
            follows_a_cut = start > 0 or (continued and number == 0)
            if follows_a_cut:
                anchored.append(len(slices))
            slices.append(_ANCHOR + text[start:stop] if follows_a_cut else text[start:stop])
    ids, edges = _encode_without_anchors(encode, slices, anchored)
    return ids, edges[[*first_slices, len(slices)]]


def _slice_edges(encode: Encode, text: str) -> list[int]:
    wanted = range(SLICE_CHARS, len(text) - SLICE_CHARS // 4, SLICE_CHARS)
    cuts = (safe_cut(encode, text, near) for near in wanted)
    return [0, *(cut for cut in cuts if cut is not None), len(text)]


def _encode_without_anchors(encode: Encode, slices: list[str], anchored: list[int]) -> tuple[Array, Ints]:
    """Encode the slices, and drop the anchor's ids from the start of each `anchored` one."""
    ids, edges = encode([*slices, _ANCHOR])
    lengths = np.diff(edges)
    anchor_length = lengths[-1]
    lengths[anchored] -= anchor_length
    kept_starts, kept_stops = [0, *(edges[anchored] + anchor_length)], [*edges[anchored], edges[-2]]
    kept = [ids[start:stop] for start, stop in zip(kept_starts, kept_stops)]
    return np.concatenate(kept), edges_of(lengths[:-1])


def safe_cut(encode: Encode, text: str, start: int) -> int | None:
    """Return a place from `start` on where the text can be cut without changing its ids, if one is found."""
    for gap in _GAPS:
        at = start
        for _ in range(_TRIES):
            if (found := gap.search(text, at, min(start + SLICE_CHARS, len(text) - _CONTEXT))) is None:
                break
            at = found.start()
            left, right = text[max(0, at - _CONTEXT) : at], text[at : at + _CONTEXT]
            ids, edges = encode([left + right, left, _ANCHOR + right, _ANCHOR])
            whole, before, after, anchor = np.split(ids, edges[1:-1])
            if np.array_equal(whole, np.concatenate([before, after[len(anchor) :]])):
                return at
            at += 1
    return None
