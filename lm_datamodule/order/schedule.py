"""The endless stream of a mix, through planned and unplanned changes of weights."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np

from lm_datamodule.order.mixture import counts_before, interleave
from lm_datamodule.order.permutation import Ints


class Change(TypedDict):
    """From `position` on, `weights` hold. `cursors` counts the rows that each source gave before it."""

    position: int
    weights: dict[str, int]
    cursors: dict[str, int]


class Schedule:
    def __init__(self, plan: Mapping[int, dict[str, int]], past: Sequence[Change] = (), position: int = 0) -> None:
        """Keep the changes of `past` before `position`, then follow `plan`: weights by their first position."""
        self.changes = [change for change in past if change["position"] < position]
        current = max(start for start in plan if start <= position)
        for start in sorted(start for start in plan if start >= current):
            if not self.changes or self.changes[-1]["weights"] != plan[start]:
                at = max(start, position)
                cursors = self.cursors(at) if self.changes else {}
                self.changes.append(Change(position=at, weights=plan[start], cursors=cursors))

    def at(self, position: int) -> Change:
        return self.changes[bisect_right(self.changes, position, key=lambda change: change["position"]) - 1]

    def cursors(self, position: int) -> dict[str, int]:
        """The rows that each source, removed ones too, gave before `position`."""
        change = self.at(position)
        counts = counts_before(position - change["position"], list(change["weights"].values()))
        cursors = dict(change["cursors"])
        for name, count in zip(change["weights"], counts):
            cursors[name] = cursors.get(name, 0) + count
        return cursors

    def draws(self, positions: Ints) -> Iterator[tuple[str, Ints, Ints]]:
        """A source's name, which of the ascending `positions` it fills, and its cursor at each of those."""
        edges = [*np.searchsorted(positions, [change["position"] for change in self.changes]), len(positions)]
        for change, low, high in zip(self.changes, edges, edges[1:]):
            if low < high:
                shares = interleave(positions[low:high] - change["position"], list(change["weights"].values()))
                for name, (where, counts) in zip(change["weights"], shares):
                    if len(where):
                        yield name, where + low, counts + change["cursors"].get(name, 0)
