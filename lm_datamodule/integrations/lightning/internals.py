"""The only module that touches Lightning's private loop state. The resume tests guard it for each allowed version.

At a resume, the cursor sets Lightning's counters: on its own, Lightning shortens, repeats or mislabels the epoch after
several kinds of checkpoint. From then on, those counters say how many batches have trained.
"""

import functools
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parallel import DistributedDataParallel

from lm_datamodule.integrations.lightning import patches
from lm_datamodule.order.batching import Cursor

_COUNTS = ("ready", "started", "processed", "completed")


class Counters(NamedTuple):
    """A Trainer's own numbers for these fields of a cursor. A batch counts once its `training_step` has run."""

    step: int
    batches: int
    epoch: int


def is_running(trainer: Trainer | None) -> bool:
    return trainer is not None and trainer.state.status == TrainerStatus.RUNNING


def is_fitting(trainer: Trainer | None) -> bool:
    return trainer is not None and is_running(trainer) and trainer.state.fn == TrainerFn.FITTING


def calling_trainer() -> Trainer | None:
    """Return the Trainer whose training loop is further up the stack. It does not tell a loader that it calls."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _TrainingEpochLoop.advance.__code__)
    return next((frame.f_locals["self"].trainer for frame in frames), None)


def is_in_training_epoch(trainer: Trainer) -> bool:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return bool(is_fitting(trainer) and trainer.training and epochs.started > epochs.processed)


def is_restoring(trainer: Trainer) -> bool:
    """Whether a checkpoint's counters are still to be read, which happens after `configure_optimizers`."""
    return bool(trainer._checkpoint_connector._loaded_checkpoint)


def counters(trainer: Trainer) -> Counters:
    loop: Any = trainer.fit_loop
    batches = loop.epoch_loop.batch_progress.total.processed
    return Counters(loop.epoch_loop._batches_that_stepped, batches, loop.epoch_progress.current.processed)


def batch_under_way(trainer: Trainer) -> int | None:
    """Return the number in the run of the batch that is training, or None between batches, as in their hooks."""
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return batches.processed if batches.started > batches.processed else None


def has_ended_epoch(trainer: Trainer) -> bool:
    """Whether an epoch's last batch has trained, also where a hook ended the epoch early."""
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress
    fetched = getattr(trainer.fit_loop._data_fetcher, "fetched", 0)  # Lightning marks the last batch as it fetches it
    return bool(batches.is_last_batch and batches.current.processed >= max(batches.current.ready, fetched))


def uses_dataloader_iter(trainer: Trainer) -> bool:
    """Whether `training_step` is given a `dataloader_iter`."""
    return isinstance(trainer.fit_loop._data_fetcher, _DataLoaderIterDataFetcher)


def is_manual(trainer: Trainer) -> bool:
    return not trainer.lightning_module.automatic_optimization


def _logged_step(trainer: Trainer, cursor: Cursor) -> int:
    """Return the step that loggers use. Under manual optimization, they count batches."""
    return cursor.batches if is_manual(trainer) else cursor.step


def continue_at(trainer: Trainer, cursor: Cursor) -> None:
    """Set the Trainer's counters so that its next batch is the cursor's."""
    loop: Any = trainer.fit_loop
    index = cursor.index
    current = loop.epoch_loop.batch_progress.current
    if current.processed != index:
        loop._data_fetcher.fetched += index - current.ready
        vars(current).update(dict.fromkeys(_COUNTS, index))
    if current.ready == current.completed:  # between batches, and not in a hook that only looks at the loader
        loop.epoch_loop._batches_that_stepped = _logged_step(trainer, cursor)


