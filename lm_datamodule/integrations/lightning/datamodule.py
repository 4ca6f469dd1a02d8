"""Lightning's hooks."""

import copy
import dataclasses
import functools
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lm_datamodule import config
from lm_datamodule.base.errors import ConfigError, DataError, ResumeError
from lm_datamodule.corpus.splits import Split
from lm_datamodule.integrations.isolation import check_isolation
from lm_datamodule.integrations.lightning import internals
from lm_datamodule.integrations.lightning.tracker import Progress
from lm_datamodule.integrations.metrics import LossMetrics
from lm_datamodule.loading.batches import BatchSpec
from lm_datamodule.loading.loader import BatchCounter, EvalLoader, Loader, TrainLoader
from lm_datamodule.loading.training import Epoch
from lm_datamodule.options import BatchFormat, OnChange, Options
from lm_datamodule.order.batching import Batching
from lm_datamodule.reports.summary import Summary, summarise
from lm_datamodule.reports.trace import TracedRow, trace_step
from lm_datamodule.resume.agreement import check_agreement
from lm_datamodule.resume.identity import vocabulary_change
from lm_datamodule.resume.state import current_state
from lm_datamodule.sources.backends import source_from
from lm_datamodule.sources.context import Codec, OpenContext, Vocabulary, run_here
from lm_datamodule.sources.open_data import OpenData
from lm_datamodule.sources.source import Source


