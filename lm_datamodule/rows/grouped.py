"""The rows of a stream, which lie in one group after another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.order.groups import ENDLESS
from lm_datamodule.rows.block import Block, SourceRows, Usage, merged_blocks
from lm_datamodule.rows.masked import MaskedRows
from lm_datamodule.rows.windows import Windows


class Groups(Protocol):
    """What encodes and opens the groups."""

    def locate(self, rows: Ints) -> Iterator[tuple[int, Ints, int, int]]: ...

    def rows_of(self, group: int) -> SourceRows: ...

    def note_use(self, first: int, last: int) -> None:
        """Training is reading these groups: earlier ones are done with, and the next is due."""


@dataclass(frozen=True)
class GroupedRows:
    """The `SourceRows` of a stream. Asking for a row waits until its group is encoded."""

    groups: Groups
    countable_rows: float
    parts: int = 1

    @property
    def count(self) -> int:
        return ENDLESS * self.parts

    def count_targets(self, rows: Ints) -> Ints:
        counts = np.empty_like(rows)
        for _, group_rows, where, numbers in self._by_group(rows):
            counts[where] = group_rows.count_targets(numbers)
        return counts

    count_loss_terms = count_targets

    def attention_pairs(self, rows: Ints) -> Ints:
        pairs = np.empty_like(rows)
        for _, group_rows, where, numbers in self._by_group(rows):
            pairs[where] = group_rows.attention_pairs(numbers)
        return pairs

    def gather(self, rows: Ints) -> Block:
        found = [
            (group, where, group_rows.gather(numbers)) for group, group_rows, where, numbers in self._by_group(rows)
        ]
        groups, places, blocks = zip(*found)
        self.groups.note_use(groups[0], groups[-1])
        return blocks[0] if len(blocks) == 1 else merged_blocks(places, blocks)

    def read_soon(self, rows: Ints) -> None:
        """A group was only just written."""

    def start_downloads(self, rows: Ints) -> None:
        """Groups are always in the cache."""

    def ranges(self, row: int) -> list[tuple[int, int]]:
        """Return the row's ranges in the corpus of its group."""
        ((_, group_rows, _, numbers),) = self._by_group(np.array([row]))
        return group_rows.ranges(int(numbers[0]))

    def usage(self) -> Usage:
        """Return the usage of the first group that has rows."""
        ((_, group_rows, _, _),) = self._by_group(np.zeros(1, np.int64))
        return group_rows.usage()

    def _by_group(self, rows: Ints) -> Iterator[tuple[int, SourceRows, Ints, Ints]]:
        """Each group with its rows, where among `rows` those are that it holds, and its own numbers for them."""
        for group, where, first, _ in self.groups.locate(rows // self.parts):
            group_rows = divided(self.groups.rows_of(group), self.parts)
            assert group_rows is not None
            yield group, group_rows, where, rows[where] - first * self.parts


def divided(rows: SourceRows, parts: int) -> SourceRows | None:
    """Each training row as so many shorter ones. None where they are not windows, and so cannot be divided."""
    if parts == 1:
        return rows
    if isinstance(rows, GroupedRows):
        return replace(rows, parts=parts)
    if isinstance(rows, MaskedRows) and isinstance(rows.rows, Windows):
        return replace(rows, rows=rows.rows.divided(parts))
    return rows.divided(parts) if isinstance(rows, Windows) else None
