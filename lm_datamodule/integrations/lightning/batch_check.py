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
    """The batches that one loop has handed to a Trainer in one epoch, against those that the Trainer has begun."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._next = trainer, internals.counters(trainer).batches
        self._takes_its_own = internals.takes_its_own_batches(trainer)
        self._waiting: deque[Any] = deque()
        """The latest batches, up to number `_next` of the run. There are several where a wrapper fetches ahead."""

    def handing_out(self, batches: Generator[Any, None, bool]) -> Generator[Any, None, bool]:
        """The same batches, and the same result."""
        with contextlib.closing(batches):
            while True:
                try:
                    batch = next(batches)
                except StopIteration as end:
                    return bool(end.value)
                if self._takes_its_own and self._next != internals.counters(self._trainer).batches:
                    raise _not_one_batch()
                self._waiting.append(_inputs(batch))
                self._next += 1
                yield batch

    def begin(self, batch: Any) -> None:
        """Raise unless the batch that is about to train is the one whose turn it is."""
        ahead = self._next - internals.counters(self._trainer).batches
        while len(self._waiting) > max(0, ahead):
            self._waiting.popleft()
        if self._takes_its_own:
            if ahead:
                raise _not_one_batch()
        elif ahead != 1:
            found = _inputs(batch)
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


def _inputs(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("input_ids")
    return batch[0] if isinstance(batch, tuple | list) else None
