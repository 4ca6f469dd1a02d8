"""Tokenized text, in sliding windows or as packed documents."""

from dataclasses import dataclass
from typing import Any, Literal

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.splits import Split, hashed_spans
from lm_datamodule.encoding.documents import DocumentEncoder
from lm_datamodule.reading.file_input import Document
from lm_datamodule.reading.file_names import format_of
from lm_datamodule.reading.selection import Selection
from lm_datamodule.reading.template import Template
from lm_datamodule.sources.context import OpenContext, OpenSource
from lm_datamodule.sources.tables import TableSource
from lm_datamodule.sources.vocabulary import Vocabulary
from lm_datamodule.sources.windowed import open_packed, open_windows, tail_splits

_FEW_DOCUMENTS = 100


@dataclass(frozen=True, repr=False, kw_only=True)
class Text(TableSource):
    """Plain text, where a file is a document; or JSONL, JSON, CSV, TSV and Parquet, where a row is."""

    has_default_tokenizer = True

    backend: Literal["text"] = "text"
    column: str = "text"
    template: str | None = None
    """A format string over a row's columns, in place of `column`."""
    document: Document = "file"
    """What a document of plain text is."""
    append_eos: bool = True
    """End each document with EOS."""
    pack: bool = False
    """Rows of whole documents that do not see each other, in place of windows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template is not None:
            Template.parse(self.template)
            if self.column != Text.column:
                raise ConfigError("Text takes column or template, not both. Name the column in the template.")

    def identity(self) -> dict[str, Any]:
        return super().identity() | self._changed("template", "document")

    @property
    def is_padded(self) -> bool:
        return self.pack

    @property
    def is_packed(self) -> bool:
        return self.pack

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        return context.tokenizer_vocabulary()

    def delimiter(self, context: OpenContext) -> dict[str, int | None]:
        return {"eos_id": context.tokenizer.eos_id} if self.append_eos else {}

    def open(self, context: OpenContext) -> OpenSource:
        tokenizer = context.tokenizer
        allowed = tokenizer.allowed(self.allowed_special)
        encoder = DocumentEncoder(tokenizer, allowed, self.column, self.template, self.append_eos)
        encoded, selection = self._encode(encoder, encoder.columns, context)
        train, fractions = encoded["train"], self._fractions(context, encoded)

        def hashed(split: Split) -> Arrays:
            def compute() -> list[Arrays]:
                return [hashed_spans(train.index["starts"], train.corpus.size, train.index["hashes"], fractions, split)]

            return context.cache.derive("split", [train.key, fractions, split], compute, keep=train.is_large)

        if train.documents < _FEW_DOCUMENTS:
            spans = tail_splits(train, fractions, fraction_counts_documents=True)
        else:
            spans = {split: hashed(split) for split in fractions.splits}
        identity = {"tokenizer": tokenizer.behaviour, "eos_token": tokenizer.eos_id, "append_eos": self.append_eos}
        identity |= {"column": self.column, "checksum": train.checksum}
        opened = (open_packed if self.pack else open_windows)(
            encoded, spans, fractions, context, self.vocabulary(context).pad_id, identity
        )
        return self._with_notes(opened, selection)

    @property
    def _needs_tables(self) -> bool:
        return bool(self.filters)

    @property
    def _document(self) -> Document:
        return self.document

    def _without_effect(self, selection: Selection) -> dict[str, str]:
        idle, formats = super()._without_effect(selection), set(selection.formats.values())
        if "text" not in formats:
            idle["document"] = "there is no plain text, and a table's documents are its rows. Leave it out."
        if self.dataset is None and formats == {"text"}:
            first, fix = selection.files["train"][0].name, "If they are tables, set format"
            if any(format_of(name) != "text" for name in selection.as_text):
                fix = "To read only the folder's tables, name them with a glob"
            reason = f"the files are read as plain text, such as {first}. {fix}. Or leave the option out."
            idle |= dict.fromkeys(("column", "template", "filters"), reason)
        return idle
