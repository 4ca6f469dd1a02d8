"""Which hash decides the split of each document. The rule is the same for every source that has split keys."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import DataError, counted
from lm_datamodule.corpus.splits import SplitFractions, held_out
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.keys import LATER_OUTPUT

MANY_RECORDS = 100


@dataclass(frozen=True)
class SplitRule:
    """It goes by the column `split_by`, or by what an earlier release hashed, or else by the split keys."""

    split_by: str | None
    is_rendered: bool

    @property
    def goes_by_keys(self) -> bool:
        return self.split_by is None and not self.is_rendered

    def hashes(self, encoded: Encoded, fractions: SplitFractions) -> Array:
        """For a source that is encoded whole."""
        hashes = self.plain_hashes(encoded)
        if self.split_by is not None:
            _refuse_empty_splits(hashes, fractions, self.split_by, encoded.contents[0][0])
        elif not self.is_rendered and len(common := common_keys(encoded)):
            return np.where(np.isin(hashes, common), encoded.keys["contents"], hashes)
        return hashes

    def plain_hashes(self, encoded: Encoded) -> Array:
        """Return the hashes with no regard to the other records, as a stream needs them."""
        if self.split_by is not None:
            return encoded.keys["split_by"]
        if self.is_rendered and "rendered" in encoded.keys:
            return encoded.keys["rendered"]
        return encoded.index["hashes"]


def common_keys(encoded: Encoded, records: int | None = None) -> Array:
    """The hashes of the split keys that say nothing, such as a greeting that opens every chat.

    Over half of the records share such a key, or a tenth of them and at least `MANY_RECORDS`. `records` is their
    number, where `encoded` has only some.
    """
    index = encoded.index
    is_first: Any = index.get("opens_record", True)
    if encoded.is_transformed:
        is_first = is_first & (encoded.keys["key_flags"] & LATER_OUTPUT == 0)
    hashes = index["hashes"] if is_first is True else index["hashes"][is_first]
    records = records or len(hashes)
    least = max(2, min(records // 2 + 1, max(math.ceil(records / 10), MANY_RECORDS)))
    # Counting by the first 12 bits rules out nearly all hashes, and is far quicker than sorting them.
    buckets = (hashes >> np.uint64(52)).astype(np.uint16)
    is_crowded = np.bincount(buckets) >= least
    if not is_crowded.any():
        return hashes[:0]
    found, counts = np.unique(hashes[is_crowded[buckets]], return_counts=True)
    return found[counts >= least]


def _refuse_empty_splits(hashes: Array, fractions: SplitFractions, column: str, file: str) -> None:
    held = held_out(hashes, fractions, has_target=lambda _: True)
    sizes = {"train": len(hashes) - len(held["val"]) - len(held["test"]), **{s: len(held[s]) for s in held}}
    for split in (split for split in fractions.splits if not sizes[split]):
        nearest = int(hashes.min()) if split == "val" else 2**64 - 1 - int(hashes.max())
        enough = math.floor(nearest / 2**64 * 1000 + 1) / 1000
        values, fix = len(np.unique(hashes)), "Name a column with more values"
        if split != "train":
            fix += f", or give a {split}_path" + (f", or set {split}_fraction={enough}" if values > 1 else "")
        raise DataError(
            f'{file}: split_by="{column}" leaves the {split} split empty, since the column has '
            f"{counted(values, 'value')}. {fix}."
        )
