"""How much more than its share the slowest rank has to do, with and without `balance`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lm_datamodule.base.errors import counted
from lm_datamodule.loading.balanced_steps import row_costs
from lm_datamodule.loading.schedule_slice import ScheduleSlice
from lm_datamodule.order.balance import Cost, deal, rank_costs
from lm_datamodule.order.batching import START
from lm_datamodule.order.plan import Topology
from lm_datamodule.resume.restore import new_run
from lm_datamodule.resume.run_schedule import plan_of
from lm_datamodule.sources.open_data import OpenData

_SAMPLE_STEPS, _SAMPLE_TOKENS = 100, 1 << 26


class Imbalance(NamedTuple):
    """The slowest rank's cost in some steps, over an even share of their rows' costs."""

    seq_len: int
    batch_size: int
    steps: int
    cost: Cost
    in_order: float
    balanced: float

    def __str__(self) -> str:
        work = "attention" if self.cost == "attention" else "trimmed batches"
        return (
            f"The slowest rank's {work} at {self.batch_size} x {self.seq_len}, over {counted(self.steps, 'step')}: "
            f"{self.in_order:.2f} times an even share without balance, and {self.balanced:.2f} with it"
        )


def imbalances(data: OpenData, topology: Topology) -> Iterator[Imbalance]:
    """Measure each phase's shape on the first rows of a new run. Where there is nothing to deal, yield nothing."""
    if not data.source.has_uneven_rows(data.options) or topology.ranks * topology.accumulate == 1:
        return
    plan, schedule, cost = plan_of(data, topology, 0), new_run(data).run_schedule(topology).schedule, data.batch_cost
    for batching in dict.fromkeys(plan.batching(shape.after_tokens) for shape in plan.shapes):
        ranks, size, accumulate = batching.ranks, batching.batch_size, batching.accumulate
        rows = min(data.epoch_rows, _SAMPLE_TOKENS // data.row_tokens)
        steps = max(1, min(_SAMPLE_STEPS, rows // (batching.global_batch * accumulate)))
        sample = ScheduleSlice(data, schedule, START, batching, steps * accumulate)
        by_step = row_costs(sample, 0, sample.batches, cost).reshape(steps, -1)
        in_order = by_step.reshape(steps, accumulate, ranks, size)
        balanced = np.stack([costs[deal(costs, ranks, size, cost)] for costs in by_step])
        slowest = (sum(int(rank_costs(step, cost).max()) for step in dealt) for dealt in (in_order, balanced))
        ratios = (total * ranks / int(by_step.sum()) for total in slowest)
        yield Imbalance(data.options.seq_len // batching.parts, size, steps, cost, *ratios)
