"""Finds the rows in a JSON file, in the memory of one row wherever the file is a list."""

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


def json_rows(chunks: Iterator[str], picker: Picker) -> Iterator[tuple[list[int], list[Any]]]:
    """Some rows at a time, with their lines."""
    scanner = _Scanner(chunks, JSON_AS_SPELT if picker.columns.as_text else JSON)
    rows, lines, mark = [], [], 0
    for line, row in _rows(scanner, picker):
        rows.append(row)
        lines.append(line)
        if scanner.read > mark + text.CHUNK_BYTES:
            yield lines, rows
            rows, lines, mark = [], [], scanner.read
    yield lines, rows


def not_json(error: Exception) -> str:
    reason = error.msg if isinstance(error, json.JSONDecodeError) else "nested too deep, or a number too long"
    return f"this is not valid JSON ({reason})."


def _rows(scanner: "_Scanner", picker: Picker) -> Iterator[tuple[int, Any]]:
    """Those of lists, of an object that holds a whole table, or of objects one after another."""
    is_first = True
    while char := scanner.peek():
        wrapper = scanner.match(_WRAPPER) if is_first else None
        if char == "[":
            yield from _listed(scanner)
        elif wrapper and not _has_a_column({wrapper[1]: None}, picker):  # it may be larger than a row
            scanner.move(wrapper.end())
            yield from scanner.items()
            rest = {}
            while scanner.expect(",}") == ",":
                key, _ = scanner.value(), scanner.expect(":")
                rest[str(key)] = scanner.value()
            if scanner.peek() or _has_a_column(rest, picker) or _lists_of_rows(rest):
                raise LineError(
                    scanner.line,
                    f'it is not clear which are the rows: those under "{wrapper[1]}", or others. '
                    'Save them as one list, or if each line is a row, set format="jsonl".',
                )
        else:
            line, value = scanner.line, scanner.value(_WHOLE_TABLE if is_first else "")
            is_alone = is_first and not scanner.peek() and isinstance(value, dict)
            yield from ((line, row) for row in (_rows_within(value, picker) if is_alone else [value]))
        is_first = False


def _listed(scanner: "_Scanner") -> Iterator[tuple[int, Any]]:
    """A list that starts with a string has just the column "text"."""
    is_of_texts = None
    for line, item in scanner.items():
        is_of_texts = isinstance(item, str) if is_of_texts is None else is_of_texts
        yield line, {"text": item} if is_of_texts and not isinstance(item, dict) else item


def _rows_within(whole: dict[str, Any], picker: Picker) -> list[Any]:
    """The rows of a file that is one object. It may be any of the forms that pandas writes, or just one row."""
    parts = list(whole.values())
    if _has_a_column(whole, picker):
        if _is_a_row(whole, picker):
            return [whole]
        if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
            return [dict(zip(whole, row)) for row in zip(*parts)]
        if all(isinstance(part, dict) for part in parts):
            index = list(dict.fromkeys(key for part in parts for key in part))
            if all(map(str.isdecimal, index)) or (len(parts) > 1 and all(len(part) == len(index) for part in parts)):
                return [{name: column.get(key) for name, column in whole.items()} for key in index]
        return [whole]
    names, cells = whole.get("columns"), whole.get("data")
    if isinstance(names, list) and isinstance(cells, list) and all(isinstance(row, list) for row in cells):
        return [dict(zip(map(str, names), row)) for row in cells]
    if len(lists := _lists_of_rows(whole)) == 1:
        return lists[0]
    is_by_key = parts and all(isinstance(part, dict) and _has_a_column(part, picker) for part in parts)
    return parts if is_by_key else [whole]


def _has_a_column(value: dict[str, Any], picker: Picker) -> bool:
    return any(path_to(name, value) for name in picker.columns.names)


def _is_a_row(value: dict[str, Any], picker: Picker) -> bool:
    """Whether the first wanted column that it has holds one row's value, and not a column of them."""
    key, *steps = next(path for name in picker.columns.names if (path := path_to(name, value)))
    (cell,) = reach([value[key]], steps)
    if isinstance(cell, list) and not picker.columns.as_text:
        return not any(isinstance(item, list | str) for item in cell)
    return cell is not ABSENT and not isinstance(cell, list | dict)


def _lists_of_rows(value: dict[str, Any]) -> list[list[Any]]:
    return [inner for inner in value.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]


class _Scanner:
    """Parses one value at a time."""

    def __init__(self, chunks: Iterator[str], decoder: json.JSONDecoder) -> None:
        self._chunks, self._decoder, self._text, self._at = chunks, decoder, "", 0
        self.line, self.read = 1, 0

    def items(self) -> Iterator[tuple[int, Any]]:
        """Those of a list, with their lines."""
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
        while True:
            self.move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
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
                if is_cut_short and len(self._text) - self._at > text.ROW_BYTES:
                    raise text.too_long(self.line, hint_if_too_long) from None
                if not (is_cut_short and self._more()):
                    raise LineError(line, f"{not_json(error)} Fix the file.") from None
            except (ValueError, RecursionError) as error:
                raise LineError(self.line, f"{not_json(error)} Fix the file.") from None
            else:
                if end - self._at > text.ROW_BYTES:
                    raise text.too_long(self.line, hint_if_too_long)
                self.move(end)
                return value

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
