"""The hashes that checkpoints store or imply. They are part of the stored format, so their results never change."""

import functools
import hashlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from lm_datamodule.base.arrays import Array

HASHED_CHARS = 1 << 16
SPREAD = np.uint64(0x9E3779B97F4A7C15)
"""Two numbers make one hash as `first * SPREAD + second`."""

_BASE, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64
_AT_ONCE = 1 << 14


def content_key(*parts: Any) -> str:
    """A name for plain values, whatever the order of their mappings."""
    return xxhash.xxh3_128_hexdigest(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS))


def order_key(*parts: object) -> int:
    """The key of a permutation."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def byte_hashes(values: Iterable[Any]) -> Iterator[int]:
    return map(xxhash.xxh3_64_intdigest, values)


def text_hashes(texts: Iterable[str], chars: int = HASHED_CHARS) -> Array:
    """Hash the first characters of each text. The hash of a split key decides its split."""
    heads = map(operator.itemgetter(slice(chars)), texts)
    return np.fromiter(byte_hashes(map(str.encode, heads)), np.uint64)


class Checksum(NamedTuple):
    """A checksum of a sequence of whole numbers: value i times `_BASE ** i`, summed.

    The checksums of parts give that of the whole. So it depends neither on dtypes nor on how the cache divides a
    corpus, and is worked out where each part is encoded.
    """

    total: int = 0
    length: int = 0

    def followed_by(self, later: "Checksum") -> "Checksum":
        total = self.total + pow(_BASE, self.length, _MODULUS) * later.total
        return Checksum(total % _MODULUS, self.length + later.length)

    def extended(self, values: Array) -> "Checksum":
        total, step = 0, pow(_BASE, _AT_ONCE, _MODULUS)
        for at in reversed(range(0, len(values), _AT_ONCE)):
            some = values[at : at + _AT_ONCE].astype(np.uint64)
            total = (total * step + int(some @ _powers()[: len(some)])) % _MODULUS
        return self.followed_by(Checksum(total, len(values)))


@functools.cache
def _powers() -> NDArray[np.uint64]:
    return np.uint64(_BASE) ** np.arange(_AT_ONCE, dtype=np.uint64)
