"""Plain text and table records to documents of tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.base.hashing import HASHED_CHARS, text_hashes
from lm_datamodule.base.prefetch import prefetch
from lm_datamodule.encoding.encoder import DocumentWriter, ends_in
from lm_datamodule.encoding.keys import SHORT_KEY, SHORT_TEXT, key_arrays, taken
from lm_datamodule.encoding.text_encoder import TextEncoder
from lm_datamodule.reading import text as reading
from lm_datamodule.reading.columns import Columns, SplitKey, Table
from lm_datamodule.reading.file_input import FileInput, after_line_end
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.template import Template
from lm_datamodule.reading.text import END_OF_TEXT
from lm_datamodule.reading.text_records import after_marker

_MARKER = END_OF_TEXT.encode()
_BATCH_CHARS = 2 << 20


class _Read(NamedTuple):
    """Texts of one part."""

    texts: list[str]
    lines: Sequence[int]
    eos: bool
    """Whether EOS follows each."""
    continued: bool = False
    """The first text goes on with a document that began earlier."""
    table: Table | None = None
    """The records that the texts are of, unless they are whole files."""
    unmarked: list[str] | None = None
    """The texts as a user would write them, where they have marks for a template's special tokens."""


@dataclass
class _Texts:
    """Texts for one call of the tokenizer, each with its line, its part of the chunk, and whether EOS follows it."""

    texts: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)
    eos: list[bool] = field(default_factory=list)
    record_ids: list[int] = field(default_factory=list)
    split_by: list[str] = field(default_factory=list)
    split_keys: list[SplitKey | None] = field(default_factory=list)
    fields: list[list[str]] = field(default_factory=list)
    """A list for each field of the template, if there is one. `unmarked` is then filled too."""
    unmarked: list[str] = field(default_factory=list)
    continued: bool = False
    marked: bool = False
    size: int = 0

    def add(self, read: _Read, origin: int) -> None:
        texts, table = read.texts, read.table
        self.continued |= read.continued
        self.marked |= read.unmarked is not None
        self.texts += texts
        self.lines += read.lines
        self.origins += [origin] * len(texts)
        self.eos += [read.eos] * len(texts)
        self.record_ids += [0] if table is None else table.record_ids
        if table is not None:
            self.split_by += table.split_by or []
            self.split_keys += table.split_keys or []
        if self.fields:  # a plain text beside the tables stands in the first field
            values = [texts] if table is None else table.values
            for number, column in enumerate(self.fields):
                column += values[number] if number < len(values) else [""] * len(texts)
            self.unmarked += read.unmarked or texts
        self.size += sum(map(len, texts)) + 16 * len(texts)

    def keys(self) -> dict[str, Array]:
        fields, flags = self.fields or [self.texts], SHORT_KEY | SHORT_TEXT
        records = Table(self.lines, [], self.record_ids, self.split_by or None, self.split_keys or None)
        return key_arrays(fields, [], records, self.unmarked or None, flags)


