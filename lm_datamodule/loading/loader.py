"""The iterables that the DataModule hands out. They are no DataLoaders, so Lightning adds no sampler to them."""

import itertools
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from lm_datamodule.base.errors import ResumeError
from lm_datamodule.base.memory import keep_freed_memory
from lm_datamodule.corpus.splits import Split
from lm_datamodule.loading.batches import BatchSpec, batches_of
from lm_datamodule.loading.blocks import BlockRequest, Gatherer
from lm_datamodule.loading.eval_order import EvalOrder
from lm_datamodule.loading.evaluation import EvalPlan
from lm_datamodule.loading.training import Epoch
from lm_datamodule.loading.workers import Workers
from lm_datamodule.order.batching import Batching
from lm_datamodule.sources.open_data import OpenData

BLOCK_TOKENS = 1 << 21
_LARGE_BATCH_TOKENS = 1 << 14
_NOT_HERE = (
    "The position in the data is saved by the DataModule, not by its loader, so this cannot resume. "
    "Pass the DataModule itself to Trainer.fit; in your own loop, use its state_dict and load_state_dict."
)


class Setting(Protocol):
    """What a loader reads when it is measured or iterated, and never before."""

    @property
    def batch_size(self) -> int: ...

    @property
    def trainer(self) -> Any: ...

    def _rank_and_size(self) -> tuple[int, int]: ...

    def _batching(self, batch_size: int) -> Batching: ...

    def _spec(self) -> BatchSpec: ...


class Loader:
    def __init__(self, data: OpenData, split: Split, setting: Setting) -> None:
        self._data, self._split, self._setting = data, split, setting
        self._rows = data.rows(split)
        # From memory, a thread gains only where both sides make few and long calls. Elsewhere they queue for the GIL.
        is_large = setting.batch_size * data.options.seq_len >= _LARGE_BATCH_TOKENS
        self._prefers_thread = is_large and not data.has_masks
        self._gatherer = Gatherer(self._rows, self._prefers_thread)
        keep_freed_memory()
        self.batch_size = setting.batch_size
        self._idle: Workers | None = None
        self._started: weakref.WeakSet[Workers] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None, "_started": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _started=weakref.WeakSet())

    def close(self) -> None:
        """End the worker processes. Iterating again starts new ones."""
        for workers in self._started:
            workers.close()
        self._idle = None
        self._started.clear()

    @property
    def _block_batches(self) -> int:
        context, tokens = self._data.context, BLOCK_TOKENS
        if self._data.has_masks:  # masks take four times the room of the tokens
            tokens //= 2
        if context.options.num_workers:  # their buffers are shared memory, of which containers have little
            tokens //= 2
        else:
            if self._prefers_thread:  # each short call on that thread costs a wait for the GIL
                tokens *= 2
            if len(self._data.members) > 1:  # each source is gathered on its own, so calls stay long
                tokens *= 2
        return max(1, tokens // (self.batch_size * context.options.seq_len))

    def _blocks(self, requests: Iterator[BlockRequest]) -> Generator[Iterator[Any]]:
        """The batches of each block."""
        spec, count = self._setting._spec(), self._data.options.num_workers
        # Taken, not shared: a second loop over this loader may run inside the first.
        workers, self._idle = self._idle, None
        if count and (workers is None or workers.is_inherited):
            workers = Workers(self._rows, count)
        if workers is not None:
            self._started.add(workers)
        try:
            for request, block in (workers or self._gatherer).blocks(requests):
                yield batches_of(request, block, self.batch_size, spec)
        except Exception:
            self.close()
            raise
        finally:
            if workers in self._started:
                self._idle = workers


class BatchCounter:
    """Counts the batches that a loop was handed."""

    def __init__(self) -> None:
        self.batches = 0
        self.is_stale = False
        """The loop must start again from where it stands: something has moved the position, or the process forked."""
        _counters.add(self)


def _after_fork() -> None:
    """A child has neither its parent's threads nor its workers, so what they had under way is of no use to it."""
    for counter in _counters:
        counter.is_stale = True


_counters: weakref.WeakSet[BatchCounter] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class TrainLoader(Loader):
    def __init__(self, data: OpenData, setting: Setting, begin: Callable[[int], tuple[Epoch, BatchCounter]]) -> None:
        super().__init__(data, "train", setting)
        self._begin = begin

    @property
    def dataset(self) -> range:
        """The positions in an epoch. Lightning's Tuner reads its length."""
        return range(self._data.epoch_rows)

    def __len__(self) -> int:
        """The whole epoch, also after a resume."""
        return self._setting._batching(self.batch_size).epoch_batches

    def __iter__(self) -> Iterator[Any]:
        # A generator, so nothing happens before the first next(): Lightning makes iterators that it never uses.
        epoch, counter = self._begin(self.batch_size)
        rank, blocks_ahead = self._setting._rank_and_size()[0], 3 + 2 * self._data.options.num_workers
        number = epoch.cursor.epoch
        while epoch.cursor.epoch <= number:
            requests = epoch.requests(self._rows, rank, self._block_batches, blocks_ahead)
            for batch in itertools.chain.from_iterable(self._blocks(requests)):
                counter.batches += 1
                yield batch
                if counter.is_stale:
                    break
            else:
                return
            epoch, counter = self._begin(self.batch_size)

    def state_dict(self) -> dict[str, Any]:
        """Empty: the state is the DataModule's. Lightning warns on resume unless a loader has both methods."""
        if self._setting.trainer is None:
            warnings.warn(_NOT_HERE, stacklevel=2)
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._setting.trainer is None:
            raise ResumeError(_NOT_HERE)


class EvalLoader(Loader):
    def __init__(self, data: OpenData, split: Split, setting: Setting, predicting: bool = False) -> None:
        super().__init__(data, split, setting)
        self._predicting = predicting
        self._order = (EvalOrder.unshuffled if predicting else EvalOrder.mixed)(data, split)

    @property
    def dataset(self) -> range:
        """The positions in the split. Lightning's XLA strategy reads this of every loader."""
        return range(self._order.count)

    def __len__(self) -> int:
        return self._plan().steps

    def __iter__(self) -> Iterator[Any]:
        plan, rank, counter = self._plan(), self._setting._rank_and_size()[0], BatchCounter()
        while counter.batches < plan.steps:
            counter.is_stale = False
            for batch in itertools.chain.from_iterable(
                self._blocks(plan.requests(rank, self._block_batches, counter.batches))
            ):
                counter.batches += 1
                yield batch
                if counter.is_stale:
                    break

    def _plan(self) -> EvalPlan:
        ranks = self._setting._rank_and_size()[1]
        plan = EvalPlan(self._split, self._order, self._rows, self.batch_size, ranks, self._predicting)
        plan.check()
        return plan
