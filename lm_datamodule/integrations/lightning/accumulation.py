"""How many batches make an optimizer step under a Trainer, which Lightning does not always say or restore."""

import math

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities.model_helpers import is_overridden

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.integrations.lightning import internals
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.plan import Topology

_HOOKS = ("on_train_epoch_start", "on_train_batch_start", "on_train_batch_end")


class Accumulation:
    """The number of batches in a step, during one `fit`."""

    def __init__(self, trainer: Trainer, given: int) -> None:
        """`given` is what `setup` was told. It holds under manual optimization."""
        self.trainer, self._given, self._configured = trainer, given, trainer.accumulate_grad_batches
        callbacks = getattr(trainer, "callbacks", [])
        self._schedulers = [callback for callback in callbacks if isinstance(callback, GradientAccumulationScheduler)]
        self._pending = self._scheduled(0)
        """The accumulation that a hook has set or will set. It is None once training has started."""

    @property
    def batches(self) -> int:
        if internals.is_manual(self.trainer):
            return self._given
        return self._pending or self.trainer.accumulate_grad_batches

    def topology(self, batch_size: int, ranks: int) -> Topology:
        """Return the Trainer's topology, in which a Mix's epoch is whole steps of every planned accumulation."""
        planned = (batches for scheduler in self._schedulers for batches in scheduler.scheduling.values())
        return Topology(
            batch_size,
            ranks,
            self.batches,
            epoch_multiple=math.lcm(self.batches, *planned),
            has_whole_steps=self.trainer.strategy.handles_gradient_accumulation,
            configured_accumulate=self._configured,
        )

    def resume(self, epoch: int, saved: Topology | None) -> None:
        """Lightning does not repeat the hooks that ran before a checkpoint, so what they set is set again here."""
        self._pending = self._scheduled(epoch)
        is_as_configured = saved is not None and saved.configured_accumulate == self._configured
        if self._pending is None and saved is not None and is_as_configured and self._has_hooks():
            self._pending = saved.accumulate

    def start_training(self) -> None:
        """Give the Trainer the pending value. That has to wait until the callbacks have checked the configured one."""
        is_untouched = self.trainer.accumulate_grad_batches == self._configured
        if self._pending is not None and is_untouched and not internals.is_manual(self.trainer):
            self.trainer.accumulate_grad_batches = self._pending
        self._pending = None

    def refuse_short_steps(self, limit: int | None) -> None:
        if self.trainer.strategy.handles_gradient_accumulation and limit is not None and limit % self.batches:
            raise ConfigError(
                f"{type(self.trainer.strategy).__name__} carries an epoch's short last step into the next, so "
                f"limit_train_batches must be a multiple of accumulate_grad_batches={self.batches}, and gives {limit}."
            )

    def _scheduled(self, epoch: int) -> int | None:
        return self._schedulers[-1].get_accumulate_grad_batches(epoch) if self._schedulers else None

    def _has_hooks(self) -> bool:
        """Whether any of the user's code could have set the accumulation."""
        kinds = map(type, getattr(self.trainer, "callbacks", []))
        has_callbacks = any(kind is Callback or not kind.__module__.startswith("lightning.") for kind in kinds)
        return has_callbacks or any(is_overridden(hook, self.trainer.lightning_module) for hook in _HOOKS)


class ManualSteps:
    """Tracks where a step began under manual optimization, where a batch may leave its gradients to a later one."""

    def __init__(self, needs_count: bool) -> None:
        """With `needs_count`, `loss_divisor` is right only if every batch is a step."""
        self._needs_count = needs_count
        self.has_updated = False
        """Whether an optimizer has stepped since `_cursor`."""
        self._cursor: Cursor | None = None
        self._global_step = 0

    def start_batch(self, trainer: Trainer, cursor: Cursor) -> None:
        if self.cursor_to_save(trainer) is None:
            if self._cursor is not None:  # only the first batch is judged: a later one may be passed over
                self._needs_count = False
            self._cursor, self._global_step, self.has_updated = cursor, trainer.global_step, False
        elif self._needs_count:
            raise ConfigError(
                "training_step accumulates gradients by itself, which loss_divisor has to know. Before fit, call "
                'data.setup("fit", accumulate=N). Then divide each loss by N, and step after every N batches and at '
                "the end of an epoch."
            )

    def refuse_early_step(self, trainer: Trainer, is_inside_a_step: bool) -> None:
        """No cursor stands for a part of a balanced step, so a checkpoint could not say what has trained."""
        if is_inside_a_step and self._cursor is not None and self._has_stepped(trainer):
            raise ConfigError(
                'An optimizer stepped before the N batches of data.setup("fit", accumulate=N) were over. With '
                "balance=True, a resume would then repeat rows. Step after every N batches, or leave balance out."
            )

    def cursor_to_save(self, trainer: Trainer) -> Cursor | None:
        """Return where the pending gradients began, if there are any. A checkpoint does not hold them."""
        return None if self._has_stepped(trainer) or not internals.has_gradients(trainer) else self._cursor

    def _has_stepped(self, trainer: Trainer) -> bool:
        return self.has_updated or trainer.global_step != self._global_step
