"""The endless stream of a mix, through planned and unplanned changes of weights."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.order.mixture import counts_before, interleave


class Change(TypedDict):
    """From `position` on, `weights` hold. `rows_given` counts the rows that each source gave before it."""

    position: int
    weights: dict[str, int]
    rows_given: dict[str, int]
    restarted: list[str]
    """The sources whose rows_given went back to 0 here, because their data changed."""


class Schedule:
    def __init__(
        self,
        plan: Mapping[int, dict[str, int]],
        past: Sequence[Change] = (),
        position: int = 0,
        restarted: Sequence[str] = (),
    ) -> None:
        """Keep what `past` says up to `position`, then follow `plan`: weights by their first position."""
        self.changes = [change for change in past if change["position"] < position or change["restarted"]]
        current = max(start for start in plan if start <= position)
        if restarted:
            self._change(position, plan[current], restarted)
        for start in sorted(start for start in plan if start >= current):
            if not self.changes or self.changes[-1]["weights"] != plan[start]:
                self._change(max(start, position), plan[start])

    def _change(self, position: int, weights: dict[str, int], restarted: Sequence[str] = ()) -> None:
        rows_given = (self.rows_given(position) if self.changes else {}) | dict.fromkeys(restarted, 0)
        self.changes.append(
            Change(position=position, weights=weights, rows_given=rows_given, restarted=list(restarted))
        )

    def restarted_after(self, position: int) -> set[str]:
        return {name for change in self.changes if change["position"] > position for name in change["restarted"]}

    def at(self, position: int) -> Change:
        return self.changes[bisect_right(self.changes, position, key=lambda change: change["position"]) - 1]

    def rows_given(self, position: int) -> dict[str, int]:
        """The rows that each source, removed ones too, gave before `position`."""
        change = self.at(position)
        counts = counts_before(position - change["position"], list(change["weights"].values()))
        rows_given = dict(change["rows_given"])
        for name, count in zip(change["weights"], counts):
            rows_given[name] = rows_given.get(name, 0) + count
        return rows_given

    def draws(self, positions: Ints) -> Iterator[tuple[str, Ints, Ints]]:
        """A source's name, which of the ascending `positions` it fills, and its cursor at each of those."""
        edges = [*np.searchsorted(positions, [change["position"] for change in self.changes]), len(positions)]
        for change, low, high in zip(self.changes, edges, edges[1:]):
            if low < high:
                shares = interleave(positions[low:high] - change["position"], list(change["weights"].values()))
                for name, (where, counts) in zip(change["weights"], shares):
                    if len(where):
                        yield name, where + low, counts + change["rows_given"].get(name, 0)
