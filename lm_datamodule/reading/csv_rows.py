"""Rows of CSV and TSV files. Cells stay as they were typed."""

import csv
import itertools
from collections.abc import Iterator

from lm_datamodule.reading import text
from lm_datamodule.reading.columns import Columns, Table, match, missing
from lm_datamodule.reading.text import LineError

_HEADER_LINES = 50
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|", "tsv-unquoted": "\t"}


def csv_tables(chunks: Iterator[str], columns: Columns, format: str) -> Iterator[Table]:
    if csv.field_size_limit() < text.ROW_BYTES:
        csv.field_size_limit(text.ROW_BYTES)
    batches = text.line_batches(chunk.encode() for chunk in chunks)
    lines = (line.decode() for _, batch in batches for line in batch)
    top = list(itertools.islice(lines, _HEADER_LINES))
    if not "".join(top).strip(" \n" + _DELIMITERS[format]):
        return
    skipped, delimiter, header = _find_header(top, columns, _DELIMITERS[format])
    places = [header.index(str(match(name, header))) for name in columns.names]
    width = max(i for i, name in enumerate(header) if name.strip()) + 1
    reader = csv.reader(
        itertools.chain(top[skipped:], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if format == "tsv-unquoted" else csv.QUOTE_MINIMAL,
        skipinitialspace=top[skipped - 1].count(delimiter + " ") == len(header) - 1 > 0,  # as in "a, b, c"
        strict=True,
    )
    rows, numbers, size, line = [], [], 0, skipped + 1
    try:
        for cells in reader:
            whole = "".join(cells)
            if whole.strip() and not (cells == header and width > 1):  # joined files repeat their header
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise LineError(
                        line,
                        f"this row has {len(cells)} cells and the header has {width}. "
                        f"Fix the row, or put quotes around a cell that holds {delimiter!r}.",
                    )
                rows.append(cells)
                numbers.append(line)
                if (size := size + len(whole)) > text.CHUNK_BYTES:
                    yield Table(numbers, [[row[place] for row in rows] for place in places])
                    rows, numbers, size = [], [], 0
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise text.too_long(line) from None
        hint = ' If quotes are ordinary text in this file, set format="tsv-unquoted".' if delimiter == "\t" else ""
        raise LineError(line, f"a quote is stray or never closed ({error!s}). Fix the row.{hint}") from None
    yield Table(numbers, [[row[place] for row in rows] for place in places])


def _find_header(lines: list[str], columns: Columns, delimiters: str) -> tuple[int, str, list[str]]:
    """The first line that names every column, under any of the delimiters. What stands above it is a title."""
    best: tuple[tuple[int, int], int, list[str]] = ((-1, 0), 1, [])
    widest = dict.fromkeys(delimiters, 0)
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
            found = sum(match(name, cells) is not None for name in columns.names)
            filled = sum(bool(cell.strip()) for cell in cells)
            # One name may also be a cell of data: a line as full as this one came before it, and was the header.
            is_late = len(cells) > 1 and widest[delimiter] >= max(2, filled)
            if found == len(columns.names) and (found > 1 or not is_late):
                return number, delimiter, cells
            # For the message: the line with the most of the columns, or else the first with several cells.
            widest[delimiter] = max(widest[delimiter], filled)
            if found < len(columns.names) and (score := (found, min(2, filled))) > best[0]:
                best = (score, number, cells)
    _, number, cells = best
    raise missing(next(name for name in columns.names if match(name, cells) is None), cells, number)
