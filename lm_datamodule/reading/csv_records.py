"""Records of CSV and TSV files. Cells stay as they were typed."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lm_datamodule.reading import text
from lm_datamodule.reading.columns import Table, match, no_column
from lm_datamodule.reading.picker import Picker
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.values import ABSENT, Blank

_BLANK = Blank()
_HEADER_LINES = 50
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|", "tsv-unquoted": "\t"}
_UNQUOTED = ' If quotes are ordinary text in this file, set format="tsv-unquoted".'


@dataclass
class _Cells:
    """Records of cells under a header, as `Records`."""

    are_cells = True

    header: list[str]
    records: list[list[str]]

    def values(self, name: str) -> list[Any]:
        if (key := match(name, self.header)) is None:
            return [ABSENT] * len(self.records)
        place = self.header.index(key)
        return [record[place] or _BLANK for record in self.records]

    def keys(self, number: int) -> list[str]:
        return self.header

    def all_keys(self) -> list[str]:
        return self.header

    def dicts(self) -> list[dict[str, Any]]:
        return [
            {name: cell or _BLANK for name, cell in zip(self.header, record) if name.strip()} for record in self.records
        ]

    def take(self, numbers: list[int]) -> "_Cells":
        return _Cells(self.header, [self.records[number] for number in numbers])

    def ids(self, lines: Sequence[int]) -> Sequence[int]:
        return lines


class _Lines:
    """The lines for a CSV parser. After a bad record it can go back, so that a stray quote costs only its own line."""

    def __init__(self, lines: Iterator[bytes], number: int) -> None:
        self._rest = lines
        self._again: list[bytes] = []
        self.number = number
        """The number of the record's first line."""
        self.taken: list[bytes] = []
        """The lines of the record that is being parsed."""
        self.undecodable: LineError | None = None

    def __iter__(self) -> Iterator[str]:
        again, taken = self._again, self.taken
        while line := again.pop() if again else next(self._rest, b""):
            taken.append(line)
            try:
                decoded = line.decode()
            except UnicodeDecodeError as error:
                decoded = line.decode(errors="replace")
                self.undecodable = self.undecodable or text.undecodable(self.number + len(taken) - 1, error, "utf-8")
            yield decoded

    def next_record(self) -> None:
        self.number, self.undecodable = self.number + len(self.taken), None
        self.taken.clear()

    def next_line(self) -> None:
        self._again += self.taken[:0:-1]
        del self.taken[1:]
        self.next_record()


def csv_tables(buffers: Iterator[bytes], picker: Picker, format: str) -> Iterator[Table]:
    """`buffers` are UTF-8."""
    if csv.field_size_limit() < text.RECORD_BYTES:
        csv.field_size_limit(text.RECORD_BYTES)
    rest = itertools.chain.from_iterable(batch for _, batch in text.line_batches(buffers, picker.reject))
    raw_top = list(itertools.islice(rest, _HEADER_LINES))
    top = [line.decode("utf-8-sig", "replace") for line in raw_top]
    if not "".join(top).strip(" \n" + _DELIMITERS[format]):
        return
    skipped, delimiter, header = _find_header(top, picker, _DELIMITERS[format])
    dialect = {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_NONE if format == "tsv-unquoted" else csv.QUOTE_MINIMAL,
        "skipinitialspace": top[skipped - 1].count(delimiter + " ") == len(header) - 1 > 0,  # as in "a, b, c"
    }
    lines = _Lines(itertools.chain(raw_top[skipped:], rest), skipped + 1)
    records, numbers, size = [], [], 0
    for number, cells, length in _rows(lines, header, dialect, picker, doubts_quotes=format == "tsv"):
        records.append(cells)
        numbers.append(number)
        if (size := size + length) > text.READ_BYTES:
            yield picker.table(_Cells(header, records), numbers)
            records, numbers, size = [], [], 0
    yield picker.table(_Cells(header, records), numbers)


def _rows(
    lines: _Lines, header: list[str], dialect: dict[str, Any], picker: Picker, doubts_quotes: bool
) -> Iterator[tuple[int, list[str], int]]:
    """The line, the cells and the characters of each record that is neither blank nor bad."""
    width, delimiter = max(i for i, name in enumerate(header) if name.strip()) + 1, dialect["delimiter"]
    hint = _UNQUOTED if delimiter == "\t" else ""
    while True:
        try:
            for cells in csv.reader(lines, strict=True, **dialect):
                whole = "".join(cells)
                if doubts_quotes and len(lines.taken) > 1 and _are_whole_records(lines.taken, width):
                    raise csv.Error(f"it joins {len(lines.taken)} lines that each have all their cells")
                if lines.undecodable:
                    picker.reject(lines.undecodable)
                elif not whole.strip() or (cells == header and width > 1):  # joined files repeat their header
                    pass
                elif len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
                    fix = f"Fix the row, or put quotes around a cell that holds {delimiter!r}."
                    fix += hint if len(lines.taken) > 1 else ""
                    picker.reject(
                        LineError(lines.number, f"this row has {len(cells)} cells and the header has {width}. {fix}")
                    )
                else:
                    yield lines.number, cells, len(whole)
                lines.next_record()
            return
        except csv.Error as error:
            meant = ' If they are meant, set format="csv".' if "it joins" in str(error) else ""
            stray = LineError(lines.number, f"a quote is stray or never closed ({error}). Fix the row.{hint}{meant}")
            picker.reject(text.too_long(lines.number) if "field limit" in str(error) else stray)
            lines.next_line()


def _are_whole_records(lines: list[bytes], width: int) -> bool:
    return width > 1 and all(line.count(b"\t") == width - 1 for line in lines if not line.isspace())


def _find_header(lines: list[str], picker: Picker, delimiters: str) -> tuple[int, str, list[str]]:
    """The first line that names every column, under any of the delimiters. What stands above it is a title."""
    best: tuple[tuple[int, int], int, str, list[str]] = ((-1, 0), 1, delimiters[0], [])
    widest = dict.fromkeys(delimiters, 0)
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
            found = sum(match(name, cells) is not None for name in picker.all_names)
            filled = sum(bool(cell.strip()) for cell in cells)
            is_whole = picker.lacking(cells) is None and (found > 0 or not picker.columns.reads_all)
            # One name may also be a cell of data: a line as full as this one came before it, and was the header.
            is_late = len(cells) > 1 and widest[delimiter] >= max(2, filled)
            if is_whole and (found > 1 or not is_late):
                return number, delimiter, cells
            # For the message: the line with the most of the columns, or else the first with several cells.
            widest[delimiter] = max(widest[delimiter], filled)
            if not is_whole and (score := (found, min(2, filled))) > best[0]:
                best = (score, number, delimiter, cells)
    _, number, delimiter, cells = best
    if picker.lacking(cells) is None:  # a transform may need none of the columns by name
        return number, delimiter, cells
    raise LineError(number, no_column(str(picker.lacking(cells)), cells))
