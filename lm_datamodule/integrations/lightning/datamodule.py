"""The class that users see: Lightning's hooks and a few conveniences, over a `Feed`."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lm_datamodule import config
from lm_datamodule.base.errors import ConfigError, DataError, ResumeError
from lm_datamodule.base.frozen import CANNOT_CHANGE
from lm_datamodule.feed import Feed
from lm_datamodule.integrations.isolation import check_model
from lm_datamodule.integrations.lightning import internals, patches
from lm_datamodule.integrations.lightning.dataloaders import EvalDataLoader, PromptDataLoader, TrainDataLoader
from lm_datamodule.integrations.lightning.tracker import Tracker
from lm_datamodule.integrations.metrics import LossMetrics
from lm_datamodule.integrations.models import fit_targets_to_prompt_tuning
from lm_datamodule.integrations.tree_guard import guard_against_unmasked_trees
from lm_datamodule.options import BatchFormat, LossUnit, OnChange, Options
from lm_datamodule.reports.export import export_shards
from lm_datamodule.reports.summary import Summary, summarise
from lm_datamodule.reports.trace import TracedRow, trace_step
from lm_datamodule.resume.agreement import check_agreement
from lm_datamodule.resume.state import state_in
from lm_datamodule.sources.source import Source

_OTHER_LIGHTNING = (
    'LMDataModule needs the Trainer and LightningModule of "lightning.pytorch". If you import "pytorch_lightning", '
    'change that to "import lightning.pytorch as pl": it is the same code under another name.'
)
_FIXED_OPTIONS = {"source", *(field.name for field in dataclasses.fields(Options))} - {"batch_size"}


class _Hparams(AttributeDict):
    """A checkpoint holds these, so they must say what the run was given."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name in _FIXED_OPTIONS and self.get(name, value) != value:
            raise ConfigError(f"{name} cannot be set in a DataModule's hparams. {CANNOT_CHANGE}")
        super().__setitem__(name, value)


