"""Encoding a long text in slices that give the same ids.

That bounds a tokenizer's memory, and spreads one document over the cores.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of

Encode = Callable[[Sequence[str]], tuple[Array, Ints]]
"""From texts to all their ids, and the edges between the texts."""

SLICE_CHARS = 1 << 17
# A slice is encoded behind this, whose ids are then dropped: tokenizers may add a space at the very start of a text.
_ANCHOR = "a"
_GAPS = (re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])"), re.compile(r"(?<=\w)\W"), re.compile(r"(?<=\S)\s"))
_CONTEXT, _TRIES = 256, 8


def encode_in_slices(encode: Encode, texts: Sequence[str], continued: bool) -> tuple[Array, Ints]:
    """As `encode(texts)`. With `continued`, the first text is what follows a `safe_cut`."""
    if not continued and max(map(len, texts), default=0) <= SLICE_CHARS:
        return encode(texts)
    slices: list[str] = []
    firsts, anchored = [], []
    for number, text in enumerate(texts):
        firsts.append(len(slices))
        cuts = [0]
        for near in range(SLICE_CHARS, len(text) - SLICE_CHARS // 4, SLICE_CHARS):
            if (at := safe_cut(encode, text, near)) is not None:
                cuts.append(at)
        for start, stop in zip(cuts, [*cuts[1:], len(text)]):
            if start or (continued and not number):
                anchored.append(len(slices))
                slices.append(_ANCHOR + text[start:stop])
            else:
                slices.append(text[start:stop])
    ids, edges = encode([*slices, _ANCHOR])
    lengths = np.diff(edges)
    anchor_ids = lengths[-1]
    lengths[anchored] -= anchor_ids
    kept = zip([0, *(edges[anchored] + anchor_ids)], [*edges[anchored], edges[-2]])
    return np.concatenate([ids[start:stop] for start, stop in kept]), edges_of(lengths)[[*firsts, len(slices)]]


def safe_cut(encode: Encode, text: str, start: int) -> int | None:
    """A place from `start` on where the text can be cut without changing its ids."""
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
