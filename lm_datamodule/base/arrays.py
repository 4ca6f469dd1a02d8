"""The types of NumPy arrays, and two ways to work with runs of values that lie in one flat array."""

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