def relabel_step(trainer: Trainer, step: int) -> None:
    """Set the step that loggers use. Lightning miscounts it when the accumulation changes right after a batch."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def after_hook(trainer: Trainer, hook: str, function: Callable[..., None]) -> None:
    """Call `function` in this hook, after every callback and the model.

    A DataModule has no such hooks. The strategy has, and its turn comes last.
    """
    patches.wrap(trainer, trainer.strategy, hook, _call_after, function)


def _call_after(function: Callable[..., None], hook: Callable[..., None], *arguments: Any) -> None:
    hook(*arguments)
    function(*arguments)


def before_each_epoch(trainer: Trainer, function: Callable[[], None]) -> None:
    """Call `function` just before Lightning would measure the training loader, which it does not do for each epoch."""
    patches.wrap(trainer, trainer.fit_loop, "setup_data", _set_up_data_after, trainer, function)


def _set_up_data_after(trainer: Trainer, function: Callable[[], None], set_up_data: Callable[[], None]) -> None:
    if trainer.limit_train_batches != 0:
        function()
    set_up_data()


def divide_loss_once(trainer: Trainer) -> None:
    """Undo Lightning's division of each loss by the accumulation, for a strategy that divides too, as DeepSpeed's."""
    patches.wrap(trainer, trainer.strategy, "backward", _backward_undivided, trainer)


def _backward_undivided(trainer: Trainer, backward: Callable[..., Any], loss: Any, *more: Any, **options: Any) -> Any:
    return backward(loss * trainer.accumulate_grad_batches, *more, **options)


def resize_epoch(trainer: Trainer, batches: int) -> None:
    """Set again all that Lightning works out from the training loader's length."""
    loop: Any = trainer.fit_loop
    if loop._combined_loader is None:
        return
    limit, interval = trainer.limit_train_batches, trainer.val_check_interval
    batches = min(batches, limit) if isinstance(limit, int) else max(1, int(batches * limit))
    loop.max_batches = loop._data_fetcher.length = batches
    loop._combined_loader.limits = batches
    if isinstance(interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(1, int(batches * interval))


class _PlannedSteps:
    """Mixed into a Trainer's class, since an instance cannot override a property."""

    _original_class: type[Trainer]
    _planned_steps: Callable[[], float]

    @property
    def estimated_stepping_batches(self) -> float:
        return self._planned_steps()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy has the Trainer's original class, which pickle can find by name."""
        return object.__new__, (self._original_class,), self.__getstate__()


def estimate_steps_with(trainer: Trainer, function: Callable[[], float]) -> None:
    """Have `estimated_stepping_batches` give what `function` returns."""
    kind = getattr(trainer, "_original_class", type(trainer))
    added = {"_original_class": kind, "_planned_steps": staticmethod(function), "__module__": kind.__module__}
    trainer.__class__ = type(kind.__name__, (_PlannedSteps, kind), added)
    patches.on_end(trainer, functools.partial(setattr, trainer, "__class__", kind))


def after_update(trainer: Trainer, function: Callable[..., None]) -> None:
    """Call `function` as soon as an optimizer has changed the weights, before any other hook of the optimizer."""
    for optimizer in trainer.optimizers:
        if (hooks := getattr(optimizer, "_optimizer_step_post_hooks", None)) is not None:
            handle = optimizer.register_step_post_hook(function)
            hooks.move_to_end(handle.id, last=False)
            patches.on_end(trainer, handle.remove)


def has_gradients(trainer: Trainer) -> bool:
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    return any(parameter.grad is not None for group in groups for parameter in group["params"])


def call_like_a_step(trainer: Trainer, function: Callable[[], None]) -> None:
    """Call `function` as `validation_step` is called: in the run's precision, and inside a wrapper such as FSDP's."""
    strategy, module = trainer.strategy, trainer.lightning_module
    with strategy.precision_plugin.val_step_context():
        if strategy.model is None or strategy.model is module or isinstance(strategy.model, DistributedDataParallel):
            function()
            return
        vars(module)["_lm_datamodule_step"] = function
        try:
            with torch.no_grad():
                strategy._forward_redirection(strategy.model, module, "_lm_datamodule_step")
        finally:
            del vars(module)["_lm_datamodule_step"]


def _missed_schedulers(loop: Any, cursor: Cursor) -> dict[str, int]:
    """Return the schedulers' intervals that are due, each with the count that a scheduler's frequency must divide.

    Some are due if the checkpoint was saved between an update and the end of its batch.
    """
    batches = loop["epoch_loop.batch_progress"]
    if cursor.batches != batches["total"]["processed"] + 1:
        return {}
    due = {"step": batches["current"]["ready"]}
    if cursor.epoch > loop["epoch_progress"]["current"]["processed"]:
        due["epoch"] = cursor.epoch
    return due


def step_schedulers(trainer: Trainer, due: dict[str, int]) -> None:
    if is_manual(trainer):
        return
    for config in trainer.lr_scheduler_configs:
        if config.interval in due and due[config.interval] % config.frequency == 0 and not config.reduce_on_plateau:
            with warnings.catch_warnings(action="ignore"):  # torch has not seen the update that this follows
                trainer.lightning_module.lr_scheduler_step(config.scheduler, None)


def rewrite_checkpoint(trainer: Trainer, cursor: Cursor) -> dict[str, int]:
    """Make the checkpoint that is being restored say "just before the cursor's batch".

    This runs before Lightning reads the loop state, and so before it decides whether any epoch is left.
    Returns what `step_schedulers` must make up for.
    """
    loop = trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop")
    if loop is None:
        return {}
    due = _missed_schedulers(loop, cursor)
    _settle_steps(loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"], has_updated=bool(due))
    _settle_steps(loop["epoch_loop.manual_optimization.optim_step_progress"], has_updated=bool(due))
    has_begun = loop["epoch_progress"]["current"]["started"] > cursor.epoch  # on_train_epoch_start has run
    started = cursor.epoch + 1 if has_begun else cursor.epoch
    epochs = {"ready": started, "started": started, "processed": cursor.epoch, "completed": cursor.epoch}
    loop["epoch_progress"] = {"total": epochs, "current": epochs}
    loop["epoch_loop.batch_progress"] = _batch_progress(cursor.batches, cursor.index)
    loop["epoch_loop.val_loop.batch_progress"] = _batch_progress(0, 0)
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = _logged_step(trainer, cursor)
    return due


def _settle_steps(steps: dict[str, dict[str, int]], has_updated: bool) -> None:
    """Leave no optimizer step under way. One that was counts in global_step if it has changed the weights."""
    is_under_way = steps["current"]["ready"] > steps["current"]["completed"]
    for counts in steps.values():
        completed = counts["completed"] + 1 if is_under_way and has_updated else counts["completed"]
        counts.update(dict.fromkeys(counts, completed))


def _batch_progress(total: int, current: int) -> dict[str, Any]:
    return {"total": dict.fromkeys(_COUNTS, total), "current": dict.fromkeys(_COUNTS, current), "is_last_batch": False}


def log_batch_size_as_float(trainer: Trainer) -> None:
    """Have `self.log` add up its `batch_size` in a float tensor of full precision.

    Lightning adds it to an integer tensor. An integer sum is rounded down when it is averaged over the ranks, and a
    Python float makes it a sum in the default dtype, which is half precision under "bf16-true" and "16-true".
    """
    dtype = torch.float32 if trainer.strategy.root_device.type in ("mps", "xla") else torch.float64
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.validate_loop, trainer.test_loop, epoch_loop, epoch_loop.val_loop):
        patches.wrap(trainer, loop._results, "update_metrics", _update_metrics, dtype)


def _update_metrics(dtype: torch.dtype, update: Callable[..., None], key: str, value: Any, batch_size: float) -> None:
    update(key, value, torch.as_tensor(batch_size, dtype=dtype))


def hide_val_dataloader(trainer: Trainer, is_set_up: bool) -> None:
    """Have `fit` act as if the DataModule had no val_dataloader. An empty one would draw a warning.

    So would a val_dataloader with no validation_step, and the reverse. Lightning checks those before `setup`, so until
    then the hook is hidden only from a model that has no such step.
    """
    model = trainer._data_connector._datahook_selector.model  # type: ignore[union-attr]
    if is_set_up or not is_overridden("validation_step", model):
        source = trainer.fit_loop.epoch_loop.val_loop._data_source
        patches.on_end(trainer, functools.partial(setattr, source, "instance", source.instance))
        source.instance = model


def checkpoint_ahead(trainer: Trainer) -> Any:
    """Return the `ckpt_path` that the Trainer will load after `setup`. Until then, only its stack frame has it."""
    calls = (frame.f_locals for frame, _ in traceback.walk_stack(None))
    return next((call["ckpt_path"] for call in calls if call.get("self") is trainer and "ckpt_path" in call), None)
