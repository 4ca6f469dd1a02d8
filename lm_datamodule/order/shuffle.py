"""The order of one source's rows on each pass over them."""

from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of
from lm_datamodule.base.hashing import order_key
from lm_datamodule.order.permutation import permute


@dataclass(frozen=True)
class Locality:
    """Read `group` shards at a time. Shard i holds the rows from `edges[i]` up to `edges[i + 1]`."""

    edges: Ints
    group: int


@dataclass(frozen=True)
class Shuffle:
    """A permutation of a source's `size` rows for each pass. With no key, it is corpus order.

    With a locality, the shards are shuffled first, and then the rows within each group of them.
    """

    size: int
    key: int | None
    locality: Locality | None = None

    def rows(self, indices: Ints, pass_numbers: Ints | int) -> Ints:
        """Return the rows that come at these places of these passes."""
        if self.key is None:
            return indices
        if self.locality is None:
            return permute(indices, self.size, self.key, pass_numbers)
        rows = np.empty_like(indices)
        pass_numbers = np.broadcast_to(pass_numbers, indices.shape)
        for pass_number in np.unique(pass_numbers).tolist():
            here = pass_numbers == pass_number
            rows[here] = self._rows_by_group(indices[here], pass_number, self.locality)
        return rows

    def rows_after(self, given: Ints) -> Ints:
        """Return the rows that come after so many rows of all passes together. Those counts must ascend."""
        first_pass, last_pass = int(given[0]) // self.size, int(given[-1]) // self.size
        if first_pass == last_pass:
            return self.rows(given - first_pass * self.size, first_pass)
        pass_numbers, indices = np.divmod(given, self.size)
        return self.rows(indices, pass_numbers)

    def upcoming(self, index: int, pass_number: int) -> Ints:
        """Return one row of each shard that is read around `index`. Past a group's middle, add the next group's."""
        if self.locality is None:
            return np.empty(0, np.int64)
        group = self.locality.group
        firsts, edges = self._shuffled_shards(pass_number, self.locality)
        shard = int(np.searchsorted(edges, index, "right")) - 1
        low = shard - shard % group
        high = min(low + group, len(firsts))
        if 2 * index < edges[low] + edges[high]:
            return firsts[low:high]
        following = firsts[high:] if high < len(firsts) else self._shuffled_shards(pass_number + 1, self.locality)[0]
        return np.concatenate([firsts[low:high], following[:group]])

    def _shuffled_shards(self, pass_number: int, locality: Locality) -> tuple[Ints, Ints]:
        """Return each shard's first row in this pass's order of shards, and the shards' edges in that order."""
        shards = np.arange(len(locality.edges) - 1)
        if self.key is not None:
            shards = permute(shards, len(shards), order_key(self.key, "shards"), pass_number)
        return locality.edges[shards], edges_of(np.diff(locality.edges)[shards])

    def _rows_by_group(self, indices: Ints, pass_number: int, locality: Locality) -> Ints:
        firsts, edges = self._shuffled_shards(pass_number, locality)
        group_edges = np.append(edges[: -1 : locality.group], self.size)
        groups = np.searchsorted(group_edges, indices, "right") - 1
        mixed = np.empty_like(indices)
        for group in np.unique(groups).tolist():
            low, high = group_edges[group : group + 2].tolist()
            here = groups == group
            mixed[here] = low + permute(indices[here] - low, high - low, order_key(self.key, group), pass_number)
        shards = np.searchsorted(edges, mixed, "right") - 1
        return firsts[shards] + mixed - edges[shards]
