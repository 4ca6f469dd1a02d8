"""The hashes that checkpoints store or imply. They are part of the stored format, so their results never change."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_BASE, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64
_CHUNK = 1 << 14


class Checksum(NamedTuple):
    """Of a sequence of whole numbers: value i times `_BASE ** i`, summed.

    The checksums of parts give that of the whole. So it depends neither on dtypes nor on how the cache divides a
    corpus, and is worked out where each part is encoded.
    """

    total: int = 0
    length: int = 0

    def followed_by(self, later: "Checksum") -> "Checksum":
        total = self.total + pow(_BASE, self.length, _MODULUS) * later.total
        return Checksum(total % _MODULUS, self.length + later.length)

    def extended(self, values: NDArray[Any]) -> "Checksum":
        total, step = 0, pow(_BASE, _CHUNK, _MODULUS)
        for at in reversed(range(0, len(values), _CHUNK)):
            chunk = values[at : at + _CHUNK].astype(np.uint64)
            total = (total * step + int(chunk @ _powers()[: len(chunk)])) % _MODULUS
        return self.followed_by(Checksum(total, len(values)))


@functools.cache
def _powers() -> NDArray[np.uint64]:
    return np.uint64(_BASE) ** np.arange(_CHUNK, dtype=np.uint64)
