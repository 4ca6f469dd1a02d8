"""Files and data sets behind one interface, and their division into jobs that are encoded and cached one by one."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from lm_datamodule.base.errors import DataError
from lm_datamodule.base.storage import File
from lm_datamodule.reading import text
from lm_datamodule.reading.arrow_rows import parquet_tables
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.csv_rows import csv_tables
from lm_datamodule.reading.file_names import NOT_TEXT, TABLE_FORMATS, Format, extensions
from lm_datamodule.reading.first_bytes import refuse_lfs_pointer, refuse_what_is_no_text
from lm_datamodule.reading.json_rows import json_tables, jsonl_tables
from lm_datamodule.reading.text import FileError, LineError

PART_BYTES = 128 << 20
# Past this many files, small ones share entries: an entry costs a lock, two files and a map.
BUNDLE_ABOVE, _SMALL_BYTES, _BUNDLE_FILES = 1000, 1 << 20, 128
_POINTER_BYTES = 1024  # Git LFS's limit

Boundary = Callable[[bytes], int | None]
"""Given the bytes from some offset on: where in them a part may start, if anywhere."""


class Input(Protocol):
    """A file, or a split of a data set, that holds text to encode."""

    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str:
        """A hash of the content."""

    @property
    def size(self) -> int: ...

    @property
    def reading(self) -> str:
        """The options that decide how the content is read."""

    def parts(self) -> int: ...

    def tables(self, columns: Columns, part: "Part") -> Iterator[Table]: ...

    def place(self, line: int) -> str: ...

    def check_unchanged(self) -> None: ...


@dataclass
class Part:
    """One of the `count` parts of an input. Readers count lines from its start."""

    input: Input
    index: int = 0
    count: int = 1
    start: int = 0
    stop: int = 0
    """Its range of bytes, once it is being read."""
    lines: int = 0
    """The line ends read so far, where the input is cut by bytes."""

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn a `LineError` into a `DataError` that names the file, and the line in the whole file."""
        try:
            yield
        except FileError as error:
            raise DataError(f"{self.input.name} {error.problem}") from None
        except LineError as error:
            line = error.line
            if self.start and isinstance(self.input, FileInput):
                line += sum(chunk.count(b"\n") for chunk in text.byte_chunks(self.input.file, "", 0, self.start))
            column = f", column {error.column}" if error.column else ""
            raise DataError(f"{self.input.place(line)}{column}: {error.problem}") from None

    def tables(self, columns: Columns) -> Iterator[Table]:
        with self.blamed():
            yield from self.input.tables(columns, self)


@dataclass(frozen=True)
class FileInput:
    """A file as an `Input`, with the way to read it."""

    file: File
    digest: str
    format: Format
    compression: str
    encoding: str

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def reading(self) -> str:
        return f"{self.format}{self.compression} {self.encoding}"

    def parts(self) -> int:
        by_bytes = self.format in ("text", "jsonl") and not self.compression and text.is_utf8(self.encoding)
        return max(1, -(-self.size // PART_BYTES)) if by_bytes or self.format == "parquet" else 1

    def place(self, line: int) -> str:
        return f"{self.name}, {'row' if self.format == 'parquet' else 'line'} {line}"

    def check_unchanged(self) -> None:
        dataclasses.replace(self.file, digest=self.digest).checked()

    def text(self, part: Part, boundary: Boundary) -> Iterator[str]:
        chunks = self._bytes(part, boundary)
        return text.decoded(chunks, self.encoding, at_start=not part.index)

    def tables(self, columns: Columns, part: Part) -> Iterator[Table]:
        if self.format == "text":
            raise DataError(f'{self.name} is read as plain text, which has no columns. Set format, such as "jsonl".')
        if self.format == "parquet":
            self._refuse_pointer()
            return parquet_tables(self.file, columns, part.index, part.count)
        if self.format == "jsonl" and text.is_utf8(self.encoding):
            return jsonl_tables(self._bytes(part, after_line_end), columns)
        chunks = self.text(part, after_line_end)
        if self.format == "jsonl":
            return jsonl_tables((chunk.encode() for chunk in chunks), columns)
        return json_tables(chunks, columns) if self.format == "json" else csv_tables(chunks, columns, self.format)

    def _refuse_pointer(self) -> None:
        if self.size < _POINTER_BYTES:
            refuse_lfs_pointer(self.file.read(0, self.size))

    def _bytes(self, part: Part, boundary: Boundary) -> Iterator[bytes]:
        if self.compression:
            self._refuse_pointer()
        for number, chunk in enumerate(self._chunks(part, boundary)):
            if not number and not part.index:
                refuse_what_is_no_text(chunk, self.encoding)
            yield chunk

    def _chunks(self, part: Part, boundary: Boundary) -> Iterator[bytes]:
        part.start, part.stop, part.lines = 0, self.size, 0
        if part.count == 1:
            yield from text.byte_chunks(self.file, self.compression)
            return

        def start_of(index: int) -> int | None:
            """None if the part has no place to start at, and so is read by the one before it."""
            if index in (0, part.count):
                return self.size if index else 0
            at = self.size * index // part.count
            found = boundary(self.file.read(at, min(at + text.CHUNK_BYTES, self.size * (index + 1) // part.count)))
            return None if found is None else at + found

        if (start := start_of(part.index)) is not None:
            later = map(start_of, range(part.index + 1, part.count + 1))
            part.start, part.stop = start, next(at for at in later if at is not None)
            for chunk in text.byte_chunks(self.file, "", part.start, part.stop):
                part.lines += text.count_lines(chunk)
                yield chunk


def after_line_end(data: bytes) -> int | None:
    return data.find(b"\n") + 1 or None


def formats_of(files: Sequence[File], format: Format | None) -> list[Format]:
    if format is not None:
        return [format] * len(files)
    found = [extensions(file.name)[0] for file in files]
    for file, extension in zip(files, found):
        if extension in NOT_TEXT:
            raise DataError(
                f"{file.name} is not text, JSON, CSV or Parquet. Convert it, or leave it out with a glob. "
                "Token files are for Shards. If only the name is wrong, set format."
            )
    odd = [
        file.name for file, extension in zip(files, found) if extension not in (*TABLE_FORMATS, ".txt") and file.size
    ]
    if odd and any(extension in TABLE_FORMATS for extension in found):
        warnings.warn(
            f"{len(odd)} file(s) beside the tables are read as plain text, such as {odd[0]}. "
            "If they are not data, leave them out with a glob.",
            stacklevel=2,
        )
    return [TABLE_FORMATS.get(extension, "text") for extension in found]


def jobs_of(inputs: Sequence[Input]) -> list[list[Part]]:
    jobs: list[list[Part]] = []
    is_open = False
    for input in inputs:
        if len(inputs) > BUNDLE_ABOVE and input.size < _SMALL_BYTES:
            if not is_open:
                jobs.append([])
            jobs[-1].append(Part(input))
            # Content decides where a bundle ends, so a change leaves the other bundles as they are.
            is_open = int(input.digest[:8], 16) % _BUNDLE_FILES != 0 and len(jobs[-1]) < 8 * _BUNDLE_FILES
        else:
            count, is_open = input.parts(), False
            jobs += [[Part(input, index, count)] for index in range(count)]
    return jobs
