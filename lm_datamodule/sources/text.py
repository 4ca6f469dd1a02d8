"""Tokenized text, in sliding windows or as packed documents."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Literal

from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.splits import Split, hashed_spans
from lm_datamodule.encoding.documents import DocumentEncoder
from lm_datamodule.reading.dataset_folders import is_saved
from lm_datamodule.reading.file_input import Document
from lm_datamodule.reading.file_names import TABLE_FORMATS, extensions
from lm_datamodule.reading.hub_files import commit_in, hub_files, is_a_hub_name
from lm_datamodule.reading.selection import Selection
from lm_datamodule.reading.stream_chunks import listed_key
from lm_datamodule.reading.template import Template
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.downloads import announce_data_set
from lm_datamodule.sources.files import encode_splits
from lm_datamodule.sources.opened import OpenSource
from lm_datamodule.sources.streamed import open_stream
from lm_datamodule.sources.tables import TableSource, check_spellings
from lm_datamodule.sources.windowed import RowCutter, tail_splits

_FEW_DOCUMENTS, _GROUP_CHUNKS = 100, 8


@dataclass(frozen=True, repr=False, kw_only=True)
class Text(TableSource):
    """Plain text, where a file is a document; or JSONL, JSON, CSV, TSV and Parquet, where a row is."""

    has_default_tokenizer = True
    can_stream = True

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
    stream: bool = False
    """Encode just ahead of training, in place of all before it."""
    shuffle_shards: int | None = None
    """For a stream: how many chunks are shuffled together. None means 8."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "shuffle_shards")
        self._check_streaming()
        if self.template is not None:
            Template.parse(self.template)
            if self.column != Text.column:
                raise ConfigError("Text takes column or template, not both. Name the column in the template.")

    def fingerprint(self) -> dict[str, Any]:
        # A resume reads only a stream's latest group again, so there the version stands for the checksum.
        return super().fingerprint() | self._changed("template", "document", *["transform_version"] * self.stream)

    def delimiter(self, context: OpenContext) -> dict[str, int | None]:
        return {"eos_id": context.tokenizer.eos_id} if self.append_eos else {}

    def open(self, context: OpenContext) -> OpenSource:
        tokenizer = context.tokenizer
        allowed = tokenizer.allowed(self.allowed_special)
        encoder = DocumentEncoder(tokenizer, allowed, self.column, self.template, self.append_eos)
        if self.stream:
            return self._open_stream(encoder, context)
        if is_a_hub_name(self.dataset):
            announce_data_set(self.dataset, self.subset, self.revision, self._storage_options, context.cache.memo)
        encoded, selection = self._encode(encoder, context)
        train, fractions = encoded["train"], self._fractions(context, encoded)
        rule = self._split_rule(context)
        hashes = functools.cache(lambda: rule.hashes(train, fractions))

        def hashed(split: Split) -> Arrays:
            def compute() -> list[Arrays]:
                return [hashed_spans(train.index["starts"], train.corpus.size, hashes(), fractions, split)]

            return context.cache.derive("split", [train.key, rule, fractions, split], compute, keep=train.is_large)

        if is_by_tail := train.documents < _FEW_DOCUMENTS and self.split_by is None:
            spans = tail_splits(train, fractions, fraction_counts_documents=True)
        else:
            spans = {split: hashed(split) for split in fractions.splits}
        fingerprint = self._encoding_fingerprint(context) | {"checksum": train.checksum}
        opened = self._cutter(context).open(encoded, spans, fractions, context.cache, fingerprint)
        is_split_by_keys = rule.goes_by_keys and not is_by_tail
        return self._with_notes(
            dataclasses.replace(opened, may_overlap_itself=train.documents > 1 and not is_split_by_keys), selection
        )

    # These two may load the tokenizer. Until they are called, it can load while the files are being read.

    def _cutter(self, context: OpenContext) -> RowCutter:
        return RowCutter.of(context, self.vocabulary(context).pad_id, packs=self.pack)

    def _encoding_fingerprint(self, context: OpenContext) -> dict[str, Any]:
        tokenizer, options = context.tokenizer, {"append_eos": self.append_eos, "column": self.column}
        return {"tokenizer": tokenizer.behaviour, "eos_token": tokenizer.eos_id, **options}

    def _open_stream(self, encoder: DocumentEncoder, context: OpenContext) -> OpenSource:
        selection = self._selection(context)
        files = dict(selection.files)
        as_input = self._input_maker(selection, is_streamed=True)
        inputs = [as_input(file, listed_key(file)) for file in files.pop("train")]
        if not any(input.size for input in inputs):
            raise DataError(f"The train data ({inputs[0].name}) is empty. Check path.")
        with self._hashed_inputs(files, selection, context, encoder) as found:
            held_out = encode_splits(found, encoder, context)
        check = check_spellings if self.allowed_special is None else None
        cutter, fingerprint = self._cutter(context), self._encoding_fingerprint(context)
        rule, group_size = self._split_rule(context), self.shuffle_shards or _GROUP_CHUNKS
        opened = open_stream(inputs, held_out, encoder, cutter, rule, context, group_size, check)
        commit = {"commit": commit_in(inputs[0].name)} if is_a_hub_name(self.dataset) else {}
        return self._with_notes(
            dataclasses.replace(opened, fingerprint=fingerprint | opened.fingerprint | commit), selection
        )

    def _check_streaming(self) -> None:
        if not self.stream and self.shuffle_shards is not None:
            raise ConfigError("On Text, shuffle_shards goes with stream=True. Set that, or leave it out.")
        if self.stream and (given := list(self._changed("fraction", "max_documents"))):
            raise ConfigError(f"{given[0]} needs the size of the data, which a stream does not know. Use max_tokens.")
        if self.stream and self.dataset is not None and (not isinstance(self.dataset, str) or is_saved(self.dataset)):
            raise ConfigError("stream=True reads files. Give dataset a Hub name, or give the files as path.")
        if self.stream and self.transform is not None and self.transform_version is None:
            raise ConfigError(
                "A stream cannot run its transform over all the data to see if it has changed. Set "
                'transform_version="1", and change that whenever the function would return something else.'
            )

    @property
    def _reads_texts_as_records(self) -> bool:
        has_path = self.template is not None and "path" in Template.parse(self.template).fields
        return has_path or super()._reads_texts_as_records

    def _paths(self) -> dict[Split, Any]:
        if not (self.stream and is_a_hub_name(self.dataset)):
            return super()._paths()
        files = hub_files(self.dataset, self.subset, self.revision, self._storage_options)
        return self._paths_of_splits(files)

    @property
    def _needs_tables(self) -> bool:
        return bool(self.filters or self.split_by) and not self._reads_texts_as_records

    @property
    def _document(self) -> Document:
        return self.document

    def _without_effect(self, selection: Selection) -> dict[str, str]:
        idle, formats = super()._without_effect(selection), set(selection.formats.values())
        if "text" not in formats:
            idle["document"] = "there is no plain text, and a table's documents are its rows. Leave it out."
        if (self.dataset is None or self.stream) and formats == {"text"}:
            first, fix = selection.files["train"][0].name, "If they are tables, set format"
            if any(extensions(name)[0] in TABLE_FORMATS for name in selection.as_text):
                fix = "To read only the folder's tables, name them with a glob"
            reason = f"the files are read as plain text, such as {first}. {fix}. Or leave the option out."
            options = () if self._reads_texts_as_records else ("column", "template", "filters", "split_by")
            idle |= dict.fromkeys(options, reason)
        return idle
