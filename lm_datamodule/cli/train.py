"""`lm-datamodule train`: fit the small GPT."""

import argparse
import dataclasses
import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer, seed_everything

from lm_datamodule.base.errors import ConfigError, DataError, ResumeError, printable
from lm_datamodule.base.validation import check_names
from lm_datamodule.cli.compose import compose
from lm_datamodule.cli.gpt import GPT, Model
from lm_datamodule.integrations.lightning.datamodule import LMDataModule
from lm_datamodule.resume.state import state_in
from lm_datamodule.rows.block import IGNORE

_STEPS, _SAMPLE_TOKENS, _PROMPT_TOKENS = 1200, 200, 8
_LABELS = {"loss": "validation loss", "bits_per_byte": "bits per byte"}


def run_train(arguments: argparse.Namespace) -> None:
    config = compose(arguments)
    data = LMDataModule(**config["data"])
    if data.options.batch_format != "dict":
        raise ConfigError('The built-in GPT takes "dict" batches. Add data.batch_format=dict.')
    if data.feed.needs_its_own_loss:
        raise ConfigError("The built-in GPT has no loss for pairs. To train on them, start from examples/dpo.py.")
    checkpoint = None if config["ckpt_path"] is None else str(config["ckpt_path"])
    if checkpoint is not None:
        state_in(checkpoint)  # raises before any work is done, if the file is no checkpoint of ours
    check_names(config["model"], (field.name for field in dataclasses.fields(Model)), "model")
    check_names(config["trainer"], inspect.signature(Trainer).parameters, "trainer")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    seed_everything(data.options.seed % 2**32, verbose=False)
    positions = max(data.seq_len, data.options.seq_len_of("val"))
    model = GPT(data.vocab_size, positions, data.metrics(), **config["model"])
    trainer = _make_trainer(config["trainer"], data)
    before = {} if checkpoint else _validate(trainer, model, data)
    try:
        trainer.fit(model, data, ckpt_path=checkpoint)
    except (ConfigError, DataError, ResumeError):
        raise
    except (MisconfigurationException, ValueError) as error:  # Lightning checks some arguments only now
        raise ConfigError(f"trainer: {error}") from None
    after = _validate(trainer, model, data)
    if trainer.is_global_zero:
        print()
        _print_metrics(before, after, data)
        print(f"sample:\n{printable(_sample(model, data))}")


def _make_trainer(options: dict[str, Any], data: LMDataModule) -> Trainer:
    if options.get("callbacks") or not isinstance(options.get("logger"), bool | None):
        raise ConfigError("trainer.logger is true or false here, and there are no callbacks. For more, write a script.")
    if options.get("max_steps", -1) is None:
        ending = {"max_steps": -1, "max_epochs": 1} if data.options.max_tokens else {"max_steps": _STEPS}
        options = options | ending
    try:
        return Trainer(**options)
    except (MisconfigurationException, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"trainer: {error}") from None


def _print_metrics(before: Mapping[str, float], after: Mapping[str, float], data: LMDataModule) -> None:
    for key, value in after.items():
        # A key is "val_MEASURE", "val_MEASURE/SOURCE" or "val_EVAL_SET/MEASURE".
        source, _, measure = key.removeprefix("val_").rpartition("/")
        if source not in data.feed.eval_sets:
            measure, _, source = key.removeprefix("val_").partition("/")
        if measure in _LABELS:
            label = _LABELS[measure] + (f" of {source}" if source else "")
            print(printable(f"{label}: {value:.3f}") + (f" (before training: {before[key]:.3f})" if before else ""))


def _validate(trainer: Trainer, model: GPT, data: LMDataModule) -> Mapping[str, float]:
    """Return the validation metrics, which are empty where there is no validation data."""
    results = trainer.validate(model, data, verbose=False) if data.val_names else []
    return results[0] if results else {}


def _sample(model: GPT, data: LMDataModule) -> str:
    """Have the model continue the start of a row: its question, or its first few tokens."""
    data.feed.start_over()  # the run may have come to its end
    data.setup("fit", rank=0, world_size=1)
    loaders = data.val_dataloader() or data.train_dataloader()
    batch: dict[str, Any] = next(iter(loaders[0] if isinstance(loaders, list) else loaders))
    data.teardown()
    first_target = int(torch.nonzero(batch["targets"][0] != IGNORE)[0])
    prompt = batch["input_ids"][0, : first_target + 1 if first_target else _PROMPT_TOKENS].tolist()
    try:
        return data.decode(model.generate(prompt, _SAMPLE_TOKENS, data.eos_id))
    except ConfigError:  # token files with no tokenizer
        return " ".join(map(str, model.generate(prompt, _SAMPLE_TOKENS // 4, None)))
