"""The order of a stream: its pieces in groups, and the rows within each group. Checkpoints imply both."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of
from lm_datamodule.base.hashing import order_key
from lm_datamodule.order.permutation import permute
from lm_datamodule.order.shuffle import Shuffle

ENDLESS = 1 << 48
"""The rows that a stream is taken to have. They are numbered on through all its passes."""


class PieceOrder:
    """Each pass shuffles the pieces, and takes `group_size` at a time. Groups are numbered on through all passes.

    The very first group is one piece, and they double from there, so that training starts soon.
    """

    def __init__(self, pieces: Ints, sizes: Ints, key: int | None, group_size: int, least_bytes: int) -> None:
        """A group takes more pieces where that is needed for `least_bytes`, since each loses up to a row."""
        self.pieces, self._sizes, self._key = pieces, sizes, key
        self._group_size, self._least_bytes = group_size, least_bytes
        self._groups_before = [0]
        """For each pass so far."""
        self._latest: tuple[int, Ints, list[int]] | None = None

    def group(self, number: int) -> list[int]:
        while self._groups_before[-1] <= number:
            _, edges = self._pass(len(self._groups_before) - 1)
            self._groups_before.append(self._groups_before[-1] + len(edges) - 1)
        lap = bisect_right(self._groups_before, number) - 1
        (order, edges), at = self._pass(lap), number - self._groups_before[lap]
        return self.pieces[order[edges[at] : edges[at + 1]]].tolist()  # type: ignore[no-any-return]

    def _pass(self, lap: int) -> tuple[Ints, list[int]]:
        """The order of the pieces, and the edges of the groups in it."""
        if self._latest is None or self._latest[0] != lap:
            order = np.arange(len(self.pieces))
            if self._key is not None:
                order = permute(order, len(order), order_key(self._key, "pieces"), lap)
            bytes_before = edges_of(self._sizes[order])
            edges, size = [0], self._group_size if lap else 1
            while (first := edges[-1]) < len(order):
                enough = int(bytes_before.searchsorted(bytes_before[first] + self._least_bytes))
                edges.append(min(len(order), max(first + size, enough)))
                size = min(2 * size, self._group_size)
            self._latest = lap, order, edges
        return self._latest[1:]


Locate = Callable[[Ints], Iterator[tuple[int, Ints, int, int]]]
"""For each group that holds some of these rows: its number, where among them those are, its first row and its size."""


@dataclass(frozen=True, kw_only=True)
class GroupShuffle(Shuffle):
    """One group after the other, with the rows of each in an order of their own."""

    locate: Locate

    def rows(self, indices: Ints, laps: Ints | int) -> Ints:
        if self.key is None:
            return indices
        rows = np.empty_like(indices)
        for group, where, first, size in self.locate(indices):
            rows[where] = first + permute(indices[where] - first, size, order_key(self.key, "rows"), group)
        return rows
