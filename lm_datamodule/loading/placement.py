"""A process's place in training."""

from typing import NamedTuple

from lm_datamodule.order.plan import Layout


class Placement(NamedTuple):
    """Which slice of each global batch this process takes, and what becomes of it."""

    rank: int = 0
    ranks: int = 1
    """The ranks of data parallelism: the processes of one tensor-parallel replica share a rank."""
    accumulate: int = 1
    """The batches in an optimizer step."""
    is_on_cuda: bool = False

    def layout(self, batch_size: int) -> Layout:
        return Layout(batch_size, self.ranks, self.accumulate)
