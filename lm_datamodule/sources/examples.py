"""What the sources of examples share: those are fitted to rows."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import DataError
from lm_datamodule.cache.entry import Arrays, Writer
from lm_datamodule.cache.store import Cache, CannotWrite
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.split_tokens import SplitTokens
from lm_datamodule.corpus.splits import SPLITS, Split, SplitFractions, chosen_documents, spans_of_chosen
from lm_datamodule.corpus.token_file import TokenFile
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.options import Options
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.rows.example_plan import ExamplePlan
from lm_datamodule.rows.example_planner import plan_examples
from lm_datamodule.rows.examples import Examples
from lm_datamodule.rows.fitting import Fitting, Overlong
from lm_datamodule.rows.pairs import PairRows
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.opened import OpenSource, OpenSplit
from lm_datamodule.sources.tables import TableSource


@dataclass(frozen=True, repr=False, kw_only=True)
class ExampleSource(TableSource):
    """A source that makes an example of each row of a table, and pads or packs those."""

    has_loss_masks = True

    overlong: Overlong = "truncate"
    """What happens to an example of more than `seq_len + 1` tokens."""
    pack: bool = False
    """Put several examples in a row."""

    @property
    def _needs_tables(self) -> bool:
        return True

    def _open_examples(
        self,
        encoded: Mapping[Split, Encoded],
        context: OpenContext,
        pad_id: int,
        identity: dict[str, Any],
        trains_on_all: bool = False,
    ) -> OpenSource:
        fractions = self._fractions(context, encoded)
        splits = {}
        for split in (split for split in SPLITS if split in fractions.splits or split in encoded):
            seq_len = context.options.seq_len_of(context.use_of(split))
            fitting = Fitting(seq_len, self.overlong, trains_on_all, self.pack, self.is_paired)
            if split in fractions.splits:
                splits[split] = self._open_split(encoded["train"], fractions, split, context, pad_id, fitting)
            else:  # with nothing held out, all its documents are in the "train" part of its own files
                splits[split] = self._open_split(encoded[split], SplitFractions(), "train", context, pad_id, fitting)
        self._warn_of_flaws({context.use_of(split): opened for split, opened in splits.items()}, context.options)
        train = splits["train"]
        fitted = {
            "pack": self.pack,
            "overlong": self.overlong if train.truncated or train.dropped > train.unanswered else None,
        }
        common = {"pad_token": pad_id, "targets": train.rows.usage().targets, "checksum": encoded["train"].checksum}
        identity = {**identity, **fitted, **common, **fractions.identity}
        return OpenSource(splits, identity, may_overlap_itself=not self._split_rule(context).goes_by_keys)

    def _read_again(self, opened: OpenSplit, columns: Columns) -> Iterator[Table]:
        """The rows of a split, as its files have them."""
        assert isinstance(opened.collection, Encoded)
        index = opened.collection.index
        documents = opened.documents(index)
        firsts = documents[index["opens_row"][documents]] if "opens_row" in index else documents
        return opened.collection.tables(columns, firsts)

    def _warn_of_flaws(self, splits: Mapping[Split, OpenSplit], options: Options) -> None:
        """Each warning starts with the first file of the splits that it is about."""

        def files(concerned: list[OpenSplit]) -> str:
            return ", ".join(dict.fromkeys(opened.collection.contents[0][0] for opened in concerned))

        if unfit := [opened for opened in splits.values() if opened.truncated or opened.dropped > opened.unanswered]:
            counts = "; ".join(
                f"{split}: {s.truncated:,} truncated, {s.dropped - s.unanswered:,} dropped"
                for split, s in splits.items()
            )
            lengths = f"seq_len={options.seq_len}"
            lengths += f" or eval_seq_len={options.eval_seq_len}" if options.eval_seq_len else ""
            warnings.warn(
                f"{files(unfit)}: some examples do not fit {lengths} ({counts}). A larger seq_len keeps more.",
                stacklevel=2,
            )
        if unanswered := [opened for opened in splits.values() if opened.unanswered]:
            count = sum(opened.unanswered for opened in unanswered)
            warnings.warn(
                f"{files(unanswered)}: {count:,} rows are dropped, since nothing in them has loss. "
                "Check that each has a reply with loss, and that the sides of a pair differ.",
                stacklevel=2,
            )
        if empty := [opened for opened in splits.values() if opened.empty_answers]:
            count = sum(opened.empty_answers for opened in empty)
            warnings.warn(
                f"{files(empty)}: {count:,} answers are empty, which teaches a model to end at once.", stacklevel=2
            )

    def _open_split(
        self,
        encoded: Encoded,
        fractions: SplitFractions,
        split: Split,
        context: OpenContext,
        pad_id: int,
        fitting: Fitting,
    ) -> OpenSplit:
        seq_len, size, rule = fitting.seq_len, encoded.corpus.size, self._split_rule(context)

        def compute() -> Iterator[Arrays]:
            index = encoded.index
            chosen = _chosen(index, rule.hashes(encoded, fractions), fractions, split)
            spans = spans_of_chosen(index["starts"], size, chosen)
            yield {"split_starts": spans["starts"], "split_edges": spans["edges"]}
            yield from plan_examples(index, encoded.corpus, chosen, fitting)

        key = [encoded.key, rule, fractions, split, list(fitting)]
        plan = ExamplePlan(context.cache.derive("plan", key, compute, keep=self.pack or encoded.is_large))
        if self.overlong == "error" and plan.first_overlong:
            document, length = plan.first_overlong
            what = "pair" if self.is_paired and self.pack else "example"
            option = "seq_len" if seq_len == context.options.seq_len else "eval_seq_len"
            raise DataError(
                f"{encoded.place(document)}: this {what} has {length:,} tokens, and {option}={seq_len} takes "
                f'{seq_len + 1:,}. Raise {option}, or set overlong to "cut" or "drop".'
            )
        tokens = SplitTokens(
            encoded.corpus,
            {"starts": np.array(plan.arrays["split_starts"]), "edges": np.array(plan.arrays["split_edges"])},
        )
        rows = Examples(encoded.corpus, plan, seq_len, pad_id, context.keeps_documents_apart)
        if self.pack and rows.count:
            rows = _laid_out(rows, context.cache, [*key, pad_id])
        return OpenSplit(PairRows(rows, self.lines_per_row) if self.is_paired else rows, encoded, tokens, *plan.flaws)


def _chosen(index: Arrays, hashes: Array, fractions: SplitFractions, split: Split) -> Array:
    """Whether each document is in the split. The examples of one row of a table stay together, and count as one."""
    span_counts = index["span_counts"]
    firsts = np.flatnonzero(index["opens_row"]) if "opens_row" in index else slice(None)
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
