import argparse
import inspect
import logging
import warnings
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer, seed_everything

from lm_datamodule.checking import check_names
from lm_datamodule.cli.compose import compose
from lm_datamodule.cli.gpt import GPT
from lm_datamodule.datamodule import LMDataModule
from lm_datamodule.errors import ConfigError, DataError, ResumeError, printable
from lm_datamodule.loading.state import state_in
from lm_datamodule.rows.block import IGNORE

_SAMPLE_TOKENS, _PROMPT_TOKENS = 200, 8


def run(arguments: argparse.Namespace) -> None:
    config = compose(arguments)
    data = LMDataModule(**config["data"])
    if data.options.batch_format != "dict":
        raise ConfigError('The built-in GPT takes "dict" batches. Add data.batch_format=dict.')
    checkpoint = config["ckpt_path"]
    if checkpoint is not None:
        state_in(checkpoint := str(checkpoint))
    check_names(config["trainer"], inspect.signature(Trainer).parameters, "trainer")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    seed_everything(data.options.seed % 2**32, verbose=False)
    model = GPT(data.vocab_size, data.seq_len, **config["model"])
    if config["trainer"].get("callbacks") or not isinstance(config["trainer"].get("logger"), bool | None):
        raise ConfigError("trainer.logger is true or false here, and there are no callbacks. For more, write a script.")
    try:
        trainer = Trainer(**config["trainer"])
    except (MisconfigurationException, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"trainer: {error}") from None
    before = None if checkpoint else _validation_loss(trainer, model, data)
    try:
        trainer.fit(model, data, ckpt_path=checkpoint)
    except (ConfigError, DataError, ResumeError):
        raise
    except (MisconfigurationException, ValueError) as error:  # Lightning checks some arguments only now
        raise ConfigError(f"trainer: {error}") from None
    after = _validation_loss(trainer, model, data)
    if trainer.is_global_zero:
        if after is not None:
            print(f"\nvalidation loss: {after:.3f}" + ("" if before is None else f" (before training: {before:.3f})"))
        print(f"sample:\n{printable(_sample(model, data))}")


def _validation_loss(trainer: Trainer, model: GPT, data: LMDataModule) -> float | None:
    if isinstance(data.val_dataloader(), list):
        return None
    results = trainer.validate(model, data, verbose=False)
    return results[0]["val_loss"] if results else None


def _sample(model: GPT, data: LMDataModule) -> str:
    """Goes on from the start of a row: from its question, or from its first few tokens."""
    data.setup("fit", rank=0, world_size=1)
    batch: dict[str, Any] = next(iter(data.val_dataloader() or data.train_dataloader()))
    data.teardown()
    first_target = int(torch.nonzero(batch["targets"][0] != IGNORE)[0])
    prompt = batch["input_ids"][0, : first_target + 1 if first_target else _PROMPT_TOKENS].tolist()
    try:
        return data.decode(model.generate(prompt, _SAMPLE_TOKENS, data.eos_id))
    except ConfigError:  # token files with no tokenizer
        return " ".join(map(str, model.generate(prompt, _SAMPLE_TOKENS // 4, None)))
