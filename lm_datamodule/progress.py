"""Follows a run: by the Trainer's counters, or with no Trainer by the batches handed out."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lm_datamodule import lightning_progress
from lm_datamodule.errors import ResumeError
from lm_datamodule.loading.data import Data
from lm_datamodule.loading.loader import Tally
from lm_datamodule.loading.state import RESTART_HINT, Run
from lm_datamodule.loading.training import Epoch
from lm_datamodule.order.pace import Cursor, Pace


class Progress:
    def __init__(self, data: Data, state: Mapping[str, Any] | None = None) -> None:
        data.check_room()
        self._data = data
        self.run = Run.fresh(data) if state is None else self._restore(state)
        self._is_restored = state is not None
        self._pace: Pace | None = None
        """None until the first batch is asked for."""
        self._counter: Trainer | Tally = Tally()
        self._step_start = self.run.start
        """Where the optimizer step began that was under way at the start of the last leg."""

    def __getstate__(self) -> dict[str, Any]:
        """A Trainer does not travel, so a copy stands still where this one is now."""
        run = dataclasses.replace(self.run, start=self.cursor())
        still = {"run": run, "_pace": None, "_counter": Tally(), "_step_start": self.cursor(whole_steps=True)}
        return vars(self) | still | {"_is_restored": self.is_waiting}

    @property
    def is_waiting(self) -> bool:
        """It holds a loaded state that no batch has been taken from."""
        return self._is_restored and self._pace is None

    def retire(self) -> None:
        """Tell a loop that is under way that it no longer has the position."""
        if isinstance(self._counter, Tally):
            self._counter.is_stale = True

    def follows(self, trainer: Trainer | None) -> bool:
        return self._counter is trainer

    def cursor(self, whole_steps: bool = False) -> Cursor:
        """With `whole_steps`, back at the last optimizer step: a checkpoint does not hold accumulated gradients."""
        start, pace = self.run.start, self._pace
        if pace is None:
            now = start
        elif isinstance(self._counter, Tally):
            now = pace.advance(start, self._counter.batches)
        else:
            now = pace.advance(start, max(0, lightning_progress.counters(self._counter)["batches"] - start.batches))
            if now.epoch == start.epoch and lightning_progress.has_ended_epoch(self._counter):
                return now.next_epoch()
        if not whole_steps:
            return now
        if pace is None or now.step == start.step:
            return self._step_start
        return pace.advance(start, pace.batches_until(start, now.step))

    def begin(self, trainer: Trainer | None, pace: Pace) -> tuple[Epoch, Tally]:
        """The rest of the current epoch. `trainer` is the one that is running, if any."""
        cursor, step_start, tally = self.cursor(), self.cursor(whole_steps=True), Tally()
        if trainer is None:
            offset = (cursor.batches - step_start.batches - pace.index(cursor.position)) % pace.accumulate
            pace = dataclasses.replace(pace, step_offset=offset)
            self.retire()
            self._counter = tally
        elif lightning_progress.is_fitting(trainer) and lightning_progress.is_in_epoch(trainer):
            counters = lightning_progress.counters(trainer)
            if self._pace is not None and cursor.epoch > counters["epoch"] and counters["batches"]:
                return Epoch(self._data, self.run.schedule, cursor, pace), tally  # a hook looks, after the last batch
            overfit, limit = getattr(trainer, "overfit_batches", 0) > 0, int(trainer.num_training_batches)
            rows = max(self._data.epoch_rows, limit * pace.global_batch)
            pace = dataclasses.replace(pace, epoch_rows=rows, epoch_batches=limit, overfit=overfit)
            if (aligned := self._aligned(cursor, trainer, counters)) != cursor:
                cursor = step_start = aligned
            lightning_progress.continue_at(trainer, cursor.step, pace.index(cursor.position))
            self._counter = trainer
        else:  # a hook looks at the loader, which moves nothing
            return Epoch(self._data, self.run.schedule, cursor, pace), tally
        self._pace, self._step_start = pace, step_start
        self.run.begin(cursor, pace)
        return Epoch(self._data, self.run.schedule, cursor, pace, cursor.consumed - step_start.consumed), tally

    def _restore(self, state: Mapping[str, Any]) -> Run:
        try:
            return Run.restored(state, self._data)
        except ResumeError as error:
            self._restart_or_raise(str(error).removesuffix(RESTART_HINT))
        return Run.fresh(self._data, Cursor(**{key: state["cursor"][key] for key in ("step", "batches", "epoch")}))

    def _restart_or_raise(self, problem: str) -> None:
        if self._data.context.options.on_change != "restart":
            raise ResumeError(problem + RESTART_HINT) from None
        warnings.warn(f'{problem}The data starts afresh, since on_change="restart".', stacklevel=2)

    def _aligned(self, cursor: Cursor, trainer: Trainer, counters: dict[str, int]) -> Cursor:
        """The cursor, labelled as the Trainer counts. Each Trainer epoch starts a new order."""
        if self._pace is None and not self._is_restored and trainer.ckpt_path is not None and counters["batches"]:
            name = type(trainer.datamodule).__qualname__  # type: ignore[attr-defined]
            self._restart_or_raise(
                f'The checkpoint has training progress but no data state under "{name}": another DataModule wrote it, '
                "or the class was renamed (then rename that key in the checkpoint). "
            )
        if not counters["batches"] and not self.is_waiting:  # the Tuner starts over for each trial
            return Cursor(epoch=counters["epoch"])
        if cursor.epoch < counters["epoch"] and (cursor.batches == counters["batches"] or self._pace is not None):
            cursor = cursor.next_epoch()
        if cursor.batches == counters["batches"]:  # after a resume, Lightning's count of steps can be one too high
            counters = {**counters, "step": cursor.step}
        return dataclasses.replace(cursor, **counters)