class LMDataModule(LightningDataModule):
    """Batches for language-model training that depend only on the data, the config and a position.

    `source` is one such as a Text, a Chat or a Mix, or a mapping with `backend` and the same options.
    The other options are described in `lm_datamodule.options.Options`.
    """

    def __init__(
        self,
        source: dict[str, Any] | Source,
        *,
        seq_len: int = Options.seq_len,
        batch_size: int = Options.batch_size,
        max_tokens: float | None = Options.max_tokens,
        phases: Sequence[Mapping[str, Any]] | None = Options.phases,
        skip: Sequence[Mapping[str, Any]] | None = Options.skip,
        tokenizer: Any = Options.tokenizer,
        eos_token: str | None = Options.eos_token,
        stride: int | None = Options.stride,
        eval_stride: int | None = Options.eval_stride,
        eval_tokens: int | None = Options.eval_tokens,
        eval_seq_len: int | None = Options.eval_seq_len,
        eval_sets: dict[str, dict[str, Any] | Source] | None = None,
        val_fraction: float = Options.val_fraction,
        test_fraction: float = Options.test_fraction,
        allow_overlap: bool = Options.allow_overlap,
        shuffle: bool = Options.shuffle,
        seed: int = Options.seed,
        num_workers: int = Options.num_workers,
        pin_memory: bool | None = Options.pin_memory,
        batch_format: BatchFormat = Options.batch_format,
        loss_unit: LossUnit = Options.loss_unit,
        isolate_documents: bool = Options.isolate_documents,
        trim_padding: bool = Options.trim_padding,
        balance: bool = Options.balance,
        on_change: OnChange = Options.on_change,
        cache_dir: str | os.PathLike[str] | None = Options.cache_dir,
        cache_limit: int | str | None = Options.cache_limit,
        **misspelt: Any,
    ) -> None:
        arguments = locals()
        options = {field.name: arguments[field.name] for field in dataclasses.fields(Options)}
        self.feed = Feed(source, **options, **misspelt)
        self._tracker = Tracker(self.feed)
        self._ranks_agree = self._is_model_checked = False
        super().__init__()
        self._set_hparams({"source": self.source.as_hparams(), **self.feed.options.as_hparams()})
        self._hparams = _Hparams(self._hparams)
        self._log_hyperparams = False  # Lightning refuses to log a name that the model's hparams also have

    @classmethod
    def from_config(cls, config_or_path: Any, overrides: Iterable[str] = ()) -> Self:
        """From a YAML file or a mapping, with overrides in Hydra's grammar, such as "source.path=train.jsonl"."""
        return cls(**config.arguments(config_or_path, overrides))

    def __getstate__(self) -> dict[str, Any]:
        self._tracker.update_run()
        return vars(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """An option that is set as an attribute would change nothing. A subclass may keep its own under such a name."""
        if name in _FIXED_OPTIONS and sys._getframe(1).f_locals.get("self") is not self:
            raise ConfigError(f"{name} cannot be set on a DataModule. {CANNOT_CHANGE}")
        super().__setattr__(name, value)

    def __str__(self) -> str:
        """Lightning's own would open and measure every split."""
        return f"{type(self).__name__}({self.source!r}, seq_len={self.seq_len}, batch_size={self.batch_size})"

    def __iter__(self) -> NoReturn:
        """A Trainer of pytorch_lightning does not know this class, and so takes it for a loader."""
        raise ConfigError(f"A DataModule is no loader: loop over its train_dataloader(). {_OTHER_LIGHTNING}")

    # What users read

    @property
    def source(self) -> Source:
        return self.feed.source

    @property
    def options(self) -> Options:
        return dataclasses.replace(self.feed.options, batch_size=self.batch_size)

    @property
    def seq_len(self) -> int:
        return self.feed.options.seq_len

    @property
    def batch_size(self) -> int:
        return self.feed.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        value = dataclasses.replace(self.feed.options, batch_size=value).batch_size  # which checks it
        if internals.is_fitting(self.trainer):
            if value != self.batch_size and any(shape.batch_size for shape in self.feed.options.shapes):
                raise ConfigError("batch_size cannot be set during fit, since phases set their own. Edit those.")
            # The Tuner doubles it until it is past the data.
            value = min(value, max(1, self.feed.data.epoch_rows // self._tracker.rank_topology().ranks))
        self.feed.batch_size = value

    @property
    def hparams(self) -> Any:
        hparams = super().hparams
        if "batch_size" in hparams and hasattr(self, "feed"):  # the Tuner writes to both, and reads this one
            hparams["batch_size"] = self.batch_size
        return hparams

    @property
    def vocab_size(self) -> int:
        """The largest id, plus 1."""
        return self.feed.vocabulary.known_size()

    @property
    def eos_id(self) -> int | None:
        """None where the vocabulary has no EOS, as with Chars."""
        return self.feed.vocabulary.known_eos_id()

    @property
    def pad_id(self) -> int:
        return self.feed.vocabulary.known_pad_id()

    @property
    def source_names(self) -> list[str]:
        """What `source_ids` index."""
        return list(self.source.members)

    @property
    def val_names(self) -> list[str]:
        """What `val_dataloader()` reads, in order: "val" if the source has that split, and then each of `eval_sets`."""
        return self.feed.data.val_names

    @property
    def epoch(self) -> int:
        """The epoch that the next training batch belongs to. At the end of `max_tokens`, the one after."""
        self._tracker.update_run()
        run = self.feed.run
        return run.cursor.epoch + (run.is_over and run.cursor.index > 0)

    @property
    def tokens_seen(self) -> int:
        """The tokens of training so far, on all ranks and across resumes. Padding counts, and skipped rows do not."""
        self._tracker.update_run()
        return self.feed.run.cursor.tokens

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone: no BOS or EOS, and what spells a special token stays text."""
        return self.feed.vocabulary.known_codec().encode(text)

    def decode(self, ids: Iterable[int] | torch.Tensor) -> str:
        """Masked targets (-100) are passed over."""
        codec = self.feed.vocabulary.known_codec()
        kept = [int(i) for i in (ids.tolist() if isinstance(ids, torch.Tensor) else ids) if i >= 0]
        if max(kept, default=0) >= self.vocab_size:
            raise DataError(
                f"Id {max(kept)} is outside the vocabulary (0 to {self.vocab_size - 1:,}), so it has no text."
            )
        return codec.decode(kept)

    def prompt(self, question: str | Mapping[str, Any] | Sequence[Any], source: str | None = None) -> list[int]:
        """The ids to generate from: for a question, for a list of messages, or for a mapping of a row's columns.

        In a Mix with several QA or Chat sources, name one.
        """
        return self.feed.prompt(question, source)

    def prompt_dataloader(self, split: str = "val") -> PromptDataLoader:
        """For `model.generate`: left-padded `input_ids` and `attention_mask`, and the answers as `references`.

        `split` may also be the name of an evaluation set.
        """
        return PromptDataLoader(self.feed, self._tracker, split)

    def metrics(self, prefix: str = "") -> LossMetrics:
        """A torchmetrics Metric of loss, perplexity and bits per byte: in all, by source and by evaluation set."""
        names = [] if self.feed.options.batch_format == "tuple" else self.source.names_in_batches
        return LossMetrics(names, list(self.feed.eval_sets), self.feed.vocabulary.token_bytes(), prefix)

    def summary(self, ranks: int | None = None) -> Summary:
        """The sizes of each source and split, and what a whole run takes from them. Print it for a table."""
        rank_topology = self._tracker.rank_topology()
        return summarise(
            self.feed.data, rank_topology._replace(ranks=ranks or rank_topology.ranks).topology(self.batch_size)
        )

    def trace(self, step: int, checkpoint: Any = None, ranks: int | None = None) -> list[TracedRow]:
        """The rows of optimizer step `step` on all ranks, and where they came from. Steps count from 0.

        `checkpoint` is a path, a loaded checkpoint or a `state_dict()`. Without one, this traces the module's own run,
        or else a new run on `ranks` ranks.
        """
        if checkpoint is None:
            checkpoint = self.state_dict() or None
            if self.trainer is not None and not (ranks or (checkpoint and checkpoint["layouts"])):
                raise ConfigError(
                    "The Trainer has taken no batch in this process. Pass checkpoint=, or ranks= for a new run."
                )
        rank_topology = self._tracker.rank_topology()
        return trace_step(self.feed, checkpoint, step, rank_topology._replace(ranks=ranks or rank_topology.ranks))

    def export(self, folder: str | os.PathLike[str], **options: Any) -> list[str]:
        """Write the tokens of each split as shards: see `lm_datamodule.reports.export.export_shards`."""
        return export_shards(self.feed.data, folder, **options)

    # Lightning's hooks

    @property
    def trainer(self) -> Trainer | None:
        return self._tracker.trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        if any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__):
            raise ConfigError(_OTHER_LIGHTNING)
        self._tracker.attach(trainer)
        if trainer is not None and not (self.feed.eval_sets or self.source.may_validate(self.options.val_fraction)):
            self._skip_validation(trainer, is_set_up=False)

    def prepare_data(self, ray_address: str | None = None) -> None:
        """Encode what the cache lacks: here, or on the Ray cluster at `ray_address` ("auto" or host:port)."""
        self._prepare(ray_address)

    def setup(
        self,
        stage: str = "fit",
        *,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int | None = None,
    ) -> None:
        """The other arguments are for loops with no Trainer.

        Give `rank` and `world_size` where they are not torch.distributed's, and `accumulate` where an optimizer step
        takes several batches.
        """
        self._tracker.place(rank, world_size, accumulate)
        self._prepare()
        if (trainer := self._tracker.running) is not None:
            self._set_up_trainer(trainer, stage)
        if stage == "fit":
            self.feed.open_run()
            self.feed.evaluate_as(None)
        else:
            self.feed.check_evaluable()

    def teardown(self, stage: str | None = None) -> None:
        self.feed.close_loaders(training_too=stage in (None, "fit"))  # evaluation may run inside a training loop
        if stage is not None and self.trainer is not None:
            self._tracker.end_run(self.trainer)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def train_dataloader(self) -> TrainDataLoader:
        return TrainDataLoader(self.feed, self._tracker)

    def val_dataloader(self) -> EvalDataLoader | list[EvalDataLoader]:
        """With `eval_sets`, a list in the order of `val_names`. With nothing to validate on, an empty list."""
        if self.feed.eval_sets:
            return [EvalDataLoader(self.feed, self._tracker, name) for name in self.val_names]
        trainer = self._tracker.running
        if not self.feed.data.has("val") and (trainer is None or trainer.state.fn != TrainerFn.VALIDATING):
            return []
        return EvalDataLoader(self.feed, self._tracker, "val")

    def test_dataloader(self) -> EvalDataLoader:
        return EvalDataLoader(self.feed, self._tracker, "test")

    def predict_dataloader(self, split: str | None = None) -> EvalDataLoader:
        """Each row once, in the order of the files. `split` may be "train", or the name of an evaluation set.

        None means the test split, or else validation.
        """
        split = split or ("test" if self.feed.data.has("test") else "val")
        return EvalDataLoader(self.feed, self._tracker, split, predicting=True)

    def state_dict(self) -> dict[str, Any]:
        if self._tracker.running is not None and not self.feed.has_state:  # the Trainer has only evaluated
            return {}
        return self.feed.state_dict(self._tracker.cursor_to_save())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._tracker.running is not None and not internals.is_fitting(self.trainer):
            self.feed.evaluate_as(state_dict)
        else:
            self._tracker.load_state(state_dict)

    def _prepare(self, ray_address: str | None = None) -> None:
        """Data that a new run refuses may suit the conventions of the checkpoint, which Lightning loads only later."""
        try:
            self.feed.prepare(ray_address)
        except ConfigError:
            trainer = self._tracker.running
            if trainer is None or self.feed.has_state or (path := internals.checkpoint_ahead(trainer)) is None:
                raise
            with contextlib.suppress(ResumeError):
                self.feed.load_state_dict(state_in(path))
            self.feed.prepare(ray_address)

    def _set_up_trainer(self, trainer: Trainer, stage: str) -> None:
        internals.log_batch_size_as_float(trainer)
        if carried := {name for source in self.feed.sources for name in source.carried_columns or ()}:
            patches.wrap(trainer, trainer.precision_plugin, "convert_input", _convert_all_but, carried)
        self._is_model_checked = False
        for loop in ("validation", "test", "predict"):
            internals.after_hook(trainer, f"on_{loop}_start", functools.partial(self._check_model, trainer))
        if trainer.world_size > 1 and not self._ranks_agree:
            check_agreement(
                self.feed.data,
                self.batch_size,
                trainer.accumulate_grad_batches,
                functools.partial(_all_gather, trainer),
            )
            self._ranks_agree = True
        if stage == "fit":
            self._tracker.start_fit(trainer)
            internals.after_hook(trainer, "on_train_start", functools.partial(self._start_training, trainer))
            if not self.val_names:
                self._skip_validation(trainer, is_set_up=True)

    def _start_training(self, trainer: Trainer) -> None:
        self._check_model(trainer)
        self._tracker.start_training(trainer)

    def _check_model(self, trainer: Trainer) -> None:
        """Probe the model once in each run of a Trainer, before its first step of any kind."""
        if self._is_model_checked:
            return
        self._is_model_checked, model, hooks = True, trainer.lightning_module, []
        if self.feed.options.batch_format == "hf":
            internals.call_like_a_step(trainer, functools.partial(check_model, model, self.feed))
            hooks = fit_targets_to_prompt_tuning(model)
        elif any(source.has_trees for source in self.feed.sources):
            hooks = guard_against_unmasked_trees(model)
        for hook in hooks:
            patches.on_end(trainer, hook.remove)

    def _skip_validation(self, trainer: Trainer, is_set_up: bool) -> None:
        if type(self).val_dataloader is LMDataModule.val_dataloader:
            internals.hide_val_dataloader(trainer, is_set_up)


def _convert_all_but(carried: set[str], convert: Callable[[Any], Any], batch: Any) -> Any:
    """Under true half precision, Lightning would cast the carried floats too."""
    kept = {name: batch[name] for name in carried & batch.keys()} if isinstance(batch, dict) else {}
    return convert(batch) | kept if kept else convert(batch)


def _all_gather(trainer: Trainer, numbers: list[int]) -> list[list[int]]:
    return trainer.strategy.all_gather(torch.tensor(numbers, device=trainer.strategy.root_device)).tolist()
