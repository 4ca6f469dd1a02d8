"""Block requests in, batches out. A loader is given plain values, and knows nothing of trainers or checkpoints."""

import itertools
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from lm_datamodule.base.after_fork import after_fork
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.memory import keep_freed_memory
from lm_datamodule.corpus.splits import Split
from lm_datamodule.loading.batches import BatchSpec, batches_of
from lm_datamodule.loading.blocks import BlockRequest, Gatherer
from lm_datamodule.loading.eval_order import EvalOrder
from lm_datamodule.loading.evaluation import EvalPlan
from lm_datamodule.loading.example_table import ExampleTable
from lm_datamodule.loading.rank_topology import RankTopology
from lm_datamodule.loading.schedule_slice import ScheduleSlice
from lm_datamodule.loading.training import block_requests
from lm_datamodule.loading.workers import BLOCKS_AHEAD, Workers
from lm_datamodule.order.counter import BatchCounter
from lm_datamodule.rows.block import Rows
from lm_datamodule.sources.open_data import OpenData

BLOCK_TOKENS = 1 << 21
_LARGE_BATCH_TOKENS = 1 << 14


class Loader:
    """What the loaders of training and evaluation share. Its workers stay from one loop to the next."""

    def __init__(self, data: OpenData, split: Split, rows: Mapping[int, Rows], batch_size: int) -> None:
        """`rows` go by the number of parts that each is divided into."""
        self.batch_size, self._row_tokens = batch_size, data.row_tokens_in(split)
        is_streamed = split == "train" and data.source.is_streamed
        self._eval_set: str | None = None
        self.data, self._rows = data, rows
        self._examples = ExampleTable(data, split) if data.source.finds_examples(data.options) else None
        # A thread gains only where both sides make few and long calls. Elsewhere they would queue for the GIL.
        self._prefers_thread = batch_size * self._row_tokens >= _LARGE_BATCH_TOKENS and not data.has_masks
        # A stream is bound by encoding, so workers would gain nothing. The thread does the waiting for it.
        self._prefers_thread |= is_streamed
        self._worker_count = 0 if is_streamed else data.options.num_workers
        self._gatherer = Gatherer(self._rows, self._prefers_thread)
        self._idle: Workers | None = None
        self._started: weakref.WeakSet[Workers] = weakref.WeakSet()
        keep_freed_memory()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None, "_started": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _started=weakref.WeakSet())

    def close(self) -> None:
        """End the worker processes. The next loop starts new ones."""
        for workers in self._started:
            workers.close()
        self._idle = None
        self._started.clear()

    def _block_batches(self, batch_size: int, parts: int = 1) -> int:
        tokens = BLOCK_TOKENS
        if self.data.has_masks:  # masks take room too, and so do positions and document numbers
            tokens //= 4 if self.data.context.keeps_documents_apart else 2
        if self._worker_count:  # their buffers are shared memory, of which containers have little
            tokens //= 2
        else:
            if self._prefers_thread:  # each short call on that thread costs a wait for the GIL
                tokens *= 2
            if len(self.data.members) > 1:  # each is gathered on its own, and its calls should stay long
                tokens *= 2
        return max(1, tokens * parts // (batch_size * self._row_tokens))

    def _hand_out(
        self, requests: Iterator[BlockRequest], size: int, rank_topology: RankTopology, counter: BatchCounter
    ) -> Generator[Any, None, bool]:
        """The requested batches. Returns False if it stopped early, because the counter went stale."""
        after_fork(counter, _mark_stale)
        for batch in itertools.chain.from_iterable(self._batches_by_block(requests, size, self._spec(rank_topology))):
            counter.batches += 1
            yield batch
            if counter.is_stale:
                return False
        return True

    def _spec(self, rank_topology: RankTopology) -> BatchSpec:
        options = self.data.options
        pin = (
            rank_topology.is_on_cuda if options.pin_memory is None else options.pin_memory and torch.cuda.is_available()
        )
        source = self.data.source
        return BatchSpec(
            options.batch_format,
            self.data.context.is_padded,
            options.trim_padding,
            pin,
            self._eval_set,
            source.group_size,
            source.counts_examples(options),
            self._examples,
            source.numbers_examples(options),
            has_trees=self.data.context.has_trees,
        )

    def _batches_by_block(
        self, requests: Iterator[BlockRequest], size: int, spec: BatchSpec
    ) -> Generator[Iterator[Any]]:
        # The idle workers are taken and not shared, since a second loop over this loader may run inside the first.
        workers, self._idle, count = self._idle, None, self._worker_count
        if count and (workers is None or workers.is_inherited):
            workers = Workers(self._rows, count)
        if workers is not None:
            self._started.add(workers)
        try:
            for request, block in (workers or self._gatherer).blocks(requests):
                yield batches_of(request, block, size, spec)
        except Exception:
            self.close()
            raise
        finally:
            if workers in self._started:
                self._idle = workers


class TrainLoader(Loader):
    """Hands out one rank's training batches."""

    def __init__(self, data: OpenData, batch_size: int) -> None:
        rows = {shape.parts: data.divided_rows(shape.parts) for shape in data.options.shapes}
        super().__init__(data, "train", rows, batch_size)

    def batches(
        self, schedule_slices: Sequence[ScheduleSlice], rank_topology: RankTopology, counter: BatchCounter
    ) -> Generator[Any, None, bool]:
        """Yield the batches of these slices until `counter` goes stale. Return whether they were all given."""
        blocks_ahead = 3 + BLOCKS_AHEAD * self._worker_count
        for schedule_slice in schedule_slices:
            size, parts = schedule_slice.batching.batch_size, schedule_slice.batching.parts
            block_batches = self._block_batches(size, parts)
            requests = block_requests(
                schedule_slice, self._rows[parts], rank_topology.rank, block_batches, blocks_ahead
            )
            if not (yield from self._hand_out(requests, size, rank_topology, counter)):
                return False
        return True


class EvalLoader(Loader):
    """Hands out one rank's batches of a held-out split or of an evaluation set."""

    def __init__(self, run_data: OpenData, name: str, batch_size: int, predicting: bool) -> None:
        """`batch_size` is that of training."""
        data, split = run_data.split_called(name)
        if data.context.use_of(split) != "train":
            batch_size = data.options.eval_batch_size(batch_size)
        elif data.source.is_streamed:
            raise ConfigError(
                "A stream's training rows have no end, so they cannot each be read once. Leave out stream."
            )
        super().__init__(data, split, {1: data.rows(split)}, batch_size)
        self._name, self._predicting, self._eval_set = name, predicting, None if data is run_data else name
        self.order = (EvalOrder.unshuffled if predicting else EvalOrder.mixed)(data, split)
        self.count = self.order.count

    def plan(self, ranks: int) -> EvalPlan:
        divides_rows = not (self._predicting or self.data.source.finds_examples(self.data.options))
        return EvalPlan(self._name, self.order, self._rows[1], self.batch_size, ranks, self._predicting, divides_rows)

    def batches(self, rank_topology: RankTopology) -> Iterator[Any]:
        plan, done = self.plan(rank_topology.ranks), 0
        while done < plan.length:  # more than once only after a fork
            counter = BatchCounter(done)
            requests = plan.requests(rank_topology.rank, self._block_batches(self.batch_size), done)
            yield from self._hand_out(requests, self.batch_size, rank_topology, counter)
            done = counter.batches


def _mark_stale(counter: BatchCounter) -> None:
    """A forked child has neither its parent's threads nor its workers, so a loop under way must begin again there."""
    counter.is_stale = True
