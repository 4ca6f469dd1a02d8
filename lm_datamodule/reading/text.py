"""Decompresses and decodes a file's bytes into text, in bounded memory."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from lm_datamodule.base.storage import REQUEST_BYTES, File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

END_OF_TEXT = "<|endoftext|>"
"""In a plain text file, this ends a document."""
READ_BYTES = 1 << 20
RECORD_BYTES = 64 << 20
"""The limit on the size of one record."""
WORD_CHARS = 8 << 20
"""The limit on a stretch of text that has no place to cut it. A tokenizer needs 50 bytes for each character."""
_GAP = re.compile(r"\w\W|\S\s")

DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # `zstd --long=31` needs a window of 2 GiB, which a reader has to allow.
    **dict.fromkeys((".zst", ".zstd"), partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})),
}


class LineError(Exception):
    """A fault at a line, counted from where the reader started. The caller adds the file, in a DataError."""

    def __init__(self, line: int, problem: str, column: int | None = None) -> None:
        self.line, self.problem, self.column = line, problem, column


class FileError(LineError):
    """A fault of a whole file. Its problem is a sentence that goes on from the file's name."""

    def __init__(self, problem: str) -> None:
        super().__init__(0, problem)


def too_long(line: int, hint: str = "") -> LineError:
    return LineError(line, f"this row is larger than the limit of {RECORD_BYTES >> 20} MiB. Split it up.{hint}")


def has_no_gap(text: str) -> bool:
    """Whether the text runs for `WORD_CHARS` without a place to cut it. A run of half that length may count too."""
    step = WORD_CHARS // 2
    return any(not _GAP.search(text, at, at + step) for at in range(0, len(text) - step + 1, step))


def no_gap(line: int) -> LineError:
    return LineError(line, "there is no gap between words in millions of characters. Add some, or use Chars.")


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def count_lines(data: bytes) -> int:
    if len(data) < 1 << 13:
        return data.count(b"\n")
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # ten times as fast on long data


def byte_buffers(
    file: File, compression: str, start: int = 0, stop: int | None = None, request_bytes: int = REQUEST_BYTES
) -> Iterator[bytes]:
    """Yield the file's content, decompressed. `start` and `stop` are for files that are not compressed."""
    with file.open(request_bytes, stop) as raw, contextlib.ExitStack() as cleanup:
        if not compression or not file.size:
            if start:
                raw.seek(start)
            stop = file.size if stop is None else stop
            for at in range(start, stop, READ_BYTES):
                yield raw.read(min(READ_BYTES, stop - at))
            return
        try:
            stream = cleanup.enter_context(DECOMPRESSORS[compression](raw))
            while buffer := stream.read(READ_BYTES):
                yield buffer
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise FileError(f"is not a whole {compression} file ({error}). Fetch or write it again.") from None


def decoded(buffers: Iterator[bytes], encoding: str, at_start: bool = True) -> Iterator[str]:
    """Yield text without a leading BOM, and with "\\n" for every kind of line end."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    lines = 0
    try:
        for buffer in buffers:
            if text := decoder.decode(buffer):
                yield text.removeprefix("\ufeff") if at_start else text
                at_start = False
                lines += count_lines(buffer) if is_utf8(encoding) else text.count("\n")
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            lines += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise undecodable(lines + 1, error, encoding) from None


def undecodable(line: int, error: UnicodeError, encoding: str) -> LineError:
    what = f"byte 0x{error.object[error.start]:02x}" if isinstance(error, UnicodeDecodeError) else "this"
    fix = 'Set encoding to what the file was saved in, such as "cp1252" or "utf-16".'
    return LineError(line, f"{what} is not valid {encoding}. {fix}")


def with_plain_line_ends(buffers: Iterator[bytes]) -> Iterator[bytes]:
    """Convert line ends as `decoded` does, for UTF-8 that is decoded a line at a time."""
    is_after_return = False
    for buffer in buffers:
        ends_in_return = buffer.endswith(b"\r")
        if is_after_return:  # a "\r\n" may lie across two buffers
            buffer = buffer.removeprefix(b"\n")
        is_after_return = ends_in_return
        yield buffer.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in buffer else buffer


def line_batches(buffers: Iterator[bytes], reject: Callable[[LineError], None]) -> Iterator[tuple[int, list[bytes]]]:
    """Yield some lines at a time, with the number of the first. A line that is too long is rejected and left blank."""
    line, size = 1, 0
    held: list[bytes] = []  # the start of a line that has not ended yet, which has `size` bytes
    for buffer in filter(None, buffers):
        lines = io.BytesIO(buffer).readlines()  # several times as fast as bytes.split
        if size <= RECORD_BYTES < size + len(lines[0]):
            reject(too_long(line))
        size += len(lines[0])
        held = [*held, lines[0]] if size <= RECORD_BYTES else []
        if lines[0].endswith(b"\n"):
            lines[0] = b"".join(held) or b"\n"
            held = [] if lines[-1].endswith(b"\n") else [lines.pop()]
            size = sum(map(len, held))
            yield line, lines
            line += len(lines)
    if held:
        yield line, [b"".join(held)]
