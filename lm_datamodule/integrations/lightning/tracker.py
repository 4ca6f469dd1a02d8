"""Follows a run: by the Trainer's counters, or with no Trainer by the batches handed out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lm_datamodule.integrations.lightning import internals
from lm_datamodule.loading.loader import BatchCounter
from lm_datamodule.loading.training import Epoch
from lm_datamodule.order.batching import Batching, Cursor
from lm_datamodule.resume.run import Run, refuse_or_warn
from lm_datamodule.sources.checks import check_room
from lm_datamodule.sources.open_data import OpenData


class Progress:
    def __init__(self, data: OpenData, state: Mapping[str, Any] | None = None) -> None:
        check_room(data.splits("train"), data.context.cache, data.options.cache_bytes)
        self._data = data
        self._may_restart = data.options.on_change == "restart"
        self.run = Run.fresh(data) if state is None else Run.restored(state, data, self._may_restart)
        self._is_restored = state is not None
        self._batching: Batching | None = None
        """None until the first batch is asked for."""
        self._counter = BatchCounter()
        self._trainer: Trainer | None = None
        self._batch_start: tuple[int, int] | None = None
        """The Trainer's batches and global step as its latest batch began."""
        self._has_updated = False
        self._step_start = self.run.start
        """Where the optimizer step began that was under way at the start of the last segment."""

    def __getstate__(self) -> dict[str, Any]:
        """A Trainer does not travel, so a copy stands still where this one is now."""
        run = dataclasses.replace(self.run, start=self.cursor())
        still = {"run": run, "_batching": None, "_trainer": None, "_step_start": self.cursor(whole_steps=True)}
        return vars(self) | still | {"_is_restored": self.is_waiting}

    @property
    def is_waiting(self) -> bool:
        """It holds a loaded state that no batch has been taken from."""
        return self._is_restored and self._batching is None

    def retire(self) -> None:
        """Tell a loop that is under way that it no longer has the position."""
        self._counter.is_stale = True

    def follows(self, trainer: Trainer | None) -> bool:
        return self._trainer is trainer

    def cursor(self, whole_steps: bool = False) -> Cursor:
        """With `whole_steps`, back at the last optimizer step: a checkpoint does not hold accumulated gradients."""
        start, batching = self.run.start, self._batching
        if batching is None:
            now = start
        elif self._trainer is None:
            now = batching.advance(start, self._counter.batches)
        else:
            now = batching.advance(start, max(0, self._finished_batches(self._trainer) - start.batches))
            if now.epoch == start.epoch and internals.has_ended_epoch(self._trainer):
                return now.next_epoch()
        if not whole_steps:
            return now
        if batching is None or now.step == start.step:
            return self._step_start
        return batching.advance(start, batching.batches_until(start, now.step))

    def begin(self, trainer: Trainer | None, batching: Batching) -> tuple[Epoch, BatchCounter]:
        """The rest of the current epoch. `trainer` is the one that is running, if any."""
        cursor, step_start, counter = self.cursor(), self.cursor(whole_steps=True), BatchCounter()
        if trainer is None:
            offset = (cursor.batches - step_start.batches - batching.index(cursor.position)) % batching.accumulate
            batching = dataclasses.replace(batching, step_offset=offset)
        elif internals.is_fitting(trainer) and internals.is_in_epoch(trainer):
            counters = internals.counters(trainer)
            if self._batching is not None and cursor.epoch > counters["epoch"] and counters["batches"]:
                return Epoch(
                    self._data, self.run.schedule, cursor, batching
                ), counter  # a hook looks, after the last batch
            overfit, limit = getattr(trainer, "overfit_batches", 0) > 0, int(trainer.num_training_batches)
            rows = max(self._data.epoch_rows, limit * batching.global_batch)
            batching = dataclasses.replace(batching, epoch_rows=rows, epoch_batches=limit, overfit=overfit)
            if (aligned := self._aligned(cursor, trainer, counters)) != cursor:
                cursor = step_start = aligned
            internals.continue_at(trainer, cursor.step, batching.index(cursor.position))
        else:  # a hook looks at the loader, which moves nothing
            return Epoch(self._data, self.run.schedule, cursor, batching), counter
        self.retire()
        self._trainer, self._counter, self._batch_start = trainer, counter, None
        self._batching, self._step_start = batching, step_start
        self.run.begin(cursor, batching)
        return Epoch(self._data, self.run.schedule, cursor, batching, cursor.consumed - step_start.consumed), counter

    def start_batch(self, trainer: Trainer, batch: Any) -> None:
        """The Trainer is about to train on `batch`, and a callback may just have changed the accumulation."""
        if self._batching is None or not self.follows(trainer):
            return
        self._batch_start = None
        if trainer.accumulate_grad_batches != self._batching.accumulate:
            epoch, _ = self.begin(
                trainer, dataclasses.replace(self._batching, accumulate=trainer.accumulate_grad_batches)
            )
            internals.relabel_step(trainer, epoch.cursor.step)
            for key in batch.keys() & {"loss_divisor", "num_items_in_batch"} if isinstance(batch, dict) else ():
                batch[key] = next(epoch.loss_divisors(1))
        self._batch_start, self._has_updated = (
            (internals.counters(trainer)["batches"], trainer.global_step),
            False,
        )

    def note_update(self, *_: Any) -> None:
        self._has_updated = True

    def _finished_batches(self, trainer: Trainer) -> int:
        """A batch counts once it has changed the weights, which is a little before Lightning counts it."""
        batches = internals.counters(trainer)["batches"]
        if self._batch_start is None or self._batch_start[0] != batches:
            return batches
        return batches + (self._has_updated or trainer.global_step > self._batch_start[1])

    def _aligned(self, cursor: Cursor, trainer: Trainer, counters: dict[str, int]) -> Cursor:
        """The cursor, labelled as the Trainer counts. Each Trainer epoch starts a new order."""
        if self._batching is None and not self._is_restored and trainer.ckpt_path is not None and counters["batches"]:
            name = type(trainer.datamodule).__qualname__  # type: ignore[attr-defined]
            refuse_or_warn(
                f'The checkpoint has training progress but no data state under "{name}": another DataModule wrote it, '
                "or the class was renamed (then rename that key in the checkpoint).",
                self._may_restart,
            )
        if not counters["batches"] and not self.is_waiting:  # the Tuner starts over for each trial
            return Cursor(epoch=counters["epoch"])
        if cursor.epoch < counters["epoch"] and (cursor.batches == counters["batches"] or self._batching is not None):
            cursor = cursor.next_epoch()
        if cursor.batches == counters["batches"]:  # after a resume, Lightning's count of steps can be one too high
            counters = {**counters, "step": cursor.step}
        return dataclasses.replace(cursor, **counters)
