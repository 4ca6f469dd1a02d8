"""Which tokens or documents train, and which are held out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.base.errors import DataError
from lm_datamodule.corpus.split_tokens import spans_of

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class SplitFractions:
    """The fractions to hold out, and how much of the rest to keep."""

    val: float = 0.0
    test: float = 0.0
    fraction: float = 1.0
    max_documents: int | None = None

    @property
    def keeps_all(self) -> bool:
        return self.fraction == 1 and self.max_documents is None

    @property
    def fingerprint(self) -> dict[str, float | None]:
        held = {"val_fraction": self.val, "test_fraction": self.test}
        return {**held, "fraction": self.fraction, "max_documents": self.max_documents}

    @property
    def splits(self) -> list[Split]:
        return [split for split, share in zip(SPLITS, (1, self.val, self.test)) if share]

    def kept(self, count: int, unit: str) -> int:
        """Return how many of the `count` training tokens or documents to keep."""
        # In floats, 0.29 * 100 would round down to 28.
        kept = math.floor(Fraction(str(self.fraction)) * count)
        if count and not kept:
            raise DataError(f"fraction={self.fraction} keeps none of the {count:,} training {unit}. Raise it.")
        return min(kept, self.max_documents or kept) if unit == "documents" else kept


def tail_spans(size: int, fractions: SplitFractions, split: Split) -> dict[str, Ints]:
    """Return a split's span where the three splits follow each other. A held-out one has at least one target."""
    test_start = min(int(size * (1 - fractions.test)), size - 2) if fractions.test else size
    val_start = min(int(size * (1 - fractions.val - fractions.test)), test_start - 2) if fractions.val else test_start
    if val_start < 0:
        raise DataError(f"{size} tokens are too few to hold any out. Add data, or set val_fraction=0.")
    start, stop = {"train": (0, val_start), "val": (val_start, test_start), "test": (test_start, size)}[split]
    return spans_of([start], [stop])


def held_out(hashes: Array, fractions: SplitFractions, has_target: Callable[[Ints], bool]) -> dict[Split, Ints]:
    """Return the numbers of the validation documents (the lowest hashes) and of the test documents (the highest).

    Where a fraction above zero catches no target, its range grows just far enough to.
    """
    val = np.flatnonzero(hashes < np.uint64(int(fractions.val * 2**64)))
    test = np.flatnonzero(hashes > np.uint64(2**64 - 1 - int(fractions.test * 2**64)))

    def grown(held: Ints, pick: Callable[[Array], Array], other: Ints) -> Ints:
        while not has_target(held) and len(held) + len(other) < len(hashes):
            next_hash = pick(np.delete(hashes, np.union1d(held, other)))
            held = np.union1d(held, np.flatnonzero(hashes == next_hash))
        return held

    val = grown(val, np.min, test) if fractions.val else val
    return {"val": val, "test": grown(test, np.max, val) if fractions.test else test}


def chosen_documents(
    hashes: Array, fractions: SplitFractions, split: Split, has_target: Callable[[Ints], bool]
) -> NDArray[np.bool]:
    """Return whether each document is in the split."""
    held = held_out(hashes, fractions, has_target)
    chosen = np.full(len(hashes), split == "train")
    if split != "train":
        chosen[held[split]] = True
        return chosen
    chosen[held["val"]] = chosen[held["test"]] = False
    if not fractions.keeps_all and chosen.any():
        numbers = np.flatnonzero(chosen)
        last_kept = numbers[fractions.kept(len(numbers), "documents") - 1]
        chosen[last_kept + 1 :] = False
    return chosen


def spans_of_chosen(starts: Ints, size: int, chosen: NDArray[np.bool]) -> dict[str, Ints]:
    """Return the spans of the chosen documents, with neighbours merged."""
    flips = _start_of(np.flatnonzero(np.diff(chosen, prepend=False, append=False)), starts, size)
    return spans_of(flips[::2], flips[1::2])


def hashed_spans(starts: Ints, size: int, hashes: Array, fractions: SplitFractions, split: Split) -> dict[str, Ints]:
    """Return the spans of the documents that their hashes put in the split."""

    def has_target(held: Ints) -> bool:
        return int((_start_of(held + 1, starts, size) - starts[held]).sum()) > 1

    return spans_of_chosen(starts, size, chosen_documents(hashes, fractions, split, has_target))


def _start_of(numbers: Ints, starts: Ints, size: int) -> Ints:
    """Return where these documents start. The number after the last document gives the end of the corpus."""
    return np.where(numbers < len(starts), starts[np.minimum(numbers, len(starts) - 1)], size)
