"""transformers' Trainer, fed by an LMDataModule's `Feed`.

The overrides whose names start with "_" are of private methods. `_Watch` raises if a release stops calling one.
"""

import copy
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lm_datamodule.base.errors import ConfigError, import_extra
from lm_datamodule.feed import Feed, Loop
from lm_datamodule.integrations.isolation import check_model
from lm_datamodule.integrations.losses import has_plain_loss, target_losses
from lm_datamodule.integrations.models import fit_targets_to_prompt_tuning
from lm_datamodule.integrations.tree_guard import guard_against_unmasked_trees
from lm_datamodule.loading.rank_topology import RankTopology
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.plan import Topology
from lm_datamodule.resume.agreement import check_agreement
from lm_datamodule.resume.restore import refuse_or_warn
from lm_datamodule.resume.state import STATE_FILE, state_in

import_extra("accelerate", "transformers")
transformers = import_extra("transformers", "transformers")

_DEFAULT_BATCH_SIZE = transformers.TrainingArguments.per_device_train_batch_size
_BEFORE_A_STEP = ("set_initial_training_values", "_init_training_state", "_run_epoch", "get_batch_samples")
_OVERRIDDEN = (*_BEFORE_A_STEP, "_save_checkpoint", "_get_num_items_in_batch")
_ALL_VALIDATION = "the validation split and the evaluation sets"


@dataclass(frozen=True)
class _Batches:
    """What the Trainer asks of a DataLoader."""

    length: int
    dataset: range
    """The Trainer reports its length as the number of examples."""
    begin: Callable[[], Iterator[Any]]
    eval_set: str | None = None
    """The name that its figures have, where it is evaluated together with others."""
    others: Sequence["_Batches"] = ()

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return self.begin()


