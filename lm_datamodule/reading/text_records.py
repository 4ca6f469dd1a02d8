"""The files, lines or paragraphs of plain text, as records with the one column "text"."""

import itertools
import re
from collections.abc import Iterator

from lm_datamodule.reading import text
from lm_datamodule.reading.columns import Table
from lm_datamodule.reading.json_records import Objects
from lm_datamodule.reading.picker import Picker

_MARKER = text.END_OF_TEXT.encode()
_BLANK_LINE = re.compile(rb"\n[ \t\r]*\n")


def after_blank_line(data: bytes) -> int | None:
    return found.end() if (found := _BLANK_LINE.search(data)) else None


def after_marker(data: bytes) -> int | None:
    return data.find(_MARKER) + len(_MARKER) if _MARKER in data else None


def file_tables(buffers: Iterator[str], picker: Picker) -> Iterator[Table]:
    """A document is a whole file, or what stands between its end-of-text markers."""
    held, line = "", 1
    for buffer in itertools.chain(buffers, [text.END_OF_TEXT]):
        *ended, held = (held + buffer).split(text.END_OF_TEXT)
        if len(held) > text.RECORD_BYTES:
            raise text.too_long(line, ' Or set document="paragraph".')
        lines = list(itertools.accumulate((document.count("\n") for document in ended), initial=line))
        kept, line = [number for number, document in enumerate(ended) if document.strip("\n")], lines[-1]
        yield picker.table(Objects([{"text": ended[number]} for number in kept]), [lines[number] for number in kept])


def text_tables(buffers: Iterator[bytes], picker: Picker, by_paragraph: bool) -> Iterator[Table]:
    """`buffers` are UTF-8. Blank lines are no documents, and a document's last line end is not part of it."""
    batches = text.line_batches(buffers, picker.reject)
    numbered = _paragraphs(batches, picker) if by_paragraph else (enumerate(lines, first) for first, lines in batches)
    for batch in numbered:
        records, lines = [], []
        for line, content in batch:
            try:
                whole = content.decode("utf-8-sig" if line == 1 else "utf-8")
            except UnicodeDecodeError as error:
                picker.reject(text.undecodable(line + content.count(b"\n", 0, error.start), error, "utf-8"))
                continue
            for document in whole.split(text.END_OF_TEXT):
                if document and not document.isspace():
                    records.append({"text": document.strip("\n")})
                    lines.append(line)
                line += document.count("\n")
        yield picker.table(Objects(records), lines)


def _paragraphs(batches: Iterator[tuple[int, list[bytes]]], picker: Picker) -> Iterator[list[tuple[int, bytes]]]:
    held: list[bytes] = []
    start = size = 0
    for first, lines in batches:
        ended = []
        for number, line in enumerate(lines, first):
            if line.isspace():
                ended += [(start, b"".join(held))] if held else []
                held, size = [], 0
            elif size <= text.RECORD_BYTES:
                start, size = start if size else number, size + len(line)
                held.append(line)
                if size > text.RECORD_BYTES:
                    held = []
                    picker.reject(text.too_long(start, ' If no blank lines divide it, set document="line".'))
        yield ended
    yield [(start, b"".join(held))]
