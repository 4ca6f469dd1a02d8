"""Where a run stands, and how batches move it on."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Cursor:
    step: int = 0
    """Optimizer steps so far, as loggers number them."""
    batches: int = 0
    """Batches so far, on one rank."""
    epoch: int = 0
    """The Trainer's epoch."""
    lap: int = 0
    """Which order the epoch takes. It falls behind `epoch` when the data restarts."""
    position: int = 0
    """Rows consumed in this epoch, on all ranks."""
    consumed: int = 0
    """Rows consumed in all epochs: the position in a mix's stream."""
    tokens: int = 0
    """The positions in those rows, padding included. Phases go by this, which holds through a change of `seq_len`."""

    def next_epoch(self) -> "Cursor":
        return replace(self, epoch=self.epoch + 1, lap=self.lap + 1, position=0)


START = Cursor()


@dataclass(frozen=True)
class Batching:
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
    """The batches that the epoch's first step lacks. A loop with no Trainer counts its steps from where it resumed."""

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.ranks

    def index(self, position: int) -> int:
        """The batch index at `position`. Counted back from the epoch's end, so it fits any earlier batch size."""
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
