"""A source with all its members opened."""

import dataclasses
import math
from collections.abc import Mapping

from lm_datamodule.base.garbage import rare_collections
from lm_datamodule.base.hashing import order_key
from lm_datamodule.corpus.splits import Split
from lm_datamodule.order.groups import GroupShuffle
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.rows.block import Rows
from lm_datamodule.rows.grouped import divided
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.conventions import Conventions
from lm_datamodule.sources.leaks import refuse_leaks, warn_of_unequal_splits
from lm_datamodule.sources.opened import OpenSplit
from lm_datamodule.sources.vocabulary import Vocabulary


class OpenData:
    """Each member's rows in each split, and the order that training takes them in. It never changes."""

    def __init__(self, context: OpenContext, conventions: Mapping[str, Conventions]) -> None:
        """`conventions` has those of each member."""
        context = dataclasses.replace(context, hashed_sizes=[])
        self.context, self.source, self.options = context, context.source, context.options
        self.conventions = dict(conventions)
        if len(self.source.members) > 1:  # otherwise the tokenizer loads later, while the files are being read
            _ = self.vocabulary  # this refuses members that do not share one, before anything is encoded
        with rare_collections():
            self.members = {name: member.open(self.context_of(name)) for name, member in self.source.members.items()}
        refuse_leaks(self.source, self.members)
        warn_of_unequal_splits(self.source, self.members)
        self.sizes = {name: member.train.rows.count for name, member in self.members.items()}

    def context_of(self, name: str) -> OpenContext:
        return dataclasses.replace(self.context, conventions=self.conventions[name])

    @property
    def epoch_rows(self) -> int:
        if self.source.is_streamed and self.options.max_tokens:  # then nothing need be encoded for an estimate
            return math.ceil(self.options.max_tokens / self.row_tokens)
        return self.source.rows_per_epoch({name: member.train.pass_rows for name, member in self.members.items()})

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

    def divided_rows(self, parts: int) -> Rows:
        """The training rows, each as so many shorter ones. Only windows can be divided: other members have none."""
        trains = [member.train.rows for member in self.members.values()]
        return self.source.joined_rows([divided(own, parts) for own in trains])

    def divided_sizes(self, parts: int) -> dict[str, int]:
        """How many of `divided_rows` each member has."""
        rows = {name: divided(member.train.rows, parts) for name, member in self.members.items()}
        return {name: 0 if own is None else own.count for name, own in rows.items()}

    def has(self, split: Split) -> bool:
        return any(split in member.splits for member in self.members.values())

    def splits(self, split: Split) -> list[OpenSplit]:
        """That split of each member that has rows in it."""
        found = (member.splits.get(split) for member in self.members.values())
        return [opened for opened in found if opened is not None and opened.rows.count]

    def rows(self, split: Split) -> Rows:
        members = self.members.values()
        return self.source.joined_rows([own.splits[split].rows if split in own.splits else None for own in members])

    def shuffles(self, order_names: Mapping[str, str] | None = None) -> dict[str, Shuffle]:
        """Each member's order. Its key is hashed from its stored name, or from what `order_names` has for that."""
        shuffles = {}
        for name, member in self.members.items():
            stored, train = self.source.stored_name(name), member.train
            key = (
                order_key(self.options.seed, (order_names or {}).get(stored, stored)) if self.options.shuffle else None
            )
            if train.groups is None:
                shuffles[name] = Shuffle(self.sizes[name], key, train.locality)
            else:
                shuffles[name] = GroupShuffle(self.sizes[name], key, locate=train.groups.locate)
        return shuffles
