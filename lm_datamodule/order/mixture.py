"""Which source a position of a Mix belongs to.

The sources are halved again and again. At each fork the first p positions send round(p * share) of themselves to the
left, so a source is never further from its share than half a row per fork above it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from lm_datamodule.base.arrays import Ints

_MAX_TOTAL = 2**50


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """Return the smallest whole numbers with the same shares, sorted by name, without the sources of weight 0."""
    shares = {name: Fraction(str(weights[name])) for name in sorted(weights) if weights[name]}
    scale = Fraction(math.lcm(*(share.denominator for share in shares.values())))
    scale = min(scale, _MAX_TOTAL / sum(shares.values(), Fraction()))
    whole = {name: max(1, round(share * scale)) for name, share in shares.items()}
    divisor = math.gcd(*whole.values())
    return {name: weight // divisor for name, weight in whole.items()}


def interleave(positions: Ints, weights: Sequence[int]) -> Iterator[tuple[Ints, Ints]]:
    """Yield for each source which of `positions` it fills, and how many of its rows come before each of those."""

    def fork(where: Ints, positions: Ints, weights: Sequence[int]) -> Iterator[tuple[Ints, Ints]]:
        if len(weights) == 1:
            yield where, positions
            return
        half = len(weights) // 2
        left, total = sum(weights[:half]), sum(weights)
        # positions * left can pass 2**63. A float gives the quotient nearly, and the wrapped remainder corrects it.
        before = (positions * (left / total)).astype(np.int64)
        remainder = positions * left + total // 2 - before * total
        carry = remainder // total
        before += carry
        goes_left = remainder - carry * total + left >= total
        lefts, rights = np.flatnonzero(goes_left), np.flatnonzero(~goes_left)
        yield from fork(where[lefts], before[lefts], weights[:half])
        yield from fork(where[rights], (positions - before)[rights], weights[half:])

    return fork(np.arange(len(positions)), positions, weights)


def counts_before(position: int, weights: Sequence[int]) -> list[int]:
    """Return how many of the first `position` rows each source gives."""
    if len(weights) == 1:
        return [position]
    half, total = len(weights) // 2, sum(weights)
    left = (position * sum(weights[:half]) + total // 2) // total
    return counts_before(left, weights[:half]) + counts_before(position - left, weights[half:])
