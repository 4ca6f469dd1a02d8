"""A point in a run, and the arithmetic of moving it on by batches."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Cursor:
    """A point in a run, between two batches. Checkpoints store it as it is."""

    step: int = 0
    """Optimizer steps so far, as loggers number them."""
    batches: int = 0
    """Batches so far, on one rank."""
    epoch: int = 0
    """The Trainer's epoch."""
    lap: int = 0
    """Which shuffle a single source's epoch takes. It equals `epoch`, unless the data has restarted."""
    position: int = 0
    """Rows consumed in this epoch, on all ranks."""
    consumed: int = 0
    """Rows consumed in all epochs. A Mix's order goes by this, where a single source's goes by `lap` and `position`."""
    tokens: int = 0
    """`seq_len` for each of those rows, padding included. Phases go by this, as a restart may change `seq_len`."""

    def next_epoch(self) -> "Cursor":
        return replace(self, epoch=self.epoch + 1, lap=self.lap + 1, position=0)


START = Cursor()


@dataclass(frozen=True)
class Batching:
    """How rows become batches, optimizer steps and epochs. Checkpoints store it as it is."""

    batch_size: int
    ranks: int
    seq_len: int
    epoch_rows: int
    epoch_batches: int
    """The batches that fit in an epoch, or fewer under `limit_train_batches`."""
    accumulate: int = 1
    overfit: bool = False
    """Every epoch repeats the first."""
    step_offset: int = 0
    """Shifts the edges of steps: they are where `index + step_offset` is a multiple of `accumulate`.

    It is 0 under Lightning. Other loops count their steps from where they resumed, which may be any batch.
    """

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.ranks

    def with_epochs_of(self, batches: int, data_rows: int) -> "Batching":
        """A Mix's epoch may be longer than its `data_rows`, so as to hold a whole step."""
        return replace(self, epoch_batches=batches, epoch_rows=max(data_rows, batches * self.global_batch))

    def batches_left(self, position: int) -> int:
        return self.epoch_batches - self.index(position)

    def index(self, position: int) -> int:
        """The number within its epoch of the batch that starts at `position`.

        It is counted back from the epoch's end, since the rows before it may have been taken in other batch sizes.
        """
        left = max(0, self.epoch_rows - position) // self.global_batch
        return min(self.epoch_batches, self.epoch_rows // self.global_batch - left)

    def place_in_step(self, position: int) -> int:
        """How many batches of a whole optimizer step come before the batch at `position`."""
        return (self.index(position) + self.step_offset) % self.accumulate

    def advance(self, cursor: Cursor, batches: int) -> Cursor:
        """The cursor `batches` later. At the end of an epoch, that is the start of the next."""
        first = self.index(cursor.position)
        epochs, index = divmod(first + batches, self.epoch_batches)
        return Cursor(
            step=cursor.step + self._steps(first + batches) - self._steps(first),
            batches=cursor.batches + batches,
            epoch=cursor.epoch + epochs,
            lap=cursor.lap + epochs,
            position=index * self.global_batch if epochs else cursor.position + batches * self.global_batch,
            consumed=cursor.consumed + batches * self.global_batch,
            tokens=cursor.tokens + batches * self.global_batch * self.seq_len,
        )

    def batches_until(self, cursor: Cursor, step: int) -> int:
        """The batches between `cursor` and the first batch of optimizer step `step`."""
        first = self.index(cursor.position)
        epochs, steps = divmod(self._steps(first) + step - cursor.step, self._steps(self.epoch_batches))
        return max(0, epochs * self.epoch_batches + max(0, steps * self.accumulate - self.step_offset) - first)

    def _steps(self, batches: int) -> int:
        """Optimizer steps in so many batches from an epoch's start. An epoch's last batch always steps."""
        epochs, rest = divmod(batches, self.epoch_batches)
        per_epoch = -(-(self.epoch_batches + self.step_offset) // self.accumulate)
        return epochs * per_epoch + (rest + self.step_offset) // self.accumulate
