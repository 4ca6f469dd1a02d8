"""What the sources of examples share: those are fitted to rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.cache.entry import Arrays, Writer
from lm_datamodule.cache.store import Cache, CannotWrite
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.split_tokens import SplitTokens
from lm_datamodule.corpus.splits import SPLITS, Split, SplitFractions, chosen_documents, spans_of_chosen
from lm_datamodule.corpus.token_file import TokenFile
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.encoder import ExampleEncoder, Prompt
from lm_datamodule.options import Options
from lm_datamodule.reading.picker import RecordRules
from lm_datamodule.reading.unread import folded
from lm_datamodule.rows.block import BATCH_KEYS
from lm_datamodule.rows.example_plan import ExamplePlan
from lm_datamodule.rows.example_planner import plan_examples
from lm_datamodule.rows.examples import Examples
from lm_datamodule.rows.fitting import Fitting, Flaws, Overlong
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.example_warnings import warn_of_fields, warn_of_flaws
from lm_datamodule.sources.opened import OpenSource, OpenSplit
from lm_datamodule.sources.tables import TableSource


@dataclass(frozen=True, repr=False, kw_only=True)
class ExampleSource(TableSource):
    """A source that makes an example of each row of a table, and pads or packs those."""

    has_examples = True

    overlong: Overlong = "truncate"
    """What happens to an example of more than `seq_len + 1` tokens."""
    pack: bool = False
    """Put several examples in a row."""
    carry: Sequence[str] | None = field(default=None, hash=False)
    """Columns that travel to the batch under their own names. Even `[]` adds the keys for examples."""
    keep_end: bool = False
    """An example's last token is an input too, with no target."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if taken := sorted(BATCH_KEYS.intersection(self.carry or ())):
            raise ConfigError(f'carry names "{taken[0]}", which is a key of batches. Rename it with a transform.')
        if self.share_prefixes and not self.pack:
            raise ConfigError("share_prefixes puts examples in one row, so it needs pack=True.")

    def fingerprint(self) -> dict[str, Any]:
        return (
            super().fingerprint()
            | self._changed("keep_end")
            | ({"share_prefixes": True} if self.share_prefixes else {})
        )

    def open(self, context: OpenContext) -> OpenSource:
        encoder = self._encoder(context)
        encoded, selection = self._encode(encoder, context)
        fractions, splits = self._fractions(context, encoded), {}
        for split in SPLITS:
            fitting = self._fitting(context, split)
            if split in fractions.splits:
                splits[split] = self._open_split(encoded["train"], fractions, split, context, fitting)
            elif split in encoded:  # with nothing held out, all its documents are in the "train" part of its own files
                splits[split] = self._open_split(encoded[split], SplitFractions(), "train", context, fitting)
        warn_of_flaws({context.use_of(split): opened for split, opened in splits.items()}, context.options)
        warn_of_fields(list(encoded.values()))
        fingerprint = encoder.fingerprint | self._fingerprint_of_rows(splits["train"], context) | fractions.fingerprint
        may_overlap_itself = not self._split_rule(context).goes_by_keys
        opened = OpenSource(splits, fingerprint, may_overlap_itself=may_overlap_itself)
        return self._with_notes(opened, selection)

    def prompts(self, opened: OpenSplit, context: OpenContext) -> Iterator[Prompt]:
        """The prompts are made of the split's records, which are read again from their files."""
        assert isinstance(opened.indexed_corpus, Encoded)
        encoder: Any = self._encoder(context)
        firsts = opened.record_starts(opened.indexed_corpus.index)
        return encoder.prompts(opened.indexed_corpus.tables(encoder.columns, firsts))  # type: ignore[no-any-return]

    def _encoder(self, context: OpenContext) -> ExampleEncoder:
        """Return what turns records into examples. It is all that a new kind of source has to define."""
        raise NotImplementedError

    @property
    def _trains_on_all(self) -> bool:
        """Whether every token is a target, whatever spans the encoder gives."""
        return False

    @property
    def _needs_tables(self) -> bool:
        return True

    @property
    def _ignored(self) -> list[str] | None:
        """The fields that the user has dropped on purpose. None turns the rule of `reading.unread` off."""
        return None

    @property
    def _rules(self) -> RecordRules:
        rules = dataclasses.replace(super()._rules, carry=tuple(self.carried_columns or ()))
        if self._ignored is None:
            return rules
        used = [*(rules.filters.columns if rules.filters else ()), *filter(None, [self.split_by]), *rules.carry]
        names = [*self._ignored, *used, *(name.partition(".")[0] for name in used)]
        return dataclasses.replace(rules, ignored=tuple(sorted(set(map(folded, names)))))

    def _fitting(self, context: OpenContext, split: Split) -> Fitting:
        seq_len, keeps_groups = context.options.seq_len_of(context.use_of(split)), self.finds_examples(context.options)
        how = self.overlong, self._trains_on_all, self.pack, self.sides
        return Fitting(seq_len, *how, keeps_groups, self.keep_end, self.share_prefixes)

    def _fingerprint_of_rows(self, train: OpenSplit, context: OpenContext) -> dict[str, Any]:
        assert isinstance(train.indexed_corpus, Encoded)
        fingerprint = {
            "pack": self.pack,
            "overlong": self.overlong if train.truncated or train.dropped > train.unanswered else None,
            "pad_token": self.vocabulary(context).pad_id or 0,
            "targets": train.rows.usage().targets,
            "checksum": train.indexed_corpus.checksum,
        }
        # carry and loss_unit change the rows only where they hold the examples of a divided chat together.
        if (
            self.sides == 1
            and self.numbers_examples(context.options)
            and train.indexed_corpus.documents > self.sides * train.indexed_corpus.records_read
        ):
            fingerprint["whole chats in a row"] = True
        return fingerprint

    def _open_split(
        self, encoded: Encoded, fractions: SplitFractions, split: Split, context: OpenContext, fitting: Fitting
    ) -> OpenSplit:
        size, rule, pad_id = encoded.corpus.size, self._split_rule(context), self.vocabulary(context).pad_id or 0

        def compute() -> Iterator[Arrays]:
            index = encoded.index
            chosen = _chosen(index, rule.hashes(encoded, fractions), fractions, split)
            spans = spans_of_chosen(index["starts"], size, chosen)
            yield {"split_starts": spans["starts"], "split_edges": spans["edges"]}
            yield from plan_examples(index, encoded.corpus, chosen, fitting)

        key = [encoded.key, rule, fractions, split, list(fitting), Flaws._fields]
        plan = ExamplePlan(context.cache.derive("plan", key, compute, keep=self.pack or encoded.is_large))
        _refuse_what_does_not_fit(plan, encoded, fitting, context.options)
        spans = {"starts": np.array(plan.arrays["split_starts"]), "edges": np.array(plan.arrays["split_edges"])}
        counts_groups = self.counts_examples(context.options)
        rows = Examples(encoded.corpus, plan, fitting, pad_id, context.keeps_documents_apart, counts_groups)
        if self.pack and rows.count:
            rows = _laid_out(rows, context.cache, [*key, pad_id])
        return OpenSplit(rows, encoded, SplitTokens(encoded.corpus, spans), *plan.flaws)


