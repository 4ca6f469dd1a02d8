"""The endless order of a Mix, through planned and unplanned changes of weights."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.mixture import counts_before, interleave
from lm_datamodule.order.schedule import Change, Draw
from lm_datamodule.order.shuffle import Shuffle


class MixSchedule:
    """Sources take turns by weight, and each starts a new lap when it runs out. Epochs play no part."""

    def __init__(
        self,
        shuffles: Mapping[str, Shuffle],
        plan: Mapping[int, dict[str, int]],
        past: Sequence[Change],
        position: int,
        restarted: Sequence[str],
    ) -> None:
        """Keep what `past` says up to `position`. From there follow `plan`: weights by their first position."""
        self._shuffles = shuffles
        self.changes = [change for change in past if change["position"] < position or change["restarted"]]
        current = max(start for start in plan if start <= position)
        if restarted:
            self._add_change(position, plan[current], restarted)
        for start in sorted(start for start in plan if start >= current):
            if not self.changes or self.changes[-1]["weights"] != plan[start]:
                self._add_change(max(start, position), plan[start])

    def draws(self, cursor: Cursor, offsets: Ints) -> Iterator[Draw]:
        later = (change for change in self.changes if change["position"] > cursor.consumed)
        restarted = {name for change in later for name in change["restarted"]}
        for name, slots, given in self._turns(cursor.consumed + offsets):
            if (shuffle := self._shuffles.get(name)) is None or name in restarted:
                yield Draw(name, slots, None)
            else:
                laps, indices = np.divmod(given, shuffle.size)
                yield Draw(name, slots, shuffle.rows(indices, int(laps[0]) if laps[0] == laps[-1] else laps))

    def places(self, cursor: Cursor, offset: int) -> dict[str, tuple[int, int]]:
        given, change = self.rows_given(cursor.consumed + offset), self._change_at(cursor.consumed + offset)
        return {name: divmod(given[name], self._shuffles[name].size) for name in change["weights"]}

    def rows_given(self, consumed: int) -> dict[str, int]:
        """Sources that have left the Mix are counted too."""
        change = self._change_at(consumed)
        counts = counts_before(consumed - change["position"], list(change["weights"].values()))
        given = dict(change["rows_given"])
        for name, count in zip(change["weights"], counts):
            given[name] = given.get(name, 0) + count
        return given

    def _add_change(self, position: int, weights: dict[str, int], restarted: Sequence[str] = ()) -> None:
        given = (self.rows_given(position) if self.changes else {}) | dict.fromkeys(restarted, 0)
        self.changes.append(Change(position=position, weights=weights, rows_given=given, restarted=list(restarted)))

    def _change_at(self, position: int) -> Change:
        return self.changes[bisect_right(self.changes, position, key=lambda change: change["position"]) - 1]

    def _turns(self, positions: Ints) -> Iterator[tuple[str, Ints, Ints]]:
        """A source's name, which of the positions it fills, and how many rows it gave before each of those."""
        edges = [*np.searchsorted(positions, [change["position"] for change in self.changes]), len(positions)]
        for change, low, high in zip(self.changes, edges, edges[1:]):
            if low < high:
                turns = interleave(positions[low:high] - change["position"], list(change["weights"].values()))
                for name, (slots, counts) in zip(change["weights"], turns):
                    if len(slots):
                        yield name, slots + low, counts + change["rows_given"].get(name, 0)
