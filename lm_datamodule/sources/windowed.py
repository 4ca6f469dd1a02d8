"""How Text, Chars and Shards turn their collections into splits of windows, or of packed documents."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.collection import Collection
from lm_datamodule.corpus.splits import SPLITS, Split, SplitFractions, tail_spans
from lm_datamodule.corpus.stream import Stream, spans_of
from lm_datamodule.rows.documents import PackedDocuments, plan_rows
from lm_datamodule.rows.windows import Boundaries, Windows
from lm_datamodule.sources.context import OpenContext, OpenSource, OpenSplit


def tail_splits(
    collection: Collection, fractions: SplitFractions, fraction_counts_documents: bool
) -> dict[Split, Arrays]:
    """Hold out the tail. `fraction` counts tokens, unless documents are known and the last argument is true."""
    spans: dict[Split, Arrays] = {
        split: tail_spans(collection.corpus.size, fractions, split) for split in fractions.splits
    }
    if fractions.keeps_all:
        return spans
    stop = int(spans["train"]["edges"][-1])
    if collection.index is None and fractions.max_documents is not None:
        raise ConfigError("max_documents needs token files with an index of their documents. Use fraction.")
    if collection.index is None or not fraction_counts_documents:
        stop, fractions = fractions.kept(stop, "tokens"), dataclasses.replace(fractions, fraction=1)
    if collection.index is not None:
        starts = collection.index["starts"]
        kept = fractions.kept(int(starts.searchsorted(stop)), "documents")
        stop = min(stop, int(starts[kept])) if kept < len(starts) else stop
    return spans | {"train": spans_of([0], [stop])}


def open_windows(
    collections: Mapping[Split, Collection],
    spans: Mapping[Split, Arrays],
    fractions: SplitFractions,
    context: OpenContext,
    pad_id: int | None,
    identity: Mapping[str, Any],
    delimiters: Boundaries | None = None,
) -> OpenSource:
    """`spans` divide the training collection into splits. Any other collection is a whole split of its own."""
    options, splits = context.options, {}
    for split, (collection, stream) in _streams(collections, spans).items():
        boundaries = None
        if options.isolate_documents:
            if delimiters is None and collection.index is None:
                raise ConfigError(
                    "isolate_documents needs to know where the documents in these token files start. Set eos_id if "
                    "the delimiter follows each document (nanoGPT), or bos_id if it comes first (llm.c)."
                )
            boundaries = delimiters or Boundaries(collection.index)
        stride = (options.stride if split == "train" else options.eval_stride) or options.seq_len
        rows = Windows(
            stream, options.seq_len, stride, split != "train", pad_id or 0, context.keeps_documents_apart, boundaries
        )
        splits[split] = OpenSplit(rows, collection, stream)
    windows = {"stride": options.stride or options.seq_len, "isolate_documents": options.isolate_documents}
    return OpenSource(splits, {**identity, **windows, **fractions.identity})


def open_packed(
    collections: Mapping[Split, Collection],
    spans: Mapping[Split, Arrays],
    fractions: SplitFractions,
    context: OpenContext,
    pad_id: int | None,
    identity: Mapping[str, Any],
    keeps_shards_apart: bool = False,
) -> OpenSource:
    """As `open_windows`, for rows of whole documents."""
    seq_len, splits = context.options.seq_len, {}
    for split, (collection, stream) in _streams(collections, spans).items():
        if collection.index is None:
            raise ConfigError(
                f"pack=True needs an index of the documents, such as Megatron's .idx, and {collection.contents[0][0]} "
                "has none. Use isolate_documents with eos_id or bos_id."
            )
        corpus = collection.corpus
        edges = corpus.edges if keeps_shards_apart else np.array([0, corpus.size])
        key = [collection.key, fractions if split in spans else None, split, seq_len, edges.tolist()]
        compute = functools.partial(plan_rows, stream, collection.index["starts"], seq_len, edges)
        plan = context.cache.derive("packed documents", key, compute)
        rows = PackedDocuments(corpus, plan, seq_len, pad_id or 0, split != "train")
        lone = int(plan["lone_tokens"][0])
        splits[split] = OpenSplit(rows, collection, stream, dropped=lone, unanswered=lone)
    return OpenSource(splits, {**identity, "pack": True, "pad_token": pad_id or 0, **fractions.identity})


def _streams(
    collections: Mapping[Split, Collection], spans: Mapping[Split, Arrays]
) -> dict[Split, tuple[Collection, Stream]]:
    streams = {}
    for split in (split for split in SPLITS if split in spans or split in collections):
        collection = collections["train" if split in spans else split]
        own = spans[split] if split in spans else spans_of([0], [collection.corpus.size])
        streams[split] = collection, Stream(collection.corpus, own)
    return streams
