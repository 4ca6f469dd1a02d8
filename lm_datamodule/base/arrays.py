"""The types of NumPy arrays, and some ways to work with runs of values that lie in one flat array."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]


def id_dtype(vocab_size: int) -> type[np.uint16 | np.uint32]:
    """Return the dtype in which the cache holds token ids."""
    return np.uint16 if vocab_size <= 2**16 else np.uint32


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up. Unlike `math.ceil`, this is exact for numbers of any size."""
    return -(-dividend // divisor)


def ragged(firsts: Ints, counts: Ints) -> Ints:
    """Return the ranges from `firsts[i]` up to `firsts[i] + counts[i]`, joined into one array."""
    ends = counts.cumsum()
    offsets: Ints = (firsts - ends + counts).repeat(counts)
    return offsets + np.arange(len(offsets))


def edges_of(lengths: Ints | list[int]) -> Ints:
    """Return 0, followed by the running total of the lengths."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=edges[1:])
    return edges


def sums_between(values: Array, edges: Ints) -> Ints:
    return np.diff(edges_of(values.astype(np.int64))[edges])


def runs_of_about(edges: Ints, size: int) -> Iterator[tuple[int, int]]:
    """Divide the items between `edges` into runs of about this total size. Yield each run's first item and its stop."""
    total = edges[-1]
    cuts = np.unique(edges.searchsorted([*range(0, total, size), total]))
    return itertools.pairwise(cuts.tolist())
