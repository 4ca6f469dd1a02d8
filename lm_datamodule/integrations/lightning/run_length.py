"""Tells a Trainer how long its epochs and its run are.

Lightning measures an epoch once, and takes all others to be as long. Phases, skips and a new `batch_size` change that
length, and `max_tokens` and `max_passes` end the run.
"""

import dataclasses
import math

from lightning.pytorch import Trainer

from lm_datamodule.feed import Feed
from lm_datamodule.integrations.lightning import internals
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.plan import Topology


class RunLength:
    """The lengths that a Trainer has been told, during one `fit`."""

    def __init__(self, feed: Feed, trainer: Trainer, topology: Topology) -> None:
        self._feed, self.trainer = feed, trainer
        self.topology = topology
        """The topology without the Trainer's limit on batches."""
        self.epoch_batches: int | None = None
        """The length of an epoch without that limit. It is None until it is first measured."""
        self._given_max_epochs = trainer.max_epochs

    @property
    def limited_topology(self) -> Topology:
        """The topology with the Trainer's limit, which is known once the Trainer has set up its loader."""
        batches, overfit = self.trainer.num_training_batches, getattr(self.trainer, "overfit_batches", 0) > 0
        limit = int(batches) if 0 < batches < (self.epoch_batches or 0) else None
        return dataclasses.replace(self.topology, limit=limit, overfit=overfit)

    def measure(self, cursor: Cursor, batch_size: int, accumulate: int) -> None:
        """Measure the epoch that `cursor` is in, and what is left of the run."""
        self.topology = dataclasses.replace(self.topology, batch_size=batch_size, accumulate=accumulate)
        before, self.epoch_batches = self.epoch_batches, self._feed.epoch_batches(self.topology, cursor)
        if before not in (None, self.epoch_batches):
            internals.resize_epoch(self.trainer, self.epoch_batches)
        if self._feed.has_plan:
            self.trainer.fit_loop.max_epochs = self._max_epochs(cursor)

    def steps(self, cursor: Cursor) -> float:
        """Return the optimizer steps of the whole run, in place of Lightning's `estimated_stepping_batches`."""
        step_schedule = self._feed.run.run_schedule(self.limited_topology, cursor).step_schedule
        max_epochs, max_steps = self.trainer.max_epochs or 0, self.trainer.max_steps
        steps = math.inf if max_epochs == -1 else step_schedule.at_epoch(max_epochs).step
        return steps if max_steps == -1 else min(steps, max_steps)

    def close(self) -> None:
        if self._feed.has_plan:
            self.trainer.fit_loop.max_epochs = self._given_max_epochs

    def _max_epochs(self, cursor: Cursor) -> int | None:
        """Return the `max_epochs` that ends `fit` with the run. Only `max_tokens` overrides a lower given value."""
        given, end = (
            self._given_max_epochs,
            self._feed.run.run_schedule(self.limited_topology, cursor).step_schedule.end,
        )
        if end is None or given == 0:
            return given
        epochs_to_end = end.epoch + 1 if end.index > 0 else end.epoch  # the last may be a part of one
        epochs = epochs_to_end if end.batches > cursor.batches else cursor.epoch
        if self._feed.options.max_tokens or given is None or given == -1:
            return epochs
        return min(epochs, given)
