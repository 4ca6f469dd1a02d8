"""A shuffle that is computed and never stored."""

import math

import numpy as np
from numpy.typing import NDArray

from lm_datamodule.base.arrays import Ints, ceil_div

_Words = NDArray[np.uint64]

_ROUNDS = 6
_ODD = [np.uint64(value) for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_HALF = np.uint64(32)


def permute(indices: Ints, size: int, key: int, pass_numbers: Ints | int = 0) -> Ints:
    """Return where `indices` go in a permutation of `range(size)`. Each key and pass gives another permutation.

    It is a Feistel network over a grid that is barely larger than `size`. The few values that land past the end go
    through again, so a call nearly always runs it once or twice.
    """
    height = max(4, math.isqrt(size - 1) + 1)
    width = max(4, ceil_div(size, height))
    keys = _scramble(_scramble(np.atleast_1d(pass_numbers).astype(np.uint64) + np.uint64(key)) + _ODD[0])
    values = _feistel(indices.astype(np.uint64), height, width, keys)
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = _feistel(values[outside], height, width, keys[outside] if len(keys) > 1 else keys)
        outside = outside[values[outside] >= size]
    return values.view(np.int64)


def _scramble(words: _Words) -> _Words:
    words *= _ODD[1]
    words ^= words >> _HALF
    words *= _ODD[2]
    return words


def _feistel(values: _Words, height: int, width: int, keys: _Words) -> _Words:
    left_size, right_size = np.uint64(height), np.uint64(width)
    left = values // right_size
    right = values - left * right_size
    for _ in range(_ROUNDS):
        keys = keys + _ODD[0]
        step = _scramble(right + keys)
        step >>= _HALF  # the top half is the well-mixed one; scaling it needs no division
        step *= left_size
        step >>= _HALF
        step += left
        np.minimum(step, step - left_size, out=step)  # modulo, since the difference wraps when it is negative
        left, right, left_size, right_size = right, step, right_size, left_size
    return left * right_size + right
