"""The order of one source's rows on each lap over them."""

from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.hashing import order_key
from lm_datamodule.order.permutation import permute


@dataclass(frozen=True)
class Locality:
    """Read `group` shards at a time. Shard i holds the rows from `edges[i]` up to `edges[i + 1]`."""

    edges: Ints
    group: int


@dataclass(frozen=True)
class Shuffle:
    """A permutation of a source's `size` rows for each lap. With no key, it is corpus order.

    With a locality, the shards are shuffled first, and then the rows within each group of them.
    """

    size: int
    key: int | None
    locality: Locality | None = None

    def rows(self, indices: Ints, laps: Ints | int) -> Ints:
        """The rows that come at these places of these laps."""
        if self.key is None:
            return indices
        if self.locality is None:
            return permute(indices, self.size, self.key, laps)
        rows = np.empty_like(indices)
        laps = np.broadcast_to(laps, indices.shape)
        for lap in np.unique(laps).tolist():
            rows[laps == lap] = self._grouped(indices[laps == lap], lap, self.locality)
        return rows

    def rows_after(self, given: Ints) -> Ints:
        """The rows that come after so many rows of all laps together. Those counts ascend."""
        lap, last_lap = int(given[0]) // self.size, int(given[-1]) // self.size
        if lap == last_lap:
            return self.rows(given - lap * self.size, lap)
        laps, indices = np.divmod(given, self.size)
        return self.rows(indices, laps)

    def upcoming(self, index: int, lap: int) -> Ints:
        """One row of each shard that is read around `index`. Past a group's middle, also of the next group."""
        if self.locality is None:
            return np.empty(0, np.int64)
        group = self.locality.group
        firsts, edges = self._shards(lap, self.locality)
        low = (int(np.searchsorted(edges, index, "right")) - 1) // group * group
        high = min(low + group, len(firsts))
        if 2 * index < edges[low] + edges[high]:
            return firsts[low:high]
        following = firsts[high:] if high < len(firsts) else self._shards(lap + 1, self.locality)[0]
        return np.concatenate([firsts[low:high], following[:group]])

    def _shards(self, lap: int, locality: Locality) -> tuple[Ints, Ints]:
        """Each shard's first row in this lap's order of shards, and the shards' edges in that order."""
        shards = np.arange(len(locality.edges) - 1)
        if self.key is not None:
            shards = permute(shards, len(shards), order_key(self.key, "shards"), lap)
        return locality.edges[shards], np.append(0, np.cumsum(np.diff(locality.edges)[shards]))

    def _grouped(self, indices: Ints, lap: int, locality: Locality) -> Ints:
        firsts, edges = self._shards(lap, locality)
        group_edges = np.append(edges[: -1 : locality.group], self.size)
        groups = np.searchsorted(group_edges, indices, "right") - 1
        mixed = np.empty_like(indices)
        for group in np.unique(groups).tolist():
            low, high = group_edges[group : group + 2].tolist()
            here = groups == group
            mixed[here] = low + permute(indices[here] - low, high - low, order_key(self.key, group), lap)
        shards = np.searchsorted(edges, mixed, "right") - 1
        return firsts[shards] + mixed - edges[shards]