@dataclass(frozen=True)
class DocumentEncoder(TextEncoder):
    """Encodes the documents of Text, each between BOS and EOS."""

    column: str
    template: str | None
    append_eos: bool
    hashes_below: int | None = None
    """For a stream's validation: leave out each document whose split hash is not below this."""

    @property
    def options(self) -> dict[str, Any]:
        names = ("column", "template", "append_eos", "hashes_below")
        return self._options("text", **{name: getattr(self, name) for name in names})

    @property
    def columns(self) -> Columns:
        return Columns([self.column]) if self.template is None else Columns(fields=Template.parse(self.template).fields)

    def encode(self, chunk: Sequence[InputPart], out: DocumentWriter) -> None:
        # Three stages on three threads, so that the tokenizer never waits for parsing or for writing.
        with prefetch(self._batches(chunk), lambda batch: batch.size) as batches:
            bos, dtype = self.tokenizer.bos, self.tokenizer.dtype
            _ = self.tokenizer.eos_id  # this refuses a bad eos_token before anything is encoded
            encode = partial(self.tokenizer.encode_all, allowed=self.allowed)
            encoding = ((batch, *encode(batch.texts, batch.continued, batch.marked)) for batch in batches)
            with prefetch(encoding, lambda item: 4 * item[0].size) as encoded:
                for batch, ids, edges in encoded:
                    self._write(batch, ids.astype(dtype), edges, bos, out)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def _write(self, batch: _Texts, ids: Array, edges: Ints, bos: list[int], out: DocumentWriter) -> None:
        opens = np.diff(edges) > 0
        closes = opens & batch.eos
        if batch.continued:
            opens[0], closes[0] = False, batch.eos[0]
        eos = self.tokenizer.require_eos() if closes.any() else 0
        if batch.marked or self.allowed:
            closes &= ~ends_in(ids, edges, eos)
        # Each text has a slot per BOS id and one for EOS, in order; np.insert keeps that order.
        places = np.stack([*[edges[:-1]] * len(bos), edges[1:]], 1)
        lacks_bos = opens.copy()
        if bos and (batch.marked or self.allowed):  # text that is already rendered may spell its own
            lacks_bos[opens] = ids[edges[:-1][opens]] != bos[0]
        used = np.stack([*[lacks_bos] * len(bos), closes], 1)
        tokens = np.insert(ids, places[used], np.broadcast_to([*bos, eos], used.shape)[used])
        added = used.sum(1)
        starts = edges[:-1] + np.cumsum(added) - added
        lines, origins = np.array(batch.lines)[opens], np.array(batch.origins)[opens]
        out.add(tokens, starts[opens], lines, origins, **taken(batch.keys(), opens))

    def _batches(self, chunk: Sequence[InputPart]) -> Iterator[_Texts]:
        """Small files share a batch, so that every core has work."""
        field_count = len(self.columns.fields)
        batch = _Texts(fields=[[] for _ in range(field_count)])
        for origin, part in enumerate(chunk):
            for read in self._read(part):
                if batch.texts and (read.continued or batch.size >= _BATCH_CHARS):
                    yield batch
                    batch = _Texts(fields=[[] for _ in range(field_count)])
                batch.add(read, origin)
        if batch.texts:
            yield batch

    def _read(self, part: InputPart) -> Iterator[_Read]:
        input = part.input
        needs_columns = input.rules.filters is not None or input.rules.split_by is not None
        if isinstance(input, FileInput) and not input.has_records and not needs_columns:
            return part.guarded(self._read_plain(part, input))
        return self._read_records(part)

    def _read_records(self, part: InputPart) -> Iterator[_Read]:
        is_plain = isinstance(part.input, FileInput) and part.input.format == "text" and part.input.path is None
        template = None if self.template is None or is_plain else Template.parse(self.template)
        marked = template and template.with_literals(self.tokenizer.mark)
        spellings = self.tokenizer.spellings(self.allowed)
        for table in part.tables(Columns(["text"]) if is_plain else self.columns):
            if self.hashes_below is not None:
                keys = key_arrays(table.values, [], table)
                is_kept = keys.get("split_by", keys["hashes"]) < np.uint64(self.hashes_below)
                part.stats.counts["not sampled"] += int((~is_kept).sum())
                table = table.take(np.flatnonzero(is_kept).tolist())
            lines, values = table.lines, table.values
            spellings.count_in(values, part.stats)
            if template is None or marked is None:
                part.stats.counts["empty"] += values[0].count("")
                yield _Read(values[0], lines, self.append_eos, table=table)
            else:
                unmarked = None if marked == template else template.fill(values)
                yield _Read(marked.fill(values), lines, self.append_eos, table=table, unmarked=unmarked)

    def _read_plain(self, part: InputPart, input: FileInput) -> Iterator[_Read]:
        spellings, is_counted, is_kept = self.tokenizer.spellings(self.allowed), False, True
        for text, line, eos, continued in self._texts_of(part, input):
            if self.hashes_below is not None and not continued:
                is_kept = int(text_hashes([text])[0]) < self.hashes_below
                part.stats.counts["not sampled"] += not is_kept
            if is_kept:
                is_counted = (continued and is_counted) or spellings.count_in([[text]], part.stats)
                yield _Read([text], [line], eos, continued)

    def _texts_of(self, part: InputPart, input: FileInput) -> Iterator[tuple[str, int, bool, bool]]:
        """Yield plain texts, each with its line, whether EOS follows it, and whether it goes on with a document."""
        held, line = "", 1
        continued = False if input.is_streamed else None  # a stream's chunk is a text of its own
        for buffer in input.text(part, _after_marker_or_line if input.is_streamed else self._boundary):
            if continued is None:
                continued = part.start > 0 and input.file.read(part.start - len(_MARKER), part.start) != _MARKER
            *ended, held = (held + buffer).split(END_OF_TEXT)
            for text in ended:
                if continued or text.strip("\n"):
                    yield text, line, True, continued
                line, continued = line + text.count("\n"), False
            if len(held) > reading.READ_BYTES // 2 + 2 * HASHED_CHARS:
                if (at := self.tokenizer.cut(held, len(held) - HASHED_CHARS, allowed=self.allowed)) is not None:
                    yield held[:at], line, False, continued
                    line, held, continued = line + reading.count_lines(held[:at].encode()), held[at:], True
                elif (len(held) > reading.WORD_CHARS and reading.has_no_gap(held)) or len(held) > reading.RECORD_BYTES:
                    raise reading.no_gap(line)
            if part.is_past_limit:  # the start of a document is of use only if it decides the document's hash
                yield from [(held, line, False, continued)] if continued or len(held) >= HASHED_CHARS else []
                return
        if continued or held.strip("\n"):
            yield held, line, self.append_eos and (input.is_streamed or part.stop == input.size), bool(continued)

    def _boundary(self, data: bytes) -> int | None:
        """Return where a part may start: after a marker, or so deep in a document that its hash is decided."""
        if (marker := data.find(_MARKER)) >= 0:
            return marker + len(_MARKER)
        text = data.decode(errors="surrogateescape")
        if len(text) < 4 * HASHED_CHARS:
            return None
        start = len(text) - HASHED_CHARS
        window = text[start:].encode(errors="replace").decode()  # it may end inside a character
        at = self.tokenizer.cut(window.replace("\r\n", "\n").replace("\r", "\n"), 1024, allowed=self.allowed)
        if at is None:
            return None
        for pair in re.finditer("\r\n", window):  # back from the text as it is read to the text as it is stored
            at += pair.start() < at
        return len(text[: start + at].encode(errors="surrogateescape"))


def _after_marker_or_line(data: bytes) -> int | None:
    return after_marker(data) or after_line_end(data)
