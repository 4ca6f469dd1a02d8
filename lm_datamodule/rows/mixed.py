"""The rows of several sources, numbered one source after the other."""

from collections.abc import Iterator, Sequence

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of
from lm_datamodule.rows.block import Block, Rows, check_row_numbers, merged_blocks


class Mixed:
    """The `Rows` of a Mix. Its blocks say which source each row is of."""

    def __init__(self, members: Sequence[Rows | None]) -> None:
        """A source that lacks this split is None."""
        self._members = members
        self.edges = edges_of([0 if rows is None else rows.count for rows in members])
        self.count = int(self.edges[-1])

    def gather(self, rows: Ints) -> Block:
        check_row_numbers(rows, self.count)
        sources = self._sources(rows)
        places, blocks = zip(
            *((where, member.gather(numbers)) for member, where, numbers in self._divide(rows, sources))
        )
        mixed = merged_blocks(places, blocks)
        mixed.named["source_ids"] = sources.repeat(len(mixed.tokens) // len(rows))
        return mixed

    def read_soon(self, rows: Ints) -> None:
        for member, _, numbers in self._divide(rows, self._sources(rows)):
            member.read_soon(numbers)

    def start_downloads(self, rows: Ints) -> None:
        for member, _, numbers in self._divide(rows, self._sources(rows)):
            member.start_downloads(numbers)

    def _sources(self, rows: Ints) -> Ints:
        return self.edges.searchsorted(rows, "right") - 1

    def _divide(self, rows: Ints, sources: Ints) -> Iterator[tuple[Rows, Ints, Ints]]:
        """Each source that has some of the rows, where those are among the rows, and its own numbers for them."""
        order = sources.astype(np.min_scalar_type(len(self._members))).argsort(kind="stable")
        numbers = (rows - self.edges[sources])[order]
        edges = edges_of(np.bincount(sources)).tolist()
        for member, low, high in zip(self._members, edges, edges[1:]):
            if member is not None and low < high:
                yield member, order[low:high], numbers[low:high]
