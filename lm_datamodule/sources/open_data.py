"""A source with all its members opened."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lm_datamodule.base.errors import ConfigError, brief, suggest
from lm_datamodule.base.garbage import rare_collections
from lm_datamodule.base.hashing import order_key
from lm_datamodule.corpus.splits import SPLITS, Split
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.order.balance import Cost
from lm_datamodule.order.groups import GroupShuffle
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.rows.block import Rows
from lm_datamodule.rows.grouped import divided
from lm_datamodule.rows.masked import MaskedRows
from lm_datamodule.rows.mixed import Mixed
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.conventions import Conventions
from lm_datamodule.sources.eval_sets import naming, set_contexts
from lm_datamodule.sources.held_out import HeldOut
from lm_datamodule.sources.leaks import refuse_leaks, warn_of_unequal_splits
from lm_datamodule.sources.opened import OpenSplit
from lm_datamodule.sources.overlap import MOST_MASKED, Overlap, masks_in_words, warn_of_masks
from lm_datamodule.sources.source import Source
from lm_datamodule.sources.vocabulary import Vocabulary


class _Evaluated(NamedTuple):
    """A split that is evaluated. See `HeldOut` for the fields."""

    opened: OpenSplit
    source: Source
    description: str
    member: str | None
    is_share: bool


class OpenData:
    """Each member's rows in each split, and the order that training takes them in. It never changes."""

    def __init__(self, context: OpenContext, conventions: Mapping[str, Conventions]) -> None:
        """`conventions` has those of each member."""
        context = dataclasses.replace(context, hashed_sizes=[])
        self.context, self.source, self.options = context, context.source, context.options
        self.conventions = dict(conventions)
        if len(self.source.members) > 1:  # otherwise the tokenizer loads later, while the files are being read
            _ = self.vocabulary  # this refuses members that do not share one, before anything is encoded
        contexts, self.eval_sets = set_contexts(context), dict[str, OpenData]()
        with rare_collections():
            self.members = {name: member.open(self.context_of(name)) for name, member in self.source.members.items()}
        for name, set_context in contexts.items():
            with naming(name):
                members = set_context.source.members.items()
                self.eval_sets[name] = OpenData(set_context, {key: m.conventions(set_context) for key, m in members})
        self.held_out: list[HeldOut] = []
        """The evaluated splits whose documents are masked in training."""
        self._overlaps: dict[str, Overlap] = {}
        self._is_masked = False
        if not self.options.allow_overlap:
            self._keep_out_of_training()
        self.sizes = {name: member.train.rows.count for name, member in self.members.items()}

    def _evaluated(self) -> Iterator[_Evaluated]:
        for name, member in self.members.items():
            for split in (split for split in member.splits if split != "train"):
                description = self.source.about(name, f"{{}} is {split} data")
                is_share = bool(member.fingerprint.get(f"{split}_fraction"))
                yield _Evaluated(member.splits[split], self.source.members[name], description, name, is_share)
        for name, data in self.eval_sets.items():
            ((backend, source),) = data.source.members.items()
            yield _Evaluated(
                data.members[backend].train, source, f'{{}} is in the evaluation set "{name}"', None, False
            )

    def _keep_out_of_training(self) -> None:
        named_files = []
        for opened, source, description, name, is_share in self._evaluated():
            if not source.has_split_keys:
                named_files += [] if is_share else [(description, opened.indexed_corpus)]
            elif opened.tokens.size and isinstance(opened.indexed_corpus, Encoded):
                self.held_out.append(HeldOut(opened, opened.indexed_corpus, description, name, is_share))
        keyless = {
            name: self.members[name] for name, source in self.source.members.items() if not source.has_split_keys
        }
        refuse_leaks(self.source, keyless, named_files)
        warn_of_unequal_splits(self.source, keyless)
        trained = (name for name in self.members if name not in keyless and self.source.trains_on(name))
        if statements := list(filter(None, map(self._mask, trained))):
            warn_of_masks(statements)

    def _mask(self, name: str) -> str | None:
        """Mask what a member has in common with the held-out splits, and say how much that is."""
        member = self.members[name]
        splits = [held for held in self.held_out if member.may_overlap_itself or not held.is_share_of(name)]
        if not splits:
            return None
        self._overlaps[name] = overlap = Overlap(self.source, name, splits, self.context.cache)
        if member.train.groups is not None:  # each group is masked as it is read
            member.train.groups.mask(overlap)
            self._is_masked = True
            return None
        if not (masked := overlap.masked(member.train)).documents:
            return None
        if masked.share > MOST_MASKED:
            raise overlap.too_much(member.train)
        notes, self._is_masked = [*member.notes, masked.note], True
        self.members[name] = dataclasses.replace(member, splits={**member.splits, "train": masked.split}, notes=notes)
        return self.source.about(name, masks_in_words(masked))

    def may_train_on(self, name: str, held: HeldOut) -> bool:
        """Whether a member would train on some of this split, but for masks. Of a stream, that cannot be ruled out."""
        if name not in self._overlaps or not any(held is split for split in self._overlaps[name].splits):
            return False
        train = self.members[name].train
        if not isinstance(train.rows, MaskedRows):
            return train.groups is not None
        overlap = dataclasses.replace(self._overlaps[name], splits=[held])
        return bool(overlap.masked(dataclasses.replace(train, rows=train.rows.rows)).documents)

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
        return self.context.keeps_documents_apart or self.context.is_padded or self._is_masked

    @property
    def batch_cost(self) -> Cost:
        """What `balance` evens out."""
        return "length" if self.options.trim_padding and not self.context.keeps_documents_apart else "attention"

    @property
    def row_tokens(self) -> int:
        """The positions that a row takes in a batch."""
        return self.row_tokens_in("train")

    def row_tokens_in(self, split: Split) -> int:
        return self.options.seq_len_of(self.context.use_of(split)) * self.source.lines_per_row

    @property
    def val_names(self) -> list[str]:
        """What validation reads: the run's own split, if it has one, and then each evaluation set."""
        return ["val"] * self.has("val") + list(self.eval_sets)

    def split_called(self, name: str) -> tuple["OpenData", Split]:
        """What holds the rows of a split or of an evaluation set, and which split they are there."""
        if name in self.eval_sets:
            return self.eval_sets[name], "train"
        if (split := next((split for split in SPLITS if split == name), None)) is None:
            raise ConfigError(f"There is no split called {brief(name)}. {suggest(name, [*SPLITS, *self.eval_sets])}")
        if not self.has(split):
            fix = f"Give the source a {split}_path, or with a data set a {split}_split."
            fix += "" if split == "test" and self.source.is_streamed else f" Or set {split}_fraction above 0."
            raise ConfigError(f"There is no {split} split. {fix}")
        return self, split

    def divided_rows(self, parts: int) -> Rows:
        """The training rows, each as so many shorter ones. Only windows can be divided: other members have none."""
        trains = [member.train.rows for member in self.members.values()]
        return self._joined([divided(rows, parts) for rows in trains])

    def divided_sizes(self, parts: int) -> dict[str, int]:
        """How many of `divided_rows` each member has."""
        rows = {name: divided(member.train.rows, parts) for name, member in self.members.items()}
        return {name: 0 if found is None else found.count for name, found in rows.items()}

    def has(self, split: Split) -> bool:
        return any(split in member.splits for member in self.members.values())

    def splits(self, split: Split) -> list[OpenSplit]:
        """Return that split of each member that has rows in it."""
        found = (member.splits.get(split) for member in self.members.values())
        return [opened for opened in found if opened is not None and opened.rows.count]

    def rows(self, split: Split) -> Rows:
        found = (member.splits.get(split) for member in self.members.values())
        return self._joined([None if opened is None else opened.rows for opened in found])

    def _joined(self, rows: Sequence[Rows | None]) -> Rows:
        """Number the members' rows one member after the other. A member that has none is None."""
        return Mixed(rows) if self.source.is_mix or rows[0] is None else rows[0]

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
