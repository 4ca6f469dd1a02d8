"""Finds the records in a JSON file. Where the file is a list, only one record at a time is parsed in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lm_datamodule.reading import text
from lm_datamodule.reading.columns import path_to, reach
from lm_datamodule.reading.picker import Picker
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.values import ABSENT, JSON, JSON_AS_SPELT

_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|items|examples)"\s*:\s*(?=\[\s*\{)')
_WHOLE_TABLE = ' If it is a whole table, save that as JSONL. In pandas: to_json(orient="records", lines=True).'


def json_records(buffers: Iterator[str], picker: Picker) -> Iterator[tuple[list[int], list[Any]]]:
    """Yield the lines and the values of some records at a time."""
    scanner = _Scanner(buffers, JSON_AS_SPELT if picker.columns.as_text else JSON)
    records, lines, yielded_at = [], [], 0
    for line, record in _records(scanner, picker):
        records.append(record)
        lines.append(line)
        if scanner.chars_read > yielded_at + text.READ_BYTES:
            yield lines, records
            records, lines, yielded_at = [], [], scanner.chars_read
    yield lines, records


def not_json(error: Exception) -> str:
    reason = error.msg if isinstance(error, json.JSONDecodeError) else "nested too deep, or a number too long"
    return f"this is not valid JSON ({reason})."


def _records(scanner: "_Scanner", picker: Picker) -> Iterator[tuple[int, Any]]:
    """Yield each record with its line: from lists, from an object that holds a table, or from a run of objects."""
    is_first = True
    while char := scanner.peek():
        wrapper = scanner.match(_WRAPPER) if is_first else None
        if char == "[":
            yield from _records_in_list(scanner)
        elif wrapper and not _has_a_column({wrapper[1]: None}, picker):
            yield from _records_in_wrapper(scanner, wrapper, picker)
        else:
            line, value = scanner.line, scanner.value(_WHOLE_TABLE if is_first else "")
            is_alone = is_first and not scanner.peek() and isinstance(value, dict)
            for record in _records_in_object(value, picker) if is_alone else [value]:
                yield line, record
        is_first = False


def _records_in_wrapper(scanner: "_Scanner", wrapper: re.Match[str], picker: Picker) -> Iterator[tuple[int, Any]]:
    """Yield the records of a file like {"data": [...]} one by one, since the whole may be too large to parse."""
    scanner.move(wrapper.end())
    yield from scanner.items()
    rest = {}
    while scanner.expect(",}") == ",":
        key = scanner.value()
        scanner.expect(":")
        rest[str(key)] = scanner.value()
    if scanner.peek() or _has_a_column(rest, picker) or _lists_of_records(rest):
        raise LineError(
            scanner.line,
            f'it is not clear which are the rows: those under "{wrapper[1]}", or others. '
            'Save them as one list, or if each line is a row, set format="jsonl".',
        )


def _records_in_list(scanner: "_Scanner") -> Iterator[tuple[int, Any]]:
    """Yield the items of a list as records. A list that starts with a string has just the column "text"."""
    is_of_texts = None
    for line, item in scanner.items():
        is_of_texts = isinstance(item, str) if is_of_texts is None else is_of_texts
        yield line, {"text": item} if is_of_texts and not isinstance(item, dict) else item


def _records_in_object(whole: dict[str, Any], picker: Picker) -> list[Any]:
    """Return the records of a file that is one object: any of the forms that pandas writes, or just one record."""
    if _has_a_column(whole, picker):
        return [whole] if _is_a_record(whole, picker) else _records_in_columns(whole)
    names, cells = whole.get("columns"), whole.get("data")
    if isinstance(names, list) and isinstance(cells, list) and all(isinstance(values, list) for values in cells):
        return [dict(zip(map(str, names), values)) for values in cells]
    if len(lists := _lists_of_records(whole)) == 1:
        return lists[0]
    values = list(whole.values())
    is_by_key = values and all(isinstance(value, dict) and _has_a_column(value, picker) for value in values)
    return values if is_by_key else [whole]


def _records_in_columns(whole: dict[str, Any]) -> list[Any]:
    """Return the records of a table whose columns are lists, or mappings by index. Anything else is one record."""
    columns = list(whole.values())
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(whole, values)) for values in zip(*columns)]
    if all(isinstance(column, dict) for column in columns):
        index = list(dict.fromkeys(key for column in columns for key in column))
        have_same_keys = len(columns) > 1 and all(len(column) == len(index) for column in columns)
        if have_same_keys or all(map(str.isdecimal, index)):
            return [{name: column.get(key) for name, column in whole.items()} for key in index]
    return [whole]


def _has_a_column(value: dict[str, Any], picker: Picker) -> bool:
    return any(path_to(name, value) for name in picker.columns.names)


def _is_a_record(value: dict[str, Any], picker: Picker) -> bool:
    """Whether the first wanted column that the object has holds one record's value, and not a column of them."""
    key, *steps = next(path for name in picker.columns.names if (path := path_to(name, value)))
    (cell,) = reach([value[key]], steps)
    if isinstance(cell, list) and not picker.columns.as_text:
        return not any(isinstance(item, list | str) for item in cell)
    return cell is not ABSENT and not isinstance(cell, list | dict)


def _lists_of_records(value: dict[str, Any]) -> list[list[Any]]:
    return [inner for inner in value.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]


class _Scanner:
    """Parses one JSON value at a time from buffers of text, and counts lines."""

    def __init__(self, buffers: Iterator[str], decoder: json.JSONDecoder) -> None:
        self._buffers, self._decoder, self._text, self._at = buffers, decoder, "", 0
        self.line, self.chars_read = 1, 0

    def items(self) -> Iterator[tuple[int, Any]]:
        """Yield each item of the list that comes next, with its line."""
        self.expect("[")
        while self.peek() != "]":
            yield self.line, self.value()
            if self.expect(",]") == "]":
                return
        self.expect("]")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self._text, self._at)

    def move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while True:
            self.move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def expect(self, chars: str) -> str:
        if not (char := self.peek()) or char not in chars:
            raise LineError(self.line, f"this is not valid JSON (expected {' or '.join(chars)}). Fix the file.")
        self._at += 1
        return char

    def value(self, hint_if_too_long: str = "") -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                is_cut_short = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if is_cut_short and len(self._text) - self._at > text.RECORD_BYTES:
                    raise text.too_long(self.line, hint_if_too_long) from None
                if not (is_cut_short and self._read_more()):
                    raise LineError(line, f"{not_json(error)} Fix the file.") from None
            except (ValueError, RecursionError) as error:
                raise LineError(self.line, f"{not_json(error)} Fix the file.") from None
            else:
                if end - self._at > text.RECORD_BYTES:
                    raise text.too_long(self.line, hint_if_too_long)
                self.move(end)
                return value

    def _read_more(self) -> bool:
        """Double the text that is held, so that a long value is parsed only a few times. Return whether it grew."""
        held = [self._text[self._at :]]
        size = len(held[0])
        for buffer in self._buffers:
            held.append(buffer)
            self.chars_read += len(buffer)
            if (size := size + len(buffer)) > 2 * len(held[0]):
                break
        self._text, self._at = "".join(held), 0
        return size > len(held[0])
