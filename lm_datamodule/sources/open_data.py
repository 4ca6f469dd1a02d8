"""A source with all its members opened."""

from collections.abc import Sequence

from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.hashing import order_key
from lm_datamodule.corpus.splits import Split
from lm_datamodule.order.batching import START, Batching, Cursor
from lm_datamodule.order.schedule import Change, Schedule
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.rows.block import Rows
from lm_datamodule.sources.checks import refuse_leaks, shortage, warn_of_unequal_splits
from lm_datamodule.sources.context import OpenContext, OpenSplit
from lm_datamodule.sources.vocabulary import Vocabulary


class OpenData:
    """Each member's rows in each split, and the order that training takes them in. It never changes."""

    def __init__(self, context: OpenContext) -> None:
        self.context, self.source, self.options = context, context.source, context.options
        if len(self.source.members) > 1:  # otherwise the tokenizer loads later, while the files are being read
            _ = self.vocabulary  # this refuses members that do not share one, before anything is encoded
        self.members = {name: member.open(context) for name, member in self.source.members.items()}
        refuse_leaks(self.source, self.members)
        warn_of_unequal_splits(self.source, self.members)
        self.sizes = {name: member.train.rows.count for name, member in self.members.items()}
        self.epoch_rows = self.source.rows_per_epoch(self.sizes)
        self.shuffles = {name: self._shuffle(name) for name in self.members}

    @property
    def vocabulary(self) -> Vocabulary:
        return self.context.vocabulary

    @property
    def has_masks(self) -> bool:
        """Whether rows can hold padding, masked targets or several documents that are kept apart."""
        return self.context.keeps_documents_apart or self.source.is_padded

    @property
    def row_tokens(self) -> int:
        """The positions that a row takes in a batch."""
        return self.options.seq_len * self.source.lines_per_row

    def has(self, split: Split) -> bool:
        return any(split in member.splits for member in self.members.values())

    def splits(self, split: Split) -> list[OpenSplit]:
        """That split of each member that has rows in it."""
        found = (member.splits.get(split) for member in self.members.values())
        return [opened for opened in found if opened is not None and opened.rows.count]

    def rows(self, split: Split) -> Rows:
        members = self.members.values()
        return self.source.joined_rows([own.splits[split].rows if split in own.splits else None for own in members])

    def epoch_batches(self, global_batch: int, accumulate: int) -> int:
        if self.source.is_mix:  # its epoch can end on a whole optimizer step, and leave no row out
            return max(1, self.epoch_rows // (global_batch * accumulate)) * accumulate
        return self.epoch_rows // global_batch

    def batching(self, batch_size: int, ranks: int, accumulate: int) -> Batching:
        """For whole epochs. Raises if there is not one batch."""
        batches = self.epoch_batches(batch_size * ranks, accumulate)
        if not batches:
            (member,) = self.members.values()
            raise ConfigError(shortage(member.train, self.options, batch_size, ranks))
        batching = Batching(batch_size, ranks, self.row_tokens, self.epoch_rows, batches, accumulate)
        return batching.with_epochs_of(batches, self.epoch_rows)

    def schedule(self, cursor: Cursor = START, past: Sequence[Change] = (), restarted: Sequence[str] = ()) -> Schedule:
        """See `Source.schedule`."""
        for name, member in self.members.items() if self.source.is_mix else ():
            if not self.sizes[name] and self.source.trains_on(name):
                raise DataError(
                    f'Mix source "{name}": {shortage(member.train, self.options, 1, 1)} Or give it the weight 0.'
                )
        return self.source.schedule(self.shuffles, self.row_tokens, cursor, past, restarted)

    def _shuffle(self, name: str) -> Shuffle:
        key = order_key(self.options.seed, self.source.stored_name(name)) if self.options.shuffle else None
        return Shuffle(self.sizes[name], key, self.members[name].train.locality)
