"""Runs of tokens on their way into a block."""

from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Ints, ragged


class Pieces(NamedTuple):
    """Ranges of tokens to copy into a block, with an entry for each in all three arrays."""

    starts: Ints
    lengths: Ints
    destinations: Ints
    """Where each piece goes in the flattened block."""


def cut(pieces: Pieces, edges: Ints) -> tuple[Ints, Pieces]:
    """Cut the pieces at ascending `edges`, and say between which two edges each result lies.

    Result i is the first part of piece i. Any further parts come after all those.
    """
    starts, lengths, destinations = pieces
    if len(edges) == 2:
        return np.zeros(len(starts), np.int64), pieces
    owners = edges.searchsorted(starts, "right") - 1
    room = edges[1:][owners] - starts
    crossing = np.flatnonzero(lengths > room)
    if not len(crossing):
        return owners, pieces
    ends = starts[crossing] + lengths[crossing]
    counts = edges.searchsorted(ends) - 1 - owners[crossing]
    later = ragged(owners[crossing] + 1, counts)
    tail_starts = edges[later]
    return np.concatenate([owners, later]), Pieces(
        np.concatenate([starts, tail_starts]),
        np.concatenate([np.minimum(lengths, room), np.minimum(edges[later + 1], ends.repeat(counts)) - tail_starts]),
        np.concatenate([destinations, tail_starts + (destinations[crossing] - starts[crossing]).repeat(counts)]),
    )
