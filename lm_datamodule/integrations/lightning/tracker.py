"""Keeps a feed's run and a Trainer's counters in step. With no Trainer running, it leaves the feed to count."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.feed import Feed, Loop
from lm_datamodule.integrations.lightning import internals, patches
from lm_datamodule.integrations.lightning.accumulation import Accumulation, ManualSteps
from lm_datamodule.integrations.lightning.batch_check import BatchCheck, uncounted_batches
from lm_datamodule.integrations.lightning.run_length import RunLength
from lm_datamodule.loading.loss_divisor import loss_divisors
from lm_datamodule.loading.rank_topology import RankTopology
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.plan import Topology
from lm_datamodule.resume.restore import refuse_or_warn
from lm_datamodule.resume.run import Status


class Tracker:
    """Knows which Trainer is running, and which one the run is following."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._trainers: list[Trainer | None] = [None]
        self._followed: Trainer | None = None
        """The Trainer that began the latest loop. Its counters say how many batches have trained."""
        self._restored_by: Trainer | None = None
        self._length: RunLength | None = None
        self._updated_batch: int | None = None
        """The number of the latest batch in which an optimizer changed the weights."""
        self._due_schedulers: dict[str, int] = {}
        self._given_ranks: tuple[int, int] | None = None
        self._given_accumulate = 1
        self._accumulation: Accumulation | None = None
        self._check: BatchCheck | None = None
        """The check of the loop that feeds the epoch under way."""
        self._is_epoch_begun = False
        self.has_made_a_loader = False
        """Whether a training loader was made. If not, a subclass trains on other data, which the run ignores."""
        self._manual: ManualSteps | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy follows no Trainer. It stands still where this one was last brought up to date."""
        return vars(self) | dict.fromkeys(("_followed", "_restored_by", "_length", "_accumulation", "_check"))

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that is running now, or else the latest.

        A callback can start a second Trainer inside `fit`. When that ends, the first applies again.
        """
        return next(filter(internals.is_running, reversed(self._trainers)), self._trainers[-1])

    @property
    def running(self) -> Trainer | None:
        return self.trainer if internals.is_running(self.trainer) else None

    def attach(self, trainer: Trainer | None) -> None:
        self._trainers = [*filter(internals.is_running, self._trainers), trainer]

    def place(self, rank: int | None, world_size: int | None, accumulate: int | None) -> None:
        """Note the ranks and the accumulation that `setup` was told. They apply while no Trainer is running."""
        if rank is not None or world_size is not None:
            if rank is None or world_size is None or not 0 <= rank < world_size:
                raise ConfigError(f"rank={rank} and world_size={world_size}: give both, with 0 <= rank < world_size.")
            self._given_ranks = (rank, world_size)
        if accumulate is not None:
            if type(accumulate) is not int or accumulate < 1:
                raise ConfigError(f"accumulate={accumulate!r} must be a whole number of batches, 1 or more.")
            self._given_accumulate = accumulate

    def rank_topology(self) -> RankTopology:
        if (trainer := self.running) is not None:
            sampler = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            is_on_cuda = trainer.strategy.root_device.type == "cuda"
            return RankTopology(sampler["rank"], sampler["num_replicas"], self._batches_per_step(), is_on_cuda)
        ranks = self._given_ranks
        if ranks is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return RankTopology(*ranks or (0, 1), self._given_accumulate, torch.cuda.is_initialized())

    def epoch_batches(self) -> int:
        """Return a training loader's length. A Trainer plans by it, so during `fit` it is what the Trainer was told."""
        length = self._length
        if length is not None and length.trainer is self.running and length.epoch_batches is not None:
            return length.epoch_batches
        self.update_run()
        return self._feed.epoch_batches(self._topology(self._feed.batch_size))

    def update_run(self) -> None:
        """Correct the run's count of batches by the Trainer's. Call this before the run is read."""
        if (trainer := self._followed) is not None:
            batches = internals.counters(trainer).batches
            # A batch counts once it has changed the weights, which is a little before Lightning counts it.
            if batches == self._updated_batch:
                batches += 1
            self._feed.run.recount(batches, internals.has_ended_epoch(trainer))

    def start_fit(self, trainer: Trainer) -> None:
        """Hook into a Trainer. The data starts over, unless that has trained on it or the user has loaded a state."""
        # A Trainer that is given a checkpoint at step 0 may have been reset, as the Tuner does.
        may_be_reset = trainer.ckpt_path is not None and trainer.global_step == 0
        goes_on = trainer in (self._followed, self._restored_by) and not may_be_reset
        if self._feed.has_run and not goes_on:
            is_loaded_by_hand = self._feed.run.status is Status.RESTORED and self._restored_by is None
            if not is_loaded_by_hand:
                self._feed.start_over()
            self._followed = self._restored_by = None
            self._due_schedulers = {}
        self._length = self._check = self._manual = None
        self._accumulation = Accumulation(trainer, self._given_accumulate)
        if trainer.current_epoch:
            self._accumulation.resume(trainer.current_epoch, None)
        if trainer.strategy.handles_gradient_accumulation:
            internals.divide_loss_once(trainer)
        internals.after_hook(trainer, "on_train_batch_start", functools.partial(self._start_batch, trainer))
        internals.before_each_epoch(trainer, functools.partial(self._measure_next_epoch, trainer))
        if self._feed.has_plan:
            internals.estimate_steps_with(trainer, functools.partial(self._planned_steps, trainer))

    def end_run(self, trainer: Trainer) -> None:
        """Undo all changes to the Trainer."""
        patches.undo_all(trainer)
        if self._accumulation is not None and self._accumulation.trainer is trainer:
            self._accumulation = self._check = None
        if self._length is not None and self._length.trainer is trainer:
            self._length.close()
            self._length = None

    def start_training(self, trainer: Trainer) -> None:
        """Finish what has to wait until the optimizers exist and any checkpoint is restored."""
        if self._accumulation is not None:
            self._accumulation.start_training()
        internals.step_schedulers(trainer, self._due_schedulers)
        self._due_schedulers = {}
        internals.after_update(trainer, self._note_update)

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Load a data state. While a Trainer restores a checkpoint, also make its counters say what the cursor does."""
        self._feed.load_state_dict(state)
        self._followed, self._restored_by, self._manual = None, self.running, None
        if (trainer := self.running) is not None:
            if self._accumulation is not None:
                self._accumulation.resume(self._feed.run.cursor.epoch, self._feed.run.history.topology)
            length = self._length_of(trainer)
            length.measure(self._feed.run.cursor, self._feed.batch_size, self._batches_per_step())
            cursor = self._feed.run.run_schedule(length.topology, self._feed.run.cursor).start
            self._due_schedulers = internals.rewrite_checkpoint(trainer, cursor)

    def next_loop(self, batch_size: int) -> Loop:
        """Return the rest of the epoch. Under a Trainer, only its loop moves the run: a hook merely looks ahead."""
        self.update_run()
        if (trainer := self.running) is None:
            self._followed = None
            self._refuse_unseen_accumulation()
            return self._feed.begin_loop(self._topology(batch_size))
        if not internals.is_in_training_epoch(trainer) or self._is_after_last_batch(trainer):
            return self._feed.look_ahead(self._topology(batch_size))
        self._refuse_missing_state(trainer)
        return self._follow(trainer, batch_size)

    def claim_epoch(self) -> BatchCheck | None:
        """Return a check for the batches of a loop that has just begun, if that loop feeds the Trainer.

        The first loop to begin in an epoch does. Any later one is a hook's, and gets None.
        """
        trainer = self.running
        if self._check is not None or trainer is None or trainer is not self._followed:
            return None
        self._check = BatchCheck(trainer) if internals.is_in_training_epoch(trainer) else None
        return self._check

    def cursor_to_save(self) -> Cursor | None:
        """Return the cursor that a checkpoint must hold under manual optimization, or None to let the run decide."""
        self.update_run()
        if self._followed is None or self._manual is None:
            return None
        return self._manual.cursor_to_save(self._followed)

    def _follow(self, trainer: Trainer, batch_size: int) -> Loop:
        length, cursor = self._length_of(trainer), self._agreed_cursor(trainer)
        length.measure(cursor, batch_size, self._batches_per_step())
        if self._accumulation is not None:
            self._accumulation.refuse_short_steps(length.limited_topology.limit)
        loop = self._feed.begin_loop(length.limited_topology, cursor)
        internals.continue_at(trainer, loop.start)
        self._followed, self._updated_batch = trainer, None
        return loop

    def _batches_per_step(self) -> int:
        if (trainer := self.running) is None:
            return self._given_accumulate
        if self._accumulation is not None and self._accumulation.trainer is trainer:
            return self._accumulation.batches
        return trainer.accumulate_grad_batches

    def _topology(self, batch_size: int) -> Topology:
        rank_topology = self.rank_topology()
        if self._accumulation is not None and self._accumulation.trainer is self.running:
            return self._accumulation.topology(batch_size, rank_topology.ranks)
        return rank_topology.topology(batch_size)

    def _length_of(self, trainer: Trainer) -> RunLength:
        if self._length is None or self._length.trainer is not trainer:
            self._length = RunLength(self._feed, trainer, self._topology(self._feed.batch_size))
        return self._length

    def _measure_next_epoch(self, trainer: Trainer) -> None:
        self._check, self._is_epoch_begun = None, False
        self.update_run()
        self._length_of(trainer).measure(self._agreed_cursor(trainer), self._feed.batch_size, self._batches_per_step())

    def _planned_steps(self, trainer: Trainer) -> float:
        if trainer.train_dataloader is None:
            trainer.fit_loop.setup_data()
        self.update_run()
        return self._length_of(trainer).steps(self._agreed_cursor(trainer))

    def _refuse_unseen_accumulation(self) -> None:
        caller = internals.calling_trainer() if self._feed.data.has_masks or self._feed.has_plan else None
        if caller is not None and caller.accumulate_grad_batches != self._given_accumulate:
            raise ConfigError(
                "A Trainer that accumulates gradients was given this loader and not its DataModule, so loss_divisor "
                "or the count of steps would be wrong. Pass the DataModule itself to Trainer.fit."
            )

    def _refuse_missing_state(self, trainer: Trainer) -> None:
        has_restored_progress = trainer.ckpt_path is not None and internals.counters(trainer).batches > 0
        if has_restored_progress and self._feed.run.status is Status.NEW:
            name = type(trainer.datamodule).__qualname__  # type: ignore[attr-defined]
            refuse_or_warn(
                f'The checkpoint has training progress but no data state under "{name}": another DataModule wrote it, '
                "or the class was renamed (then rename that key in the checkpoint).",
                self._feed.may_restart,
            )

    def _is_after_last_batch(self, trainer: Trainer) -> bool:
        run, counters = self._feed.run, internals.counters(trainer)
        return run.status is Status.UNDER_WAY and run.cursor.epoch > counters.epoch and counters.batches > 0

    def _agreed_cursor(self, trainer: Trainer) -> Cursor:
        """Return where the Trainer's loop begins: the run says which rows come next, and the Trainer numbers them.

        Mostly the two agree. They differ where the checkpoint had no data state, where the Tuner has reset the
        Trainer, where the Trainer ended an epoch early, and where a new Trainer takes up a state loaded by hand.
        """
        run, counters = self._feed.run, internals.counters(trainer)
        cursor = run.cursor
        if trainer is self._restored_by and internals.is_restoring(trainer):  # its counters are about to say the same
            return cursor
        if not counters.batches and run.status is not Status.RESTORED:  # the Tuner starts over for each trial
            return Cursor(epoch=counters.epoch)
        is_same_run = cursor.batches == counters.batches  # otherwise a new Trainer takes up a loaded state
        if cursor.epoch < counters.epoch and (is_same_run or run.status is Status.UNDER_WAY):
            cursor = run.after_early_end(cursor)
        step = cursor.step if is_same_run else counters.step  # after a resume, Lightning's can be one too high
        return dataclasses.replace(cursor, step=step, batches=counters.batches, epoch=counters.epoch)

    def _start_batch(self, trainer: Trainer, batch: Any, index: int) -> None:
        """Check a batch that is about to train, and follow any change that a callback has just made."""
        if self._check is not None:
            self._check.begin(batch)
        else:
            self._refuse_batch_without_loop(trainer)
        if trainer is not self._followed:
            return
        if internals.is_manual(trainer):
            self.update_run()
            if self._manual is None:
                self._manual = ManualSteps(needs_count=self._feed.data.has_masks and self._batches_per_step() == 1)
            if self._feed.options.balance:
                self._manual.refuse_early_step(trainer, self._feed.run.cursor != self._feed.run.step_start)
            self._manual.start_batch(trainer, self._feed.run.cursor)
        topology = self._length_of(trainer).topology
        if self._feed.batch_size != topology.batch_size:
            self._refuse_new_batch_size(trainer, topology.batch_size)
        if self._batches_per_step() != topology.accumulate:
            self._change_accumulation(trainer, batch, topology.batch_size)

    def _change_accumulation(self, trainer: Trainer, batch: Any, batch_size: int) -> None:
        """Plan anew from the batch that is about to train, and correct the divisor that it was fetched with."""
        if self._feed.options.balance:
            raise ConfigError(
                "accumulate_grad_batches was changed in the middle of an epoch, after balance=True had dealt the "
                "step's rows. Change it in on_train_epoch_start or at a resume, or plan batch_size with phases."
            )
        self.update_run()
        loop = self._follow(trainer, batch_size)
        internals.relabel_step(trainer, loop.start.step)
        if isinstance(batch, dict):
            for key in batch.keys() & {"loss_divisor", "num_items_in_batch"}:
                batch[key] = next(loss_divisors(loop.schedule_slices[0], 1))

    def _refuse_batch_without_loop(self, trainer: Trainer) -> None:
        # With a `dataloader_iter`, the loop begins only inside an epoch's first step.
        is_too_early = internals.uses_dataloader_iter(trainer) and not self._is_epoch_begun
        self._is_epoch_begun = True
        if self.has_made_a_loader and not is_too_early:
            raise uncounted_batches()

    def _refuse_new_batch_size(self, trainer: Trainer, batch_size: int) -> None:
        """Raise unless the Trainer reloads its loaders, and so expects the new size only with the next epoch."""
        if self._feed.options.max_tokens or not getattr(trainer, "reload_dataloaders_every_n_epochs", 0):
            wanted, self._feed.batch_size = self._feed.batch_size, batch_size
            raise ConfigError(
                f"batch_size was set to {wanted} in the middle of an epoch. Set it between epochs, such as in "
                f"on_train_epoch_start, or plan the change: phases=[{{'after_tokens': ..., 'batch_size': {wanted}}}]."
            )

    def _note_update(self, *_: Any) -> None:
        if self._followed is not None:
            self._updated_batch = internals.batch_under_way(self._followed)
        if self._manual is not None:
            self._manual.has_updated = True