class TransformersTrainer(transformers.Trainer):  # type: ignore[misc,name-defined]
    """Saves the data state in each checkpoint, resumes with nothing replayed, and evaluates the true mean loss.

    `data` is an LMDataModule with "dict" or "hf" batches. The other arguments are those of transformers' Trainer.
    """

    def __init__(self, model: Any = None, args: Any = None, *, data: Any, **options: Any) -> None:
        self.feed: Feed = data.feed
        args = copy.copy(args) or transformers.TrainingArguments()
        _refuse_what_cannot_work(self.feed, args, options)
        for name in (name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)):
            raise _not_called(name)
        if self.feed.needs_its_own_loss and not self._overrides_loss:
            raise ConfigError(
                "A language model's own loss would also train on the rejected sides of Pairs. Subclass "
                "TransformersTrainer, and write a compute_loss with pair_sums, as in examples/dpo.py."
            )
        args.per_device_train_batch_size = self.feed.batch_size
        args.per_device_eval_batch_size = self.feed.options.eval_batch_size(self.feed.batch_size)
        super().__init__(model, args, eval_dataset=_ALL_VALIDATION, **options)
        if self.get_cp_size() * self.get_sp_size() > 1:
            raise ConfigError("TransformersTrainer does not divide rows. Turn off context and sequence parallelism.")
        self.callback_handler.callbacks.insert(0, _Watch(self))
        self._latest_step = (-1, Cursor())
        """The Trainer's step as it last took batches, and the cursor before those."""
        self._eval_totals = (0.0, 0.0)
        """The summed loss and the targets of the evaluation under way."""
        self._epoch_batches = 1
        self._called: set[str] = set()
        """The methods of `_OVERRIDDEN` that have run since training started."""
        self._is_model_checked = False
        self._uses_target_losses = self.feed.options.batch_format == "dict"

    @property
    def rank_topology(self) -> RankTopology:
        args, replica_size = self.args, self.get_tp_size()
        rank, ranks = args.process_index // replica_size, args.world_size // replica_size
        return RankTopology(rank, ranks, args.gradient_accumulation_steps, args.device.type == "cuda")

    @property
    def topology(self) -> Topology:
        return self.rank_topology.topology(self.feed.batch_size)

    # The loss

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """By `target_losses`, unless "hf" batches go to a subclass, or to a model whose own loss is another."""
        if return_outputs and "targets" in inputs:
            raise _needs_logits("compute_loss(return_outputs=True)")
        if return_outputs or not self._uses_target_losses:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        losses, auxiliary = target_losses(model, inputs, auxiliary=True)
        return losses.sum() / inputs[self._divisor_key] + auxiliary

    @property
    def _overrides_loss(self) -> bool:
        return type(self).compute_loss is not TransformersTrainer.compute_loss

    @property
    def _divisor_key(self) -> str:
        return "loss_divisor" if self.feed.options.batch_format == "dict" else "num_items_in_batch"

    # Training and resume

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:  # with no checkpoint to find, the Trainer says so itself
            checkpoint = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
        if self.args.world_size > 1:
            check_agreement(self.feed.data, self.feed.batch_size, self.rank_topology.accumulate, _gather)
        if self.args.eval_strategy != "no" or self.args.eval_on_start:
            self.get_eval_dataloader()  # or a missing split would show only after training
        self._start_run(checkpoint)
        try:
            return super().train(resume_from_checkpoint, *arguments, **options)
        finally:
            self.feed.close_loaders()

    def get_train_dataloader(self) -> _Batches:
        """Callbacks get this too, so a loop over it only looks ahead. `_run_epoch` has the loop that trains."""
        self._loader = self.feed.train_loader()
        return self._training_batches(self.feed.look_ahead)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """The Trainer would take all epochs to be equally long, and the run to have no end of its own."""
        self._called.add("set_initial_training_values")
        _, epoch_steps, *others, _ = super().set_initial_training_values(args, dataloader)
        start, step_schedule, _ = self.feed.run.run_schedule(self.topology)
        if args.max_steps > 0:
            max_steps = min(args.max_steps, step_schedule.end.step) if step_schedule.end else args.max_steps
        elif self.feed.options.max_tokens:
            max_steps = step_schedule.at_epoch(start.epoch + 1).step
        else:
            epochs = math.ceil(args.num_train_epochs)
            first, max_steps = step_schedule.at_epoch(epochs - 1).step, step_schedule.at_epoch(epochs).step
            last_epoch_steps = epoch_steps if epochs - 1 <= start.epoch else max_steps - first
            max_steps -= last_epoch_steps - math.ceil((args.num_train_epochs - epochs + 1) * last_epoch_steps)
        epochs = step_schedule.at_step(max_steps - 1).epoch + 1 if start.step < max_steps else start.epoch
        return epochs, epoch_steps, *others, max_steps

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        self._check_model()
        self._called.add("get_batch_samples")
        self._latest_step = (self.state.global_step, self.feed.run.cursor)
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        for batch in batches:  # unlike Lightning, the Trainer divides a short step's loss by the batches that it has
            batch[self._divisor_key] *= self.rank_topology.accumulate / len(batches)
        return batches, None

    def _get_num_items_in_batch(self, *_: Any) -> None:
        """Each batch brings its own divisor, so the ranks need not exchange counts."""

    def _init_training_state(self, *arguments: Any) -> tuple[int, int]:
        """The epoch to start in, and the batches to skip: none, since the loader starts where the run stands."""
        self._called.add("_init_training_state")
        super()._init_training_state(*arguments)
        return self.feed.run.cursor.epoch, 0

    def _run_epoch(self, **options: Any) -> None:
        self._called.add("_run_epoch")
        run_schedule = self.feed.run.run_schedule(self.topology)
        batches, steps = (
            run_schedule.epoch_end.batches - run_schedule.start.batches,
            run_schedule.epoch_end.step - run_schedule.start.step,
        )
        self._epoch_batches = run_schedule.epoch_batches
        lengths = {"steps_in_epoch": batches, "num_update_steps_per_epoch": steps}
        super()._run_epoch(**options | lengths | {"train_dataloader": self._training_batches(self.feed.begin_loop)})

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._called.add("_save_checkpoint")
        if self.args.should_save:
            # A signal can have it save after a step's batches were taken and before they changed the weights.
            step, before = self._latest_step
            state = self.feed.state_dict(before if step == self.state.global_step else None)
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(state, indent=1), "utf-8")
        super()._save_checkpoint(model, trial)

    def _start_run(self, checkpoint: str | None) -> None:
        self._latest_step, self._called = (-1, Cursor()), set()
        if not checkpoint:
            self.feed.start_over()
        elif (theirs := Path(checkpoint, "trainer_state.json")).exists() and not Path(checkpoint, STATE_FILE).exists():
            refuse_or_warn(f"{checkpoint} has no {STATE_FILE}: another Trainer wrote it.", self.feed.may_restart)
            saved = transformers.TrainerState.load_from_json(str(theirs))
            self.feed.start_over(Cursor(step=saved.global_step, epoch=int(saved.epoch)))
        else:
            self.feed.load_state_dict(state_in(checkpoint))
        self.feed.begin_loop(self.topology)  # this moves on to the next epoch if not one batch is left of the last

    def _training_batches(self, begin_loop: Callable[[Topology], Loop]) -> _Batches:
        loader, rank_topology, topology = self._loader, self.rank_topology, self.topology

        def begin() -> Iterator[Any]:
            _, schedule_slices, counter = begin_loop(topology)
            return loader.batches(schedule_slices, rank_topology, counter)

        return _Batches(self.feed.epoch_batches(topology), range(self.feed.data.epoch_rows), begin)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: str | None = None) -> _Batches:
        """`evaluate()` reads the validation split and each evaluation set. `evaluate(name)` reads one, or "test"."""
        sets, name = self.feed.eval_sets, eval_dataset or _ALL_VALIDATION
        if not isinstance(name, str) or name not in (_ALL_VALIDATION, "val", "test", *sets):
            raise ConfigError(
                'TransformersTrainer evaluates the splits of its data. Pass "val", "test", the name of one of '
                "eval_sets, or nothing."
            )
        if name != _ALL_VALIDATION:
            return self._eval_batches(name)
        names = self.feed.data.val_names or ["val"]  # which then says that it is missing
        first, *others = (replace(self._eval_batches(name), eval_set=name if name in sets else None) for name in names)
        return replace(first, others=others)

    def _eval_batches(self, name: str) -> _Batches:
        loader, rank_topology = self.feed.eval_loader(name), self.rank_topology
        return _Batches(
            loader.plan(rank_topology.ranks).length, range(loader.count), lambda: loader.batches(rank_topology)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, str):
            raise ConfigError(
                f"predict() takes no split. Use evaluate({test_dataset!r}), or data.predict_dataloader()."
            )
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        """The Trainer's own loss is a mean of each batch's mean. A set's figures are named as in "eval_wiki_loss"."""
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        outputs = []
        for batches in (dataloader, *dataloader.others):
            self._eval_totals, prefix = (0.0, 0.0), "_".join(filter(None, [metric_key_prefix, batches.eval_set]))
            outputs.append(super().evaluation_loop(batches, *arguments, metric_key_prefix=prefix, **options))
            loss, targets = map(sum, zip(*_gather(self._eval_totals)))
            outputs[0].metrics.update(outputs[-1].metrics | {f"{prefix}_loss": loss / targets})
        return outputs[0]

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, *arguments: Any, **options: Any
    ) -> Any:
        self._check_model()
        if "targets" in inputs or ("shift_labels" in inputs and prediction_loss_only and self._uses_target_losses):
            with torch.no_grad(), self.compute_loss_context_manager():
                result = (self.compute_loss(model, self._prepare_inputs(inputs)).mean(), None, None)
        else:
            result = super().prediction_step(model, inputs, prediction_loss_only, *arguments, **options)
        is_filler = inputs.get("num_examples", inputs.get("num_pairs")) == 0
        if not is_filler and (terms := inputs.get(self._divisor_key)):  # in evaluation, the batch's own
            loss, count = self._eval_totals
            self._eval_totals = (loss + result[0].item() * terms, count + terms)
        return result

    def _check_model(self) -> None:
        """For "dict" batches, the probe is left to `target_losses` or to the subclass."""
        if self._is_model_checked:
            return
        if self.feed.options.batch_format == "hf":
            check_model(self.model, self.feed)
            fit_targets_to_prompt_tuning(self.model)
            self._uses_target_losses = not self._overrides_loss and has_plain_loss(self.model)
        elif any(source.has_trees for source in self.feed.sources):
            guard_against_unmasked_trees(self.model)
        self._is_model_checked = True


