"""Rows of JSONL and JSON files."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from lm_datamodule.reading import text
from lm_datamodule.reading.columns import Columns, Table, match, plain_table, table_of
from lm_datamodule.reading.text import LineError

# Numbers keep their spelling: 1.50 stays "1.50".
_AS_TYPED = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|items|examples)"\s*:\s*(?=\[\s*\{)')


def jsonl_tables(chunks: Iterator[bytes], columns: Columns) -> Iterator[Table]:
    """`chunks` are UTF-8."""
    for first, lines in text.line_batches(chunks):
        table = None
        with contextlib.suppress(orjson.JSONDecodeError):
            table = plain_table(list(map(orjson.loads, lines)), range(first, first + len(lines)), columns)
        if table is None:
            filled = {number: row for number, line in enumerate(lines, first) if (row := _decode(line, number))}
            table = table_of([_parse(row, number) for number, row in filled.items()], list(filled), columns)
        yield table


def _decode(line: bytes, number: int) -> str:
    try:
        return line.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise text.undecodable(number, error, "utf-8") from None


def _parse(row: str, number: int) -> Any:
    try:
        return _AS_TYPED.decode(row)
    except (json.JSONDecodeError, RecursionError) as error:
        raise LineError(
            number, f'{_broken(error)} Fix or remove the line. If rows span several lines, set format="json".'
        ) from None


def _broken(error: Exception) -> str:
    return f"this is not valid JSON ({error.msg if isinstance(error, json.JSONDecodeError) else 'nested too deep'})."


def json_tables(chunks: Iterator[str], columns: Columns) -> Iterator[Table]:
    """The rows of a list, of an object that wraps one list, or of objects one after another."""
    scanner = _Scanner(chunks)
    rows, lines, mark = [], [], 0
    for line, row in scanner.rows(columns):
        rows.append(row)
        lines.append(line)
        if scanner.read > mark + text.CHUNK_BYTES:
            yield table_of(rows, lines, columns)
            rows, lines, mark = [], [], scanner.read
    yield table_of(rows, lines, columns)


class _Scanner:
    """Parses one value at a time, so that a list of any length takes the memory of one row."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._at, self._line = chunks, "", 0, 1
        self.read = 0

    def rows(self, columns: Columns) -> Iterator[tuple[int, Any]]:
        names = [name.partition(".")[0] for name in (*columns.names, columns.other_name) if name]
        is_first = True
        while char := self._peek():
            wrapper = _WRAPPER.match(self._text, self._at) if is_first else None
            if char == "[":
                yield from self._list()
            elif wrapper and wrapper[1] not in names:  # it may be larger than a row
                self._move(wrapper.end())
                yield from self._list()
                rest = {}
                while self._expect(",}") == ",":
                    key, _ = self._value(), self._expect(":")
                    rest[str(key)] = self._value()
                if self._peek() or _is_row(rest, names) or _lists_of_rows(rest):
                    raise LineError(
                        self._line,
                        f'it is not clear which are the rows: those under "{wrapper[1]}", or others. '
                        'Save them as one list, or if each line is a row, set format="jsonl".',
                    )
            else:
                line, value = self._line, self._value()
                may_wrap = is_first and not self._peek() and isinstance(value, dict) and not _is_row(value, names)
                lists = _lists_of_rows(value) if may_wrap else []
                yield from ((line, row) for row in (lists[0] if len(lists) == 1 else [value]))
            is_first = False

    def _list(self) -> Iterator[tuple[int, Any]]:
        self._expect("[")
        while self._peek() != "]":
            yield self._line, self._value()
            if self._expect(",]") == "]":
                return
        self._expect("]")

    def _more(self) -> bool:
        """Double what is held, so that a long value is parsed only a few times."""
        held = [self._text[self._at :]]
        size = len(held[0])
        for chunk in self._chunks:
            held.append(chunk)
            self.read += len(chunk)
            if (size := size + len(chunk)) > 2 * len(held[0]):
                break
        self._text, self._at = "".join(held), 0
        return size > len(held[0])

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _peek(self) -> str:
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _expect(self, chars: str) -> str:
        if not (char := self._peek()) or char not in chars:
            raise LineError(self._line, f"this is not valid JSON (expected {' or '.join(chars)}). Fix the file.")
        self._at += 1
        return char

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _AS_TYPED.raw_decode(self._text, self._at)
            except RecursionError as error:
                raise LineError(self._line, f"{_broken(error)} Fix the file.") from None
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                is_cut_short = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if is_cut_short and len(self._text) - self._at > text.ROW_BYTES:
                    raise text.too_long(self._line) from None
                if not (is_cut_short and self._more()):
                    raise LineError(line, f"{_broken(error)} Fix the file.") from None
            else:
                if end - self._at > text.ROW_BYTES:
                    raise text.too_long(self._line)
                self._move(end)
                return value


def _is_row(value: dict[str, Any], names: list[str]) -> bool:
    return any(match(name, value) is not None for name in names)


def _lists_of_rows(value: dict[str, Any]) -> list[list[Any]]:
    return [inner for inner in value.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
