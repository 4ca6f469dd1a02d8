"""Files and data sets behind one interface, and their division into chunks that are encoded and cached one by one."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from lm_datamodule.base.errors import DataError
from lm_datamodule.base.storage import REQUEST_BYTES
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.picker import Picker, RecordRules
from lm_datamodule.reading.read_stats import ReadStats
from lm_datamodule.reading.text import READ_BYTES, FileError, LineError

# Past this many files, small ones share entries: an entry costs a lock, two files and a map.
SHARE_ABOVE, SMALL_BYTES, _FILES_PER_CHUNK = 1000, 1 << 20, 128

T = TypeVar("T")


class StartAgain(Exception):
    """A file has turned out to be bad after some of it was encoded. Its stats say so, and the chunk starts again."""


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

    @property
    def rules(self) -> RecordRules: ...

    @property
    def partition(self) -> Mapping[str, str | None]:
        """The columns that its path gives."""

    def parts(self) -> int: ...

    def tables(self, picker: Picker, part: "InputPart") -> Iterator[Table]: ...

    def place(self, line: int, start: int = 0) -> str:
        """The name and the line, for a line that is counted from byte `start`."""

    def check_unchanged(self) -> None: ...


@dataclass(slots=True)
class InputPart:
    """One of the `count` parts of an input. Readers count lines from its start."""

    input: Input
    index: int = 0
    count: int = 1
    limit: int | None = None
    """For a sample: reading ends after the buffer of records or text that takes `bytes_read` to this."""
    bytes_read: float = 0
    """The bytes read so far, counted once decompressed and before any filter."""
    start: int = 0
    stop: int = 0
    """Its range of bytes, once it is being read."""
    lines: int = 0
    """The line ends read so far, where the input is cut by bytes."""
    parquet_bytes: int = 0
    """How much of a Parquet file its row groups take."""
    replay: Callable[[], Iterator[Table]] | None = None
    """Gives the tables that its transform has made already."""
    _stats: ReadStats | None = None

    @property
    def stats(self) -> ReadStats:
        """Made on first use, since the parts that the cache already has need none."""
        self._stats = self._stats or ReadStats()
        return self._stats

    @stats.setter
    def stats(self, stats: ReadStats) -> None:
        self._stats = stats

    @property
    def is_streamed(self) -> bool:
        return self.input.rules.is_streamed

    @property
    def is_past_limit(self) -> bool:
        return self.limit is not None and self.bytes_read >= self.limit

    @property
    def request_bytes(self) -> int:
        """How much of a remote file to ask for at once."""
        return REQUEST_BYTES if self.limit is None else READ_BYTES

    @property
    def covered_bytes(self) -> int:
        """How much of the input it stands for, once it has been read."""
        return self.input.size if self.count == 1 else self.parquet_bytes or self.stop - self.start

    def tables(self, columns: Columns) -> Iterator[Table]:
        if self.replay is not None:
            return self.replay()
        if (transform := self.input.rules.transform) is not None:
            return (table for _, table in transform.tables([self], columns))
        return self.untransformed(columns)

    def untransformed(self, columns: Columns) -> Iterator[Table]:
        return self.guarded(self._tables(columns))

    def guarded(self, items: Iterator[T]) -> Iterator[T]:
        """Yield what a reader makes of this part. If it fails, that is an error, or else the whole file is left out."""
        if self.stats.bad_file is not None:
            return
        has_begun = False
        with self.blamed():
            try:
                for item in items:
                    has_begun = True
                    yield item
            except LineError as error:
                if not self.input.rules.skips:
                    raise
                self.stats = ReadStats(bad_file=self._message(error).removeprefix(self.input.name))
                if has_begun:
                    raise StartAgain from None

    def reject(self, error: LineError) -> None:
        """Raise for, or count, a record that an encoder finds to be bad."""
        with self.blamed():
            self.input.rules.reject(error, self.stats)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn a `LineError` into a `DataError`."""
        try:
            yield
        except LineError as error:
            raise DataError(self._message(error) + self.input.rules.hint) from None

    def _message(self, error: LineError) -> str:
        """Return a message that names the file, and the line in the whole file."""
        if isinstance(error, FileError):
            return f"{self.input.name} {error.problem}"
        column = f", column {error.column}" if error.column else ""
        return f"{self.input.place(error.line, self.start)}{column}: {error.problem}"

    def _tables(self, columns: Columns) -> Iterator[Table]:
        picker = Picker(columns, self.input.rules, self.stats, self.input.partition)
        for table in self.input.tables(picker, self):
            if table.lines:
                yield table
            if self.is_past_limit:
                return
        if picker.unseen and self.count > 1:  # another part may have those columns
            picker = Picker(
                columns, dataclasses.replace(self.input.rules, on_error="skip"), ReadStats(), self.input.partition
            )
            for _ in self.input.tables(picker, InputPart(self.input)):
                if not picker.unseen:
                    break
            self.start = 0  # the picker's lines are now those of the whole file
        picker.check_all_were_seen()


def chunks_of(inputs: Sequence[Input]) -> list[list[InputPart]]:
    chunks: list[list[InputPart]] = []
    # A transform shares out the records of one chunk, so for it small files always share one.
    are_many, is_open = len(inputs) > SHARE_ABOVE or any(input.rules.transform for input in inputs[:1]), False
    for input in inputs:
        if are_many and input.size < SMALL_BYTES:
            if not is_open:
                chunks.append([])
            chunks[-1].append(InputPart(input))
            # Content decides where a chunk ends, so a change leaves the other chunks as they are.
            is_open = int(input.digest[:8], 16) % _FILES_PER_CHUNK != 0 and len(chunks[-1]) < 8 * _FILES_PER_CHUNK
        else:
            count, is_open = input.parts(), False
            chunks += [[InputPart(input, index, count)] for index in range(count)]
    return chunks
