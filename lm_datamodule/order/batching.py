"""A point in a run, and the arithmetic of moving it on by batches of one shape."""

from dataclasses import dataclass, replace

from lm_datamodule.base.arrays import ceil_div
from lm_datamodule.order.balance import Cost


@dataclass(frozen=True)
class Cursor:
    """A point in a run, between two batches. Checkpoints store it as it is."""

    step: int = 0
    """Optimizer steps so far, as loggers number them."""
    batches: int = 0
    """Batches so far, on one rank."""
    epoch: int = 0
    """The Trainer's epoch."""
    index: int = 0
    """The next batch's number within that epoch."""
    lap: int = 0
    """The number of a single source's pass. It equals `epoch`, unless the data has restarted or was skipped."""
    position: int = 0
    """Rows consumed in this epoch, on all ranks. Under `max_tokens` it runs on into later passes."""
    consumed: int = 0
    """Rows consumed in all epochs. A Mix's order goes by this, where a single source's goes by `lap` and `position`."""
    tokens: int = 0
    """`seq_len` for each of those rows that was not skipped, padding included. Phases go by this."""
    last_skip: int = -1
    """The step at which rows were last skipped."""

    def next_epoch(self) -> "Cursor":
        return replace(self, epoch=self.epoch + 1, index=0, lap=self.lap + 1, position=0)


START = Cursor()


@dataclass(frozen=True)
class Batching:
    """How rows become batches, optimizer steps and epochs. Checkpoints store it as it is."""

    batch_size: int
    ranks: int
    seq_len: int
    """The `seq_len` of a whole row."""
    epoch_batches: int
    accumulate: int = 1
    overfit: bool = False
    """Every epoch repeats the first."""
    step_offset: int = 0
    """Shifts the edges of steps: they are where `index + step_offset` is a multiple of `accumulate`.

    It is 0 under Lightning. Other loops count their steps from where they resumed, which may be any batch.
    """
    parts: int = 1
    """A phase with a shorter `seq_len` hands out each row as so many parts. `batch_size` then counts parts."""
    balance: Cost | None = None
    """The cost by which each step's rows are dealt to ranks and batches. None means that they are taken in order."""

    @property
    def global_batch(self) -> int:
        """The whole rows in one batch of all ranks together."""
        return self.batch_size * self.ranks // self.parts

    def place_in_step(self, index: int) -> int:
        """Return how many batches of its optimizer step come before the batch with this number in its epoch."""
        return (index + self.step_offset) % self.accumulate

    def advance(self, cursor: Cursor, batches: int) -> Cursor:
        """Return the cursor `batches` later. At the end of an epoch, that is the start of the next."""
        epochs, index = divmod(cursor.index + batches, self.epoch_batches)
        return Cursor(
            step=cursor.step + self._steps_in(cursor.index + batches) - self._steps_in(cursor.index),
            batches=cursor.batches + batches,
            epoch=cursor.epoch + epochs,
            index=index,
            lap=cursor.lap + epochs,
            position=index * self.global_batch if epochs else cursor.position + batches * self.global_batch,
            consumed=cursor.consumed + batches * self.global_batch,
            tokens=cursor.tokens + batches * self.global_batch * self.seq_len,
            last_skip=cursor.last_skip,
        )

    def batches_until(self, cursor: Cursor, step: int) -> int:
        """Return the batches between `cursor` and the first batch of optimizer step `step`."""
        steps_from_epoch_start = self._steps_in(cursor.index) + step - cursor.step
        epochs, steps = divmod(steps_from_epoch_start, self._steps_in(self.epoch_batches))
        index = max(0, steps * self.accumulate - self.step_offset)
        return max(0, epochs * self.epoch_batches + index - cursor.index)

    def batches_to_reach(self, cursor: Cursor, tokens: int) -> int:
        """Return the batches between `cursor` and the first optimizer step that starts at or after so many tokens."""
        batches = ceil_div(tokens - cursor.tokens, self.global_batch * self.seq_len)
        rest_of_step = (self.accumulate - self.place_in_step(cursor.index + batches)) % self.accumulate
        return batches + rest_of_step

    def _steps_in(self, batches: int) -> int:
        """Return the optimizer steps in so many batches from an epoch's start. An epoch's last batch always steps."""
        epochs, rest = divmod(batches, self.epoch_batches)
        per_epoch = ceil_div(self.epoch_batches + self.step_offset, self.accumulate)
        return epochs * per_epoch + (rest + self.step_offset) // self.accumulate
