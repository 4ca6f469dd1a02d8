"""Sliding windows over tokenized text."""

from dataclasses import dataclass
from typing import Literal

from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.splits import Split, hashed_spans
from lm_datamodule.encoding.documents import DocumentEncoder
from lm_datamodule.reading.columns import Columns
from lm_datamodule.sources.context import OpenContext, OpenSource
from lm_datamodule.sources.files import TableSource, encode_splits
from lm_datamodule.sources.vocabulary import Vocabulary
from lm_datamodule.sources.windowed import open_windows, tail_splits

_FEW_DOCUMENTS = 100


@dataclass(frozen=True, repr=False, kw_only=True)
class Text(TableSource):
    """Plain text, where a file is a document; or JSONL, JSON, CSV, TSV and Parquet, where a row is."""

    has_default_tokenizer = True

    backend: Literal["text"] = "text"
    column: str = "text"
    append_eos: bool = True
    """End each document with EOS."""

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        return context.tokenizer_vocabulary()

    def delimiter(self, context: OpenContext) -> dict[str, int | None]:
        return {"eos_id": context.tokenizer.eos_id} if self.append_eos else {}

    def open(self, context: OpenContext) -> OpenSource:
        inputs = self._inputs(context, Columns([self.column]))
        encoded = encode_splits(inputs, DocumentEncoder(context.tokenizer, self.column, self.append_eos), context)
        train, fractions = encoded["train"], self._fractions(context, encoded)

        def hashed(split: Split) -> Arrays:
            def compute() -> list[Arrays]:
                return [hashed_spans(train.index["starts"], train.corpus.size, train.index["hashes"], fractions, split)]

            return context.cache.derive("split", [train.key, fractions, split], compute, keep=train.is_large)

        if train.documents < _FEW_DOCUMENTS:
            spans = tail_splits(train, fractions, fraction_counts_documents=True)
        else:
            spans = {split: hashed(split) for split in fractions.splits}
        tokenizer = context.tokenizer
        identity = {"tokenizer": tokenizer.behaviour, "eos_token": tokenizer.eos_id, "append_eos": self.append_eos}
        identity |= {"column": self.column, "checksum": train.checksum}
        return open_windows(encoded, spans, fractions, context, self.vocabulary(context).pad_id, identity)
