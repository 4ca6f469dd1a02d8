"""The types of NumPy arrays, and some ways to work with runs of values that lie in one flat array."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]


def id_dtype(vocab_size: int) -> type[np.uint16 | np.uint32]:
    """What the cache holds token ids as."""
    return np.uint16 if vocab_size <= 2**16 else np.uint32


def ragged(firsts: Ints, counts: Ints) -> Ints:
    """The ranges `firsts[i]` to `firsts[i] + counts[i]`, joined."""
    ends = counts.cumsum()
    offsets: Ints = (firsts - ends + counts).repeat(counts)
    return offsets + np.arange(len(offsets))


def edges_of(lengths: Ints | list[int]) -> Ints:
    """0, then the running total."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=edges[1:])
    return edges


def runs_of_about(edges: Ints, size: int) -> Iterator[tuple[int, int]]:
    """Divides the things between `edges` into runs of about this total size. Gives each run's first and its stop."""
    return itertools.pairwise(np.unique(edges.searchsorted([*range(0, edges[-1], size), edges[-1]])).tolist())