class _Watch(transformers.TrainerCallback):  # type: ignore[misc,name-defined]
    """Checks through the public hooks that the overrides have run, and that the data's count is the Trainer's."""

    def __init__(self, trainer: TransformersTrainer) -> None:
        self._trainer = trainer

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for name in (name for name in _BEFORE_A_STEP if name not in self._trainer._called):
            raise _not_called(name)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        cursor, before = self._trainer.feed.run.cursor, self._trainer._latest_step[1]
        if cursor.step != before.step + 1:
            raise ConfigError(
                f"The Trainer has made one step, and the data {cursor.step - before.step}, so a resume would repeat or "
                "skip rows. A subclass must train on every batch that get_train_dataloader gives, once."
            )
        # The Trainer would log a resumed epoch as if it had begun at the resume.
        state.epoch = cursor.epoch + cursor.index / self._trainer._epoch_batches

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if "_save_checkpoint" not in self._trainer._called:
            raise _not_called("_save_checkpoint")


def _not_called(method: str) -> ConfigError:
    return ConfigError(
        f"TransformersTrainer's {method} is not called, so checkpoints would not say where the data stands. If a "
        f"subclass overrides it, call super(). Otherwise transformers {transformers.__version__} has changed: install "
        "an earlier release, or upgrade lm-datamodule."
    )


