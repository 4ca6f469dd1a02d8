"""Bytes to text, in bounded memory."""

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
CHUNK_BYTES = 1 << 20
ROW_BYTES = 64 << 20
"""The limit on one row."""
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
    """A fault at a line, counted from where the reader started. Whoever knows the file makes it a DataError."""

    def __init__(self, line: int, problem: str, column: int | None = None) -> None:
        self.line, self.problem, self.column = line, problem, column


class FileError(LineError):
    """A fault of a whole file. Its problem is a sentence that goes on from the file's name."""

    def __init__(self, problem: str) -> None:
        super().__init__(0, problem)


def too_long(line: int, hint: str = "") -> LineError:
    return LineError(line, f"this row is larger than the limit of {ROW_BYTES >> 20} MiB. Split it up.{hint}")


def has_no_gap(text: str) -> bool:
    """Whether some stretch of it is past `WORD_CHARS`. One of half that length may be taken for such."""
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


def byte_chunks(
    file: File, compression: str, start: int = 0, stop: int | None = None, request_bytes: int = REQUEST_BYTES
) -> Iterator[bytes]:
    """The file's content. `start` and `stop` are for files that are not compressed."""
    with file.open(request_bytes, stop) as raw, contextlib.ExitStack() as cleanup:
        if not compression or not file.size:
            if start:
                raw.seek(start)
            stop = file.size if stop is None else stop
            for at in range(start, stop, CHUNK_BYTES):
                yield raw.read(min(CHUNK_BYTES, stop - at))
            return
        try:
            stream = cleanup.enter_context(DECOMPRESSORS[compression](raw))
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise FileError(f"is not a whole {compression} file ({error}). Fetch or write it again.") from None


def decoded(chunks: Iterator[bytes], encoding: str, at_start: bool = True) -> Iterator[str]:
    """Text without a leading BOM, and with "\\n" for every kind of line end."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    lines = 0
    try:
        for chunk in chunks:
            if text := decoder.decode(chunk):
                yield text.removeprefix("\ufeff") if at_start else text
                at_start = False
                lines += count_lines(chunk) if is_utf8(encoding) else text.count("\n")
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            lines += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise undecodable(lines + 1, error, encoding) from None


def undecodable(line: int, error: UnicodeError, encoding: str) -> LineError:
    what = f"byte 0x{error.object[error.start]:02x}" if isinstance(error, UnicodeDecodeError) else "this"
    fix = 'Set encoding to what the file was saved in, such as "cp1252" or "utf-16".'
    return LineError(line, f"{what} is not valid {encoding}. {fix}")


def with_plain_line_ends(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """What `decoded` does to line ends, for UTF-8 that is decoded a line at a time."""
    after_return = False
    for chunk in chunks:
        chunk, after_return = chunk.removeprefix(b"\n") if after_return else chunk, chunk.endswith(b"\r")
        yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def line_batches(chunks: Iterator[bytes], reject: Callable[[LineError], None]) -> Iterator[tuple[int, list[bytes]]]:
    """The number of a line, and some lines from there on. A line that is too long is rejected, and comes out blank."""
    line, size = 1, 0
    held: list[bytes] = []
    for chunk in filter(None, chunks):
        lines = io.BytesIO(chunk).readlines()  # several times as fast as bytes.split
        if size <= ROW_BYTES < size + len(lines[0]):
            reject(too_long(line))
        size += len(lines[0])
        held = [*held, lines[0]] if size <= ROW_BYTES else []
        if lines[0].endswith(b"\n"):
            lines[0] = b"".join(held) or b"\n"
            held = [] if lines[-1].endswith(b"\n") else [lines.pop()]
            size = sum(map(len, held))
            yield line, lines
            line += len(lines)
    if held:
        yield line, [b"".join(held)]