def _refuse_what_does_not_fit(plan: ExamplePlan, encoded: Encoded, fitting: Fitting, options: Options) -> None:
    option = "seq_len" if fitting.seq_len == options.seq_len else "eval_seq_len"
    if fitting.overlong == "error" and plan.first_overlong:
        document, length = plan.first_overlong
        what = "pair" if fitting.sides > 1 and fitting.packs else "example"
        raise DataError(
            f"{encoded.place(document)}: this {what} has {length:,} tokens, and {option}={fitting.seq_len} takes "
            f'{fitting.seq_len + fitting.unused_tokens:,}. Raise {option}, or set overlong to "cut" or "drop".'
        )
    if plan.widest_scattered:
        document, width = plan.widest_scattered
        needs = ["pack=True"] * (not fitting.packs) + [f"{option}={width} or more"] * (width > fitting.seq_len)
        subject = "a side of this pair, and" if fitting.sides > 1 else "this chat, and with carry or loss_unit"
        other = 'train_on="last"' if fitting.sides > 1 else 'history="kept" or train_on="last"'
        raise DataError(
            f"{encoded.place(document)}: the template divides {subject} its parts must share a row. "
            f"Set {' and '.join(needs)}, or set {other}."
        )


def _chosen(index: Arrays, hashes: Array, fractions: SplitFractions, split: Split) -> Array:
    """Whether each document is in the split. The examples of one row of a table stay together, and count as one."""
    span_counts = index["span_counts"]
    firsts = np.flatnonzero(index["opens_record"]) if "opens_record" in index else slice(None)
    chosen = chosen_documents(hashes[firsts], fractions, split, lambda held: bool(span_counts[firsts][held].any()))
    return chosen if isinstance(firsts, slice) else chosen.repeat(np.diff(firsts, append=len(hashes)))


def _laid_out(rows: Examples, cache: Cache, key: Any) -> Examples:
    def write(writer: Writer) -> dict[str, Any]:
        for numbers in np.array_split(np.arange(rows.count), min(rows.count, 1 + rows.count * rows.seq_len // 2**20)):
            writer.append(tokens=rows.tokens(numbers).ravel())
        return {"kind": "packed rows"}

    try:
        entry = cache.build(cache.key("packed rows", key), write)
    except CannotWrite:
        return rows
    return dataclasses.replace(rows, laid_out=Corpus([TokenFile.cached("packed rows", entry)], rows.corpus.id_limit))
