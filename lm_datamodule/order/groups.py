"""The order of a stream: its chunks in groups, and the rows within each group. Checkpoints imply both."""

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


class ChunkOrder:
    """Each pass shuffles the chunks, and takes `group_size` at a time. Groups are numbered on through all passes.

    The very first group is one chunk, and they double from there, so that training starts soon.
    """

    def __init__(self, chunks: Ints, sizes: Ints, key: int | None, group_size: int, least_bytes: int) -> None:
        """A group takes more chunks where that is needed for `least_bytes`, since each loses up to a row."""
        self.chunks, self._sizes, self._key = chunks, sizes, key
        self._group_size, self._least_bytes = group_size, least_bytes
        self._groups_before = [0]
        """The number of each pass's first group, as far as the passes are known."""
        self._latest: tuple[int, Ints, list[int]] | None = None

    def group(self, number: int) -> list[int]:
        """Return the chunks of a group."""
        while self._groups_before[-1] <= number:
            _, edges = self._pass(len(self._groups_before) - 1)
            self._groups_before.append(self._groups_before[-1] + len(edges) - 1)
        pass_number = bisect_right(self._groups_before, number) - 1
        order, edges = self._pass(pass_number)
        in_pass = number - self._groups_before[pass_number]
        return self.chunks[order[edges[in_pass] : edges[in_pass + 1]]].tolist()  # type: ignore[no-any-return]

    def _pass(self, pass_number: int) -> tuple[Ints, list[int]]:
        """Return the order of the chunks in a pass, and the edges of the groups in that order."""
        if self._latest is None or self._latest[0] != pass_number:
            order = np.arange(len(self.chunks))
            if self._key is not None:
                order = permute(order, len(order), order_key(self._key, "pieces"), pass_number)
            first_size = self._group_size if pass_number else 1
            self._latest = pass_number, order, self._group_edges(order, first_size)
        return self._latest[1:]

    def _group_edges(self, order: Ints, first_size: int) -> list[int]:
        bytes_before = edges_of(self._sizes[order])
        edges, size = [0], first_size
        while (first := edges[-1]) < len(order):
            enough_bytes = int(bytes_before.searchsorted(bytes_before[first] + self._least_bytes))
            edges.append(min(len(order), max(first + size, enough_bytes)))
            size = min(2 * size, self._group_size)
        return edges


Locate = Callable[[Ints], Iterator[tuple[int, Ints, int, int]]]
"""Takes rows, and yields each group that holds some: its number, their places among the rows, its start and size."""


@dataclass(frozen=True, kw_only=True)
class GroupShuffle(Shuffle):
    """One group after the other, with the rows shuffled within each."""

    locate: Locate

    def rows(self, indices: Ints, pass_numbers: Ints | int) -> Ints:
        if self.key is None:
            return indices
        rows = np.empty_like(indices)
        for group, where, first, size in self.locate(indices):
            rows[where] = first + permute(indices[where] - first, size, order_key(self.key, "rows"), group)
        return rows
