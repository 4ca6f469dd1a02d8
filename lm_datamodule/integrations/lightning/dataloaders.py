"""The iterables that the DataModule hands out.

They are no torch DataLoaders, so Lightning adds no sampler to them. They look up the ranks each time that they are
measured or iterated, so they may be made before there is a process group.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from lm_datamodule.base.errors import ResumeError
from lm_datamodule.feed import Feed
from lm_datamodule.integrations.lightning.tracker import Tracker
from lm_datamodule.loading.loader import EvalLoader
from lm_datamodule.loading.prompts import PromptLoader

L = TypeVar("L", EvalLoader, PromptLoader)

_NO_STATE_HERE = (
    "The position in the data is saved by the DataModule, not by its loader, so this cannot resume. "
    "Pass the DataModule itself to Trainer.fit; in your own loop, use its state_dict and load_state_dict."
)


class TrainDataLoader:
    """Each loop over it goes from where the run stands to the end of that epoch."""

    def __init__(self, feed: Feed, tracker: Tracker) -> None:
        self._feed, self._tracker, self._loader = feed, tracker, feed.train_loader()
        tracker.has_made_a_loader = True
        self.dataset = range(feed.data.epoch_rows)  # Lightning's Tuner reads its length

    @property
    def batch_size(self) -> int:
        """The DataModule's, which each new loop takes up. A phase may replace it."""
        return self._feed.batch_size

    def __len__(self) -> int:
        """The whole epoch under way, also after a resume."""
        return self._tracker.epoch_batches()

    def __iter__(self) -> Iterator[Any]:
        # A generator, so nothing happens before the first next(): Lightning makes iterators that it never uses.
        first_epoch, batch_size, check = None, self.batch_size, None
        while True:  # more than once where something else moves the run, such as a loaded state
            start, schedule_slices, counter = self._tracker.next_loop(batch_size)
            first_epoch = start.epoch if first_epoch is None else first_epoch
            if start.epoch > first_epoch:
                return
            if self._loader.data is not self._feed.data:  # a loaded state has other conventions
                self._loader.close()
                self._loader = self._feed.train_loader()
            batches = self._loader.batches(schedule_slices, self._tracker.rank_topology(), counter)
            if (check := check or self._tracker.claim_epoch()) is not None:
                batches = check.handing_out(batches)
            reached_the_end = yield from batches
            if reached_the_end:
                return

    def close(self) -> None:
        self._loader.close()

    def state_dict(self) -> dict[str, Any]:
        """Empty: the state is the DataModule's. Lightning warns on resume unless a loader has both methods."""
        if self._tracker.trainer is None:
            warnings.warn(_NO_STATE_HERE, stacklevel=2)
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._tracker.trainer is None:
            raise ResumeError(_NO_STATE_HERE)


class _HeldOutLoader(Generic[L]):
    """Holds a loader of the feed's, and makes it anew once a loaded state has given the feed other splits."""

    def __init__(self, feed: Feed, tracker: Tracker, make: Callable[[], L]) -> None:
        self._feed, self._tracker, self._data = feed, tracker, feed.eval_data
        self._make: Callable[[], L] = make
        self._latest: L = make()

    @property
    def _loader(self) -> L:
        if self._data is not self._feed.eval_data:
            self._data, self._latest = self._feed.eval_data, self._make()
        return self._latest

    @property
    def batch_size(self) -> int:
        return self._loader.batch_size

    @property
    def dataset(self) -> range:
        """Lightning's XLA strategy reads this of every loader."""
        return range(self._loader.count)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader.batches(self._tracker.rank_topology())


class EvalDataLoader(_HeldOutLoader[EvalLoader]):
    """Each loop over it gives this rank's part of a held-out split or of an evaluation set."""

    def __init__(self, feed: Feed, tracker: Tracker, name: str, predicting: bool = False) -> None:
        super().__init__(feed, tracker, partial(feed.eval_loader, name, predicting))

    def __len__(self) -> int:
        return self._loader.plan(self._tracker.rank_topology().ranks).length

    def close(self) -> None:
        self._latest.close()


class PromptDataLoader(_HeldOutLoader[PromptLoader]):
    """Each loop over it gives this rank's part of a split's prompts."""

    def __init__(self, feed: Feed, tracker: Tracker, name: str) -> None:
        super().__init__(feed, tracker, partial(feed.prompt_loader, name))

    def __len__(self) -> int:
        return len(self._loader.ranges(self._tracker.rank_topology()))
