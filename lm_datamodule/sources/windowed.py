"""How Text, Chars and Shards turn their corpora into splits of windows, or of packed documents."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xxhash

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.cache.store import Cache
from lm_datamodule.corpus.indexed_corpus import IndexedCorpus
from lm_datamodule.corpus.split_tokens import SplitTokens, spans_of
from lm_datamodule.corpus.splits import SPLITS, Split, SplitFractions, tail_spans
from lm_datamodule.options import Options
from lm_datamodule.rows.documents import PackedDocuments, plan_rows
from lm_datamodule.rows.windows import Boundaries, Windows
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.opened import OpenSource, OpenSplit


def tail_splits(
    indexed_corpus: IndexedCorpus, fractions: SplitFractions, fraction_counts_documents: bool
) -> dict[Split, Arrays]:
    """Hold out the tail. `fraction` counts tokens, unless documents are known and the last argument is true."""
    spans: dict[Split, Arrays] = {
        split: tail_spans(indexed_corpus.corpus.size, fractions, split) for split in fractions.splits
    }
    if fractions.keeps_all:
        return spans
    stop = int(spans["train"]["edges"][-1])
    if indexed_corpus.index is None and fractions.max_documents is not None:
        raise ConfigError("max_documents needs token files with an index of their documents. Use fraction.")
    if indexed_corpus.index is None or not fraction_counts_documents:
        stop, fractions = fractions.kept(stop, "tokens"), dataclasses.replace(fractions, fraction=1)
    if indexed_corpus.index is not None:
        starts = indexed_corpus.index["starts"]
        kept = fractions.kept(int(starts.searchsorted(stop)), "documents")
        stop = min(stop, int(starts[kept])) if kept < len(starts) else stop
    return spans | {"train": spans_of([0], [stop])}


@dataclass(frozen=True)
class RowCutter:
    """Cuts a split's tokens into windows, or packs its documents."""

    options: Options
    keeps_documents_apart: bool
    pad_id: int
    is_eval_set: bool
    packs: bool = False
    delimiters: Boundaries | None = None
    keeps_shards_apart: bool = False
    """A packed row that took documents from all over would need every remote shard at once."""

    @classmethod
    def of(cls, context: OpenContext, pad_id: int | None, **more: Any) -> Self:
        return cls(context.options, context.keeps_documents_apart, pad_id or 0, context.is_eval_set, **more)

    @property
    def fingerprint(self) -> dict[str, Any]:
        if self.packs:
            return {"pack": True, "pad_token": self.pad_id}
        options = self.options
        return {"stride": options.stride or options.seq_len, "isolate_documents": options.isolate_documents}

    def open(
        self,
        corpora: Mapping[Split, IndexedCorpus],
        spans: Mapping[Split, Arrays],
        fractions: SplitFractions,
        cache: Cache,
        fingerprint: Mapping[str, Any],
    ) -> OpenSource:
        """`spans` divide the training corpus into splits. Any other corpus is a whole split of its own."""
        splits = {}
        for split in (split for split in SPLITS if split in spans or split in corpora):
            indexed_corpus = corpora["train" if split in spans else split]
            split_spans = spans[split] if split in spans else spans_of([0], [indexed_corpus.corpus.size])
            splits[split] = self.split(indexed_corpus, SplitTokens(indexed_corpus.corpus, split_spans), split, cache)
        return OpenSource(splits, {**fingerprint, **self.fingerprint, **fractions.fingerprint})

    def split(self, indexed_corpus: IndexedCorpus, tokens: SplitTokens, split: Split, cache: Cache) -> OpenSplit:
        split = "val" if self.is_eval_set else split
        if not self.packs:
            return OpenSplit(self._windows(indexed_corpus, tokens, split), indexed_corpus, tokens)
        if indexed_corpus.index is None:
            raise ConfigError(
                "pack=True needs an index of the documents, such as Megatron's .idx, and "
                f"{indexed_corpus.contents[0][0]} has none. Use isolate_documents with eos_id or bos_id."
            )
        corpus, seq_len = indexed_corpus.corpus, self.options.seq_len_of(split)
        edges = corpus.edges if self.keeps_shards_apart else np.array([0, corpus.size])
        cuts = xxhash.xxh3_128_hexdigest(np.concatenate([tokens.spans["starts"], tokens.spans["edges"], edges]).data)
        compute = functools.partial(plan_rows, tokens, indexed_corpus.index["starts"], seq_len, edges)
        plan = cache.derive("packed documents", [indexed_corpus.key, cuts, len(edges), seq_len], compute)
        rows = PackedDocuments(corpus, plan, seq_len, self.pad_id, split != "train")
        lone = int(plan["lone_tokens"][0])
        return OpenSplit(rows, indexed_corpus, tokens, dropped=lone, unanswered=lone)

    def _windows(self, indexed_corpus: IndexedCorpus, tokens: SplitTokens, split: Split) -> Windows:
        options, boundaries = self.options, None
        if options.isolate_documents:
            if self.delimiters is None and indexed_corpus.index is None:
                raise ConfigError(
                    "isolate_documents needs to know where the documents in these token files start. Set eos_id if "
                    "the delimiter follows each document (nanoGPT), or bos_id if it comes first (llm.c)."
                )
            boundaries = self.delimiters or Boundaries(indexed_corpus.index)
        seq_len, evaluating = options.seq_len_of(split), split != "train"
        stride = (options.eval_stride if evaluating else options.stride) or seq_len
        return Windows(tokens, seq_len, stride, evaluating, self.pad_id, self.keeps_documents_apart, boundaries)
