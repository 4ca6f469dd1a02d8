"""A process's place in training."""

from typing import NamedTuple

from lm_datamodule.order.plan import Topology


class RankTopology(NamedTuple):
    """Which slice of each global batch this process takes, and what becomes of it."""

    rank: int = 0
    ranks: int = 1
    """The ranks of data parallelism: the processes of one tensor-parallel replica share a rank."""
    accumulate: int = 1
    """The batches in an optimizer step."""
    is_on_cuda: bool = False

    def topology(self, batch_size: int) -> Topology:
        return Topology(batch_size, self.ranks, self.accumulate)
