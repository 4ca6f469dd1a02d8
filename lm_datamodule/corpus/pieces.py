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
    """Cut the pieces at ascending `edges`. Return the number of the range that each result lies in, and the results.

    Result i is the head of piece i. The tails of the pieces that cross an edge come after all heads.
    """
    starts, lengths, destinations = pieces
    if len(edges) == 2:
        return np.zeros(len(starts), np.int64), pieces
    owners = edges.searchsorted(starts, "right") - 1
    head_lengths = np.minimum(lengths, edges[owners + 1] - starts)

    stops, crossing = starts + lengths, np.flatnonzero(head_lengths < lengths)
    tail_counts = edges.searchsorted(stops[crossing]) - 1 - owners[crossing]
    tail_owners = ragged(owners[crossing] + 1, tail_counts)
    parents = crossing.repeat(tail_counts)  # the piece that each tail was cut from
    tail_starts = edges[tail_owners]
    tail_lengths = np.minimum(edges[tail_owners + 1], stops[parents]) - tail_starts
    tail_destinations = destinations[parents] + tail_starts - starts[parents]

    return np.concatenate([owners, tail_owners]), Pieces(
        np.concatenate([starts, tail_starts]),
        np.concatenate([head_lengths, tail_lengths]),
        np.concatenate([destinations, tail_destinations]),
    )