class LMDataModule(LightningDataModule):
    """Batches for language-model training that depend only on the data, the config and a position.

    `source` is a Text, Chars, Shards, QA, Chat or Mix, or a mapping with `backend` and the same options.
    The other options are described in `lm_datamodule.options.Options`.
    """

    def __init__(
        self,
        source: dict[str, Any] | Source,
        *,
        seq_len: int = Options.seq_len,
        batch_size: int = Options.batch_size,
        tokenizer: Any = Options.tokenizer,
        eos_token: str | None = Options.eos_token,
        stride: int | None = Options.stride,
        eval_stride: int | None = Options.eval_stride,
        eval_tokens: int | None = Options.eval_tokens,
        val_fraction: float = Options.val_fraction,
        test_fraction: float = Options.test_fraction,
        shuffle: bool = Options.shuffle,
        seed: int = Options.seed,
        num_workers: int = Options.num_workers,
        pin_memory: bool | None = Options.pin_memory,
        batch_format: BatchFormat = Options.batch_format,
        isolate_documents: bool = Options.isolate_documents,
        trim_padding: bool = Options.trim_padding,
        on_change: OnChange = Options.on_change,
        cache_dir: str | os.PathLike[str] | None = Options.cache_dir,
        cache_limit: int | str | None = Options.cache_limit,
        **misspelt: Any,
    ) -> None:
        arguments = locals()
        self.options = Options(
            **{field.name: arguments[field.name] for field in dataclasses.fields(Options)}, **misspelt
        )
        self.source = source_from(source if isinstance(source, Source) else config.as_mapping(source, resolve=True))
        self.source.check_options(self.options)
        self._trainers: list[Trainer | None] = []
        super().__init__()
        self._set_hparams({"source": self.source.as_hparams(), **self.options.as_hparams()})
        self._log_hyperparams = False  # Lightning refuses to log a name that the model's hparams also have
        self._context = OpenContext(self.source, self.options)
        self._opened: OpenData | None = None
        self._progress: Progress | None = None
        self._loaded: Mapping[str, Any] | None = None
        """A state that came before it was known whether training or evaluation would follow."""
        self._ranks_agree = False
        self._placement: tuple[int, int] | None = None
        self._accumulate = 1
        self._is_model_checked = False
        self._due_schedulers: dict[str, int] = {}
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()

    @classmethod
    def from_config(cls, config_or_path: Any, overrides: Iterable[str] = ()) -> Self:
        """From a YAML file or a mapping, with overrides in Hydra's grammar, such as "source.path=train.jsonl"."""
        return cls(**config.arguments(config_or_path, overrides))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())

    def __str__(self) -> str:
        """Lightning's own would open and measure every split."""
        return f"{type(self).__name__}({self.source!r}, seq_len={self.seq_len}, batch_size={self.batch_size})"

    # What users read

    @property
    def seq_len(self) -> int:
        return self.options.seq_len

    @property
    def batch_size(self) -> int:
        return self.options.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        if internals.is_fitting(self.trainer):  # the Tuner doubles it until it is past the data
            value = min(value, max(1, self._data.epoch_rows // self._rank_and_size()[1]))
        self.options = dataclasses.replace(self.options, batch_size=value)

    @property
    def hparams(self) -> Any:
        hparams = super().hparams
        if "batch_size" in hparams and hasattr(self, "options"):  # the Tuner writes to both, and reads this one
            hparams["batch_size"] = self.batch_size
        return hparams

    @property
    def vocab_size(self) -> int:
        """The largest id, plus 1."""
        return self._known(self._vocabulary.size, "vocab_size")

    @property
    def eos_id(self) -> int | None:
        """None where the vocabulary has no EOS, as with Chars."""
        eos_id = self._vocabulary.eos_id
        return eos_id if self._vocabulary.codec is not None else self._known(eos_id, "eos_id")

    @property
    def pad_id(self) -> int:
        pad_id = self._vocabulary.pad_id
        return pad_id or 0 if self._vocabulary.codec is not None else self._known(pad_id, "vocab_size")

    @property
    def source_names(self) -> list[str]:
        """What `source_ids` index."""
        return list(self.source.members)

    @property
    def epoch(self) -> int:
        """The epoch that the next training batch belongs to."""
        return self._training.cursor().epoch

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone: no BOS or EOS, and what spells a special token stays text."""
        return self._codec.encode(text)

    def decode(self, ids: Iterable[int] | torch.Tensor) -> str:
        """Masked targets (-100) are passed over."""
        codec, kept = self._codec, [int(i) for i in (ids.tolist() if isinstance(ids, torch.Tensor) else ids) if i >= 0]
        if max(kept, default=0) >= self.vocab_size:
            raise DataError(
                f"Id {max(kept)} is outside the vocabulary (0 to {self.vocab_size - 1:,}), so it has no text."
            )
        return codec.decode(kept)

    def prompt(self, question: str | Mapping[str, Any], source: str | None = None) -> list[int]:
        """The ids that training puts before an answer. In a Mix with several QA sources, name one."""
        members = self.source.members
        found = [member for name, member in members.items() if member.has_prompts and source in (None, name)]
        if len(found) != 1:
            raise ConfigError(f"prompt() needs one QA source and finds {len(found)}. In a Mix, name it with source=.")
        return found[0].prompt(question, self._context)

    def metrics(self, prefix: str = "") -> LossMetrics:
        """A torchmetrics Metric of loss, perplexity and bits per byte, and of each source's in a Mix."""
        names = [] if self.options.batch_format == "tuple" else self.source.names_in_batches
        return LossMetrics(names, self._vocabulary.token_bytes(), prefix)

    def summary(self, ranks: int | None = None) -> Summary:
        """The sizes and shares of each source and split. Print it for a table."""
        return summarise(self._data, self.batch_size, ranks or self._rank_and_size()[1], self._accumulation())

    def trace(self, step: int, checkpoint: Any = None, ranks: int | None = None) -> list[TracedRow]:
        """The rows of optimizer step `step` on all ranks, and where they came from. Steps count from 0.

        `checkpoint` is a path, a loaded checkpoint or a `state_dict()`. Without one, this traces the module's own run,
        or else a new run on `ranks` ranks.
        """
        if checkpoint is None and self.trainer is not None and not (ranks or self.state_dict().get("segments")):
            raise ConfigError(
                "The Trainer has taken no batch in this process. Pass checkpoint=, or ranks= for a new run."
            )
        return trace_step(
            self._data,
            self.state_dict() if checkpoint is None else checkpoint,
            step,
            self._batching(self.batch_size, ranks),
        )

    def export(self, folder: str | os.PathLike[str], **options: Any) -> list[str]:
        """Write the tokens of each split as shards: see `lm_datamodule.reports.export.export_shards`."""
        from lm_datamodule.reports.export import export_shards

        return export_shards(self._data, folder, **options)

    # Lightning's hooks

    @property
    def trainer(self) -> Trainer | None:
        """The latest, unless that has finished inside an earlier one's run."""
        return next(filter(internals.is_running, reversed(self._trainers)), self._trainers[-1])

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._trainers = [*filter(internals.is_running, self._trainers), trainer]
        if not self.source.may_validate(self.options.val_fraction):
            self._skip_validation(is_set_up=False)

    def prepare_data(self, ray_address: str | None = None) -> None:
        """Encode what the cache lacks: here, or on the Ray cluster at `ray_address` ("auto" or host:port)."""
        if ray_address is not None:
            from lm_datamodule.encoding.ray_runner import ray_runner

            with ray_runner(ray_address) as self._context.runner:
                try:
                    _ = self._data
                finally:
                    self._context.runner = run_here
        _ = self._data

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
        if accumulate is not None:
            if type(accumulate) is not int or accumulate < 1:
                raise ConfigError(f"accumulate={accumulate!r} must be a whole number of batches, 1 or more.")
            self._accumulate = accumulate
        if rank is not None or world_size is not None:
            if rank is None or world_size is None or not 0 <= rank < world_size:
                raise ConfigError(f"rank={rank} and world_size={world_size}: give both, with 0 <= rank < world_size.")
            self._placement = (rank, world_size)
        data, trainer = self._data, self._running
        if trainer is not None:
            internals.log_batch_size_as_float(trainer)
            self._is_model_checked = False
            for loop in ("validation", "test", "predict"):
                internals.after_hook(trainer, f"on_{loop}_start", self._check_model)
        if trainer is not None and trainer.world_size > 1 and not self._ranks_agree:
            strategy = trainer.strategy
            check_agreement(
                data,
                self.batch_size,
                self._accumulation(),
                lambda own: strategy.all_gather(torch.tensor(own, device=strategy.root_device)).tolist(),
            )
            self._ranks_agree = True
        if stage != "fit":
            if self._loaded is not None:
                self._check_vocabulary(self._loaded)
            return
        if trainer is not None and self._progress is not None and not self._progress.is_waiting:
            goes_on = self._progress.follows(trainer) and (trainer.ckpt_path is None or trainer.global_step > 0)
            self._progress = self._progress if goes_on else None
        _ = self._training
        if trainer is not None:
            internals.after_hook(trainer, "on_train_start", self._start_training)
            internals.after_hook(trainer, "on_train_batch_start", self._start_batch)
        if trainer is not None and not data.has("val"):
            self._skip_validation(is_set_up=True)

    def teardown(self, stage: str | None = None) -> None:
        for loader in self._loaders:
            if stage in (None, "fit") or isinstance(loader, EvalLoader):  # evaluation may run inside a training loop
                loader.close()
        if stage is not None and self.trainer is not None:
            internals.remove_hooks(self.trainer)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def train_dataloader(self) -> TrainLoader:
        self._loaders.add(loader := TrainLoader(self._data, self, self._begin))
        return loader

    def val_dataloader(self) -> EvalLoader | list[Any]:
        """With no validation split there is nothing to iterate, and `fit` skips validation."""
        is_asked_for = self._running is not None and self._running.state.fn == TrainerFn.VALIDATING
        return self._eval_loader("val") if self._data.has("val") or is_asked_for else []

    def test_dataloader(self) -> EvalLoader:
        return self._eval_loader("test")

    def predict_dataloader(self) -> EvalLoader:
        return self._eval_loader("test" if self._data.has("test") else "val", predicting=True)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return copy.deepcopy(dict(self._loaded))
        if self._running is not None and self._progress is None:  # only evaluation so far
            return {}
        return self._training.run.state(self._training.cursor(whole_steps=True), self._vocabulary)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = current_state(state_dict)
        trainer = self._running
        if trainer is not None and not internals.is_fitting(trainer):
            self._check_vocabulary(state_dict)
        elif self._progress is None and trainer is None:
            self._loaded = copy.deepcopy(state_dict)
        else:
            restored = Progress(self._data, state_dict)
            if self._progress is not None:
                self._progress.retire()
            self._loaded, self._progress = None, restored
            if trainer is not None:
                cursor = self._progress.cursor()
                self._due_schedulers = internals.missed_schedulers(trainer, cursor)
                internals.rewrite_checkpoint(trainer, cursor, self._batching(self.batch_size).index(cursor.position))

    # The rest

    @property
    def _running(self) -> Trainer | None:
        return self.trainer if internals.is_running(self.trainer) else None

    @property
    def _data(self) -> OpenData:
        if self._opened is None:
            self._opened = OpenData(self._context)
        return self._opened

    @property
    def _training(self) -> Progress:
        if self._progress is None:
            self._progress, self._loaded = Progress(self._data, self._loaded), None
        return self._progress

    @property
    def _vocabulary(self) -> Vocabulary:
        return self._context.vocabulary

    @property
    def _codec(self) -> Codec:
        if self._vocabulary.codec is None:
            raise ConfigError("Token files do not say what their ids mean. Set tokenizer to encode or decode.")
        return self._vocabulary.codec

    def _start_training(self) -> None:
        self._check_model()
        if (trainer := self._running) is not None:
            internals.step_schedulers(trainer, self._due_schedulers)
            self._due_schedulers = {}
            internals.after_update(trainer, self._training.note_update)

    def _check_model(self) -> None:
        is_due = (
            self.options.batch_format == "hf" and self._context.keeps_documents_apart and not self._is_model_checked
        )
        if is_due and (trainer := self._running) is not None:
            self._is_model_checked = True
            check = functools.partial(check_isolation, trainer.lightning_module, self.batch_size)
            internals.call_like_a_step(trainer, check)

    def _start_batch(self, batch: Any, index: int) -> None:
        if (trainer := self._running) is not None:
            self._training.start_batch(trainer, batch)

    def _skip_validation(self, is_set_up: bool) -> None:
        if self._trainers[-1] is not None and type(self).val_dataloader is LMDataModule.val_dataloader:
            internals.hide_val_dataloader(self._trainers[-1], is_set_up)

    def _known(self, value: int | None, option: str) -> int:
        if value is None:
            raise ConfigError(f"Token files do not say what their vocabulary is. Set {option} on Shards, or tokenizer.")
        return value

    def _check_vocabulary(self, state: Mapping[str, Any]) -> None:
        if not self._vocabulary.agrees_with(**state["vocabulary"]):
            change = vocabulary_change(state["vocabulary"], self._vocabulary)
            raise ResumeError(
                f"The checkpoint cannot be evaluated on this data: {change}. Use the one it trained with."
            )

    def _rank_and_size(self) -> tuple[int, int]:
        """Of data parallelism: the ranks of one tensor-parallel replica share a data rank."""
        if self._running is not None:
            sampler = self._running.distributed_sampler_kwargs
            return (sampler["rank"], sampler["num_replicas"]) if sampler else (0, 1)
        if self._placement is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._placement or (0, 1)

    def _accumulation(self) -> int:
        return self._accumulate if self._running is None else self._running.accumulate_grad_batches

    def _batching(self, batch_size: int, ranks: int | None = None) -> Batching:
        return self._data.batching(batch_size, ranks or self._rank_and_size()[1], self._accumulation())

    def _spec(self) -> BatchSpec:
        options, trainer = self.options, self._running
        on_cuda = torch.cuda.is_initialized() if trainer is None else trainer.strategy.root_device.type == "cuda"
        pin = on_cuda if options.pin_memory is None else options.pin_memory and torch.cuda.is_available()
        return BatchSpec(options.batch_format, self.source.is_padded, options.trim_padding, pin)

    def _begin(self, batch_size: int) -> tuple[Epoch, BatchCounter]:
        return self._training.begin(self._running, self._batching(batch_size))

    def _eval_loader(self, split: Split, predicting: bool = False) -> EvalLoader:
        if not self._data.has(split):
            raise ConfigError(
                f"There is no {split} split. Set {split}_fraction above 0, or give the source a {split}_path."
            )
        self._loaders.add(loader := EvalLoader(self._data, split, self, predicting))
        return loader
