"""A file as an input: the reader for its format, and the range of bytes of each part."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

from lm_datamodule.base.storage import File
from lm_datamodule.reading import text
from lm_datamodule.reading.arrow_records import arrow_file_tables, parquet_tables
from lm_datamodule.reading.columns import Table
from lm_datamodule.reading.csv_records import csv_tables
from lm_datamodule.reading.file_names import BINARY_TABLES, Format, extensions
from lm_datamodule.reading.first_bytes import (
    blaming_a_web_page,
    has_several_json_lines,
    head_of,
    refuse_lfs_pointer,
    refuse_what_is_no_text,
)
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.json_records import json_tables, jsonl_tables
from lm_datamodule.reading.picker import Picker, RecordRules
from lm_datamodule.reading.text import FileError
from lm_datamodule.reading.text_records import after_blank_line, after_marker, file_tables, text_tables

PART_BYTES = 128 << 20
# These decide a stream's chunks, and so its order: checkpoints imply them.
CHUNK_BYTES, _PARQUET_CHUNKS, _PROBES = 8 << 20, 128, (1 << 16, 1 << 20)
_COUNTED_BYTES = 1 << 30
_PARTITION = re.compile(r"([^/\\=]+)=([^/\\]*)[/\\]")
_POINTER_BYTES = 1024  # Git LFS's limit

Document = Literal["file", "line", "paragraph"]
Boundary = Callable[[bytes], int | None]
"""Given the bytes from some offset on: where in them a part may start, if anywhere."""


@dataclass(slots=True)
class FileInput:
    """A file as an `Input`, with the way to read it."""

    file: File
    digest: str
    format: Format
    encoding: str
    rules: RecordRules
    document: Document = "file"
    """What a document of plain text is."""
    path: str | None = None
    """Where plain text is read as records: their value of "path"."""

    name: str = field(init=False)
    size: int = field(init=False)
    compression: str = field(init=False)

    def __post_init__(self) -> None:
        self.name, self.size, self.compression = self.file.name, self.file.size, extensions(self.file.name)[1]

    @property
    def is_streamed(self) -> bool:
        """Its parts are a stream's chunks, each of which is read without those before it."""
        return self.rules.is_streamed

    @property
    def reading(self) -> str:
        document, partition = self.document if self.format == "text" else "", self.partition or ""
        streamed = " streamed" if self.rules.is_streamed else ""
        return f"{self.format}{self.compression}{streamed} {self.encoding} {document} {self.rules.key}{partition}"

    @property
    def partition(self) -> dict[str, str | None]:
        """Spark and pyarrow take a column out of a table, and write its value as a folder such as "lang=en"."""
        if self.format == "text":
            return {} if self.path is None else {"path": self.path}
        found = _PARTITION.findall(self.name)
        return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in found}

    def parts(self) -> int:
        by_bytes = self.format in ("text", "jsonl") and not self.compression and text.is_utf8(self.encoding)
        if not by_bytes and self.format != "parquet":
            return 1
        if not self.is_streamed:
            return max(1, -(-self.size // PART_BYTES))
        chunks = max(1, -(-self.size // CHUNK_BYTES))
        return chunks if by_bytes else min(chunks, _PARQUET_CHUNKS)  # each chunk reads the whole footer

    def place(self, line: int, start: int = 0) -> str:
        if (before := self.lines_before(start)) is None:
            return f"{self.name}, line {line} after byte {start}"
        return f"{self.name}, {'row' if self.format in BINARY_TABLES else 'line'} {before + line}"

    def lines_before(self, start: int) -> int | None:
        """None where a stream would have to read too much to count them."""
        return None if self.is_streamed and start > _COUNTED_BYTES else _count_lines(self.file, start)

    def check_unchanged(self) -> None:
        self.file.checked(self.digest)

    def text(self, part: InputPart, boundary: Boundary) -> Iterator[str]:
        buffers = self._bytes(part, boundary)
        return text.decoded(buffers, self.encoding, at_start=not part.index)

    @property
    def has_cells(self) -> bool:
        return self.format in ("csv", "tsv", "tsv-unquoted")

    @property
    def has_records(self) -> bool:
        return self.format != "text" or self.document != "file" or self.path is not None

    def tables(self, picker: Picker, part: InputPart) -> Iterator[Table]:
        if not self.size:
            return iter(())
        if not self.has_records:
            next(self._bytes(part, after_line_end), None)  # its first bytes may show a better reason
            raise FileError('is read as plain text, which has no columns. Set format, such as "jsonl".')
        if self.format in BINARY_TABLES:
            return self._binary_tables(picker, part)
        # Spark and C4 name JSONL so. Read by line, a broken record costs no others.
        is_by_line = (
            self.format == "json" and self.rules.skips and has_several_json_lines(head_of(self.file, text.READ_BYTES))
        )
        if self.format == "json" and not is_by_line:
            return json_tables(self.text(part, after_line_end), picker)
        if self.format == "text" and self.document == "file":
            return file_tables(self.text(part, after_marker), picker)
        if self.format == "text":
            by_paragraph = self.document == "paragraph"
            return text_tables(
                self.utf8(part, after_blank_line if by_paragraph else after_line_end), picker, by_paragraph
            )
        buffers = self.utf8(part, after_line_end)
        if self.format in ("jsonl", "json"):
            return jsonl_tables(buffers, picker, is_named_json=self.format == "json")
        return csv_tables(buffers, picker, self.format)

    def utf8(self, part: InputPart, boundary: Boundary) -> Iterator[bytes]:
        """For readers that decode a line at a time, so that a bad byte spoils only its own record."""
        if text.is_utf8(self.encoding):
            return text.with_plain_line_ends(self._bytes(part, boundary))
        return (buffer.encode() for buffer in self.text(part, boundary))

    def _binary_tables(self, picker: Picker, part: InputPart) -> Iterator[Table]:
        self._refuse_pointer()
        with blaming_a_web_page(self.file):
            if self.format == "arrow":
                yield from arrow_file_tables(self.file, picker, part)
            else:
                yield from parquet_tables(self.file, picker, part, by_bytes=self.is_streamed)

    def _refuse_pointer(self) -> None:
        if self.size < _POINTER_BYTES:
            refuse_lfs_pointer(self.file.read(0, self.size))

    def _bytes(self, part: InputPart, boundary: Boundary) -> Iterator[bytes]:
        if self.compression:
            self._refuse_pointer()
        for number, buffer in enumerate(self._buffers(part, boundary)):
            if not number and not part.index:
                refuse_what_is_no_text(buffer, self.encoding, is_table=self.format != "text")
            part.bytes_read += len(buffer)
            yield buffer

    def _buffers(self, part: InputPart, boundary: Boundary) -> Iterator[bytes]:
        part.start, part.stop, part.lines = 0, self.size if part.count == 1 else 0, 0
        if part.count == 1:
            with blaming_a_web_page(self.file):
                yield from text.byte_buffers(self.file, self.compression, request_bytes=part.request_bytes)
            return

        def start_of(index: int) -> int | None:
            """None if the part has no place to start at, and so is read by the one before it."""
            if index in (0, part.count):
                return self.size if index else 0
            at = self.size * index // part.count
            for size in _PROBES:
                found = boundary(self.file.read(at, min(at + size, self.size * (index + 1) // part.count)))
                if found is not None:
                    return at + found
            return None

        if (start := start_of(part.index)) is not None:
            later = map(start_of, range(part.index + 1, part.count + 1))
            part.start, part.stop = start, next(at for at in later if at is not None)
            for buffer in text.byte_buffers(self.file, "", part.start, part.stop, part.request_bytes):
                part.lines += text.count_lines(buffer)
                yield buffer


@functools.lru_cache(maxsize=256)  # the records of a traced step are in a few chunks
def _count_lines(file: File, stop: int) -> int:
    return sum(map(text.count_lines, text.byte_buffers(file, "", 0, stop))) if stop else 0


def after_line_end(data: bytes) -> int | None:
    return data.find(b"\n") + 1 or None
