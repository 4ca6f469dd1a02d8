"""The check that the batches which train are those that the run counts, whatever stands between loader and model."""

import contextlib
from collections import deque
from collections.abc import Generator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.integrations.lightning import internals

_WHY = "so tokens_seen and checkpoints would be wrong, and a resume would repeat or skip rows."


class BatchCheck:
    """Compares the batches that one loop has handed to a Trainer in an epoch with those that the Trainer has begun."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._handed_out = trainer, internals.counters(trainer).batches
        self._uses_dataloader_iter = internals.uses_dataloader_iter(trainer)
        self._waiting: deque[Any] = deque()
        """The inputs of the latest batches handed out. There are several where a wrapper fetches ahead."""

    def handing_out(self, batches: Generator[Any, None, bool]) -> Generator[Any, None, bool]:
        """Yield the same batches and return the same result, while noting each batch."""
        with contextlib.closing(batches):
            while True:
                try:
                    batch = next(batches)
                except StopIteration as end:
                    return bool(end.value)
                if self._uses_dataloader_iter and self._handed_out != internals.counters(self._trainer).batches:
                    raise _not_one_batch()
                self._waiting.append(_input_ids(batch))
                self._handed_out += 1
                yield batch

    def begin(self, batch: Any) -> None:
        """Raise unless the batch that is about to train is the one whose turn it is."""
        ahead = self._handed_out - internals.counters(self._trainer).batches
        while len(self._waiting) > max(0, ahead):
            self._waiting.popleft()
        if self._uses_dataloader_iter:
            if ahead:
                raise _not_one_batch()
        elif ahead != 1:
            found = _input_ids(batch)
            if ahead < 1 or not (isinstance(found, torch.Tensor) and found.cpu().equal(self._waiting[0])):
                raise uncounted_batches()


def _not_one_batch() -> ConfigError:
    return ConfigError(
        f"training_step must take exactly one batch from dataloader_iter, and does not, {_WHY} "
        "For larger steps, use accumulate_grad_batches."
    )


def uncounted_batches() -> ConfigError:
    return ConfigError(
        f"The Trainer's batches are not those that the DataModule's loader is handing out, {_WHY} A wrapper around "
        "train_dataloader() must have a __len__, loop over the loader anew in each epoch, and pass on every batch once "
        "and in order. To change batches, override on_before_batch_transfer."
    )


def _input_ids(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("input_ids")
    return batch[0] if isinstance(batch, tuple | list) else None
