"""The endless order of a Mix, through planned and unplanned changes of weights."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.mixture import counts_before, interleave, whole_weights
from lm_datamodule.order.schedule import Change, Draw, EpochSchedule
from lm_datamodule.order.shuffle import Shuffle

_NEVER = 1 << 62


class MixSchedule:
    """Sources take turns by weight, and each starts a new pass when it runs out. Epochs play no part.

    Before its first change the run had a single source, which is the only one that the change gives a weight.
    """

    def __init__(
        self,
        shuffles: Mapping[str, Shuffle],
        plan: Mapping[int, Mapping[str, float]],
        caps: Mapping[str, int],
        past: Sequence[Change],
        position: int,
        restarted: Sequence[str],
    ) -> None:
        """Keep what `past` says up to `position`. From there follow `plan`: weights by their first position.

        A source leaves once it has given as many rows as `caps` allows it.
        """
        self.shuffles, self._caps = shuffles, caps
        later_changes = [change for change in past[1:] if change["position"] < position or change["restarted"]]
        self.changes = [*past[:1], *later_changes]
        self.end: int | None = None
        current = max(start for start in plan if start <= position)
        if restarted:
            self._add_change(position, whole_weights(plan[current]), restarted)
        starts = sorted(start for start in plan if start >= current)
        for start, stop in zip(starts, [*starts[1:], _NEVER]):
            if self.end is None:
                self._follow_weights(plan[start], max(start, position), stop)

    def draws(self, cursor: Cursor, offsets: Ints) -> Iterator[Draw]:
        later = (change for change in self.changes if change["position"] > cursor.consumed)
        restarted_since = {name for change in later for name in change["restarted"]}
        readable = self.shuffles.keys() - restarted_since
        if cursor.consumed >= self.changes[0]["position"]:
            for name, slots, given in self._turns(cursor.consumed + offsets):
                yield Draw(name, slots, self.shuffles[name].rows_after(given) if name in readable else None)
            return
        (name,) = self.changes[0]["weights"]  # the run still had a single source
        if name in readable:
            yield from EpochSchedule(name, self.shuffles[name]).draws(cursor, offsets)
        else:
            yield Draw(name, slice(None), None)

    def places(self, cursor: Cursor, offset: int) -> dict[str, tuple[int, int]]:
        given, change = self.rows_given(cursor.consumed + offset), self._change_at(cursor.consumed + offset)
        return {name: divmod(given[name], self.shuffles[name].size) for name in change["weights"]}

    def rows_given(self, consumed: int) -> dict[str, int]:
        """Return how many of the run's first rows each source gives. Sources that have left the Mix count too."""
        change = self._change_at(consumed)
        counts = counts_before(consumed - change["position"], list(change["weights"].values()))
        given = dict(change["rows_given"])
        for name, count in zip(change["weights"], counts):
            given[name] = given.get(name, 0) + count
        return given

    def _follow_weights(self, weights: Mapping[str, float], position: int, stop: int) -> None:
        """Add the changes between two positions: these weights, and then what is left as sources reach their caps."""
        while position < stop:
            given = self.rows_given(position) if self.changes else {}
            left = {name: weight for name, weight in weights.items() if self._rows_to_cap(name, given) > 0}
            if not any(left.values()):
                self.end = position
                return
            whole = whole_weights(left)
            if not self.changes or self.changes[-1]["weights"] != whole:
                self._add_change(position, whole)
            position = self._first_at_cap(self.changes[-1])

    def _rows_to_cap(self, name: str, given: Mapping[str, int]) -> int:
        return self._caps.get(name, _NEVER) - given.get(name, 0)

    def _first_at_cap(self, change: Change) -> int:
        """Return the position at which the first of the change's sources has given its last row."""
        weights = list(change["weights"].values())
        rooms = [self._rows_to_cap(name, change["rows_given"]) for name in change["weights"]]

        def is_any_at_cap(rows: int) -> bool:
            return any(count >= room for count, room in zip(counts_before(rows, weights), rooms))

        # No source is further from its share than `slack` rows, which leaves a short range to search.
        slack, total = len(weights).bit_length() + 1, sum(weights)
        low = min((room - slack) * total // weight for room, weight in zip(rooms, weights))
        high = min((room + slack) * total // weight for room, weight in zip(rooms, weights))
        if high >= _NEVER // 2:
            return _NEVER
        return change["position"] + bisect_left(range(high), True, max(0, low), key=is_any_at_cap)

    def _add_change(self, position: int, weights: dict[str, int], restarted: Sequence[str] = ()) -> None:
        given = (self.rows_given(position) if self.changes else {}) | dict.fromkeys(restarted, 0)
        self.changes.append(Change(position=position, weights=weights, rows_given=given, restarted=list(restarted)))

    def _change_at(self, position: int) -> Change:
        return self.changes[bisect_right(self.changes, position, key=lambda change: change["position"]) - 1]

    def _turns(self, positions: Ints) -> Iterator[tuple[str, Ints, Ints]]:
        """Yield each source's name, which of the positions it fills, and how many rows it gave before each."""
        edges = [*np.searchsorted(positions, [change["position"] for change in self.changes]), len(positions)]
        for change, low, high in zip(self.changes, edges, edges[1:]):
            if low < high:
                turns = interleave(positions[low:high] - change["position"], list(change["weights"].values()))
                for name, (slots, counts) in zip(change["weights"], turns):
                    if len(slots):
                        yield name, slots + low, counts + change["rows_given"].get(name, 0)