def _needs_logits(what: str) -> ConfigError:
    return ConfigError(
        f'{what} needs the logits, which TransformersTrainer does not keep for "dict" batches. Give the LMDataModule '
        'batch_format="hf".'
    )


def _gather(value: Any) -> list[Any]:
    """Every rank's value."""
    return list(import_extra("accelerate.utils", "transformers").gather_object([value]))


def _refuse_what_cannot_work(feed: Feed, args: Any, options: dict[str, Any]) -> None:
    if feed.options.batch_format == "tuple":
        raise ConfigError('TransformersTrainer takes "dict" or "hf" batches. Leave out batch_format="tuple".')
    if feed.options.batch_format == "dict" and options.get("compute_metrics") is not None:
        raise _needs_logits("compute_metrics")
    members = [member for source in feed.sources for member in source.members.values()]
    if feed.options.tokenizer is None and any(member.has_default_tokenizer for member in members):
        raise ConfigError("Set the LMDataModule's tokenizer to the model's own. It would be GPT-2's.")
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        if getattr(args, name) not in (
            _DEFAULT_BATCH_SIZE,
            feed.batch_size,
            feed.options.eval_batch_size(feed.batch_size),
        ):
            raise ConfigError(
                f"{name}={getattr(args, name)}, but the LMDataModule has batch_size={feed.batch_size}. "
                "Set it there, and leave it out here."
            )
    if args.n_gpu > 1:
        raise ConfigError("TransformersTrainer takes one process for each GPU. Launch it with torchrun or accelerate.")
    reasons = {
        "the batches come from data": ["train_dataset", "eval_dataset", "data_collator", "auto_find_batch_size"],
        "its loss would leave out each row's last target": ["label_smoothing_factor", "compute_loss_func"],
    }
    for reason, names in reasons.items():
        for name in (name for name in names if options.get(name) is not None or getattr(args, name, None)):
            raise ConfigError(f"TransformersTrainer does not take {name}: {reason}. Leave it out.")
