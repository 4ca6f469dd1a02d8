"""Rows of JSONL and JSON files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from lm_datamodule.base.errors import brief
from lm_datamodule.base.hashing import byte_hashes
from lm_datamodule.reading import text
from lm_datamodule.reading.columns import Columns, Table, path_to, reach
from lm_datamodule.reading.json_document import json_rows, not_json
from lm_datamodule.reading.picker import Picker, RowRules
from lm_datamodule.reading.read_stats import ReadStats
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.values import ABSENT, JSON, JSON_AS_SPELT


@dataclass
class Objects:
    """Mappings as `Records`."""

    rows: list[dict[str, Any]]
    sources: Sequence[bytes] = ()
    """Each row's JSON, if orjson parsed it and so lost the spelling of its numbers."""
    spelt_columns: Sequence[str] = ()
    """The columns in which the spelling matters: all but the columns of filters."""
    ordinals: Sequence[int] = ()
    """Each row's number in a JSON file, which may have all its rows on one line."""
    are_cells: bool = False

    def values(self, name: str) -> list[Any]:
        try:
            values = [row[name] for row in self.rows]
        except KeyError:
            values = self._looked_up(name)
        if self.sources and name in self.spelt_columns and float in map(type, values):
            spelt = Objects([JSON_AS_SPELT.decode(line.decode("utf-8-sig")) for line in self.sources]).values(name)
            return [again if type(value) is float else value for value, again in zip(values, spelt)]
        return values

    def keys(self, number: int) -> list[str]:
        return list(self.rows[number])

    def dicts(self) -> list[dict[str, Any]]:
        return self.rows

    def take(self, numbers: list[int]) -> "Objects":
        sources = self.sources and [self.sources[i] for i in numbers]
        ordinals = self.ordinals and [self.ordinals[i] for i in numbers]
        return Objects([self.rows[i] for i in numbers], sources, self.spelt_columns, ordinals, self.are_cells)

    def ids(self, lines: Sequence[int]) -> Sequence[int]:
        """A row of JSONL is known by the hash of its line, since a chunk of a stream cannot count the lines before."""
        return self.ordinals or list(byte_hashes(self.sources)) or [0] * len(lines)

    @cached_property
    def _shapes(self) -> tuple[list[tuple[str, ...]], set[tuple[str, ...]]]:
        """The keys of each row, and the few distinct ones among those."""
        shapes = list(map(tuple, self.rows))
        return shapes, set(shapes)

    def _looked_up(self, name: str) -> list[Any]:
        shapes, distinct = self._shapes
        paths = {shape: path_to(name, shape) for shape in distinct}
        first = next(iter(paths.values()))
        if all(path == first for path in paths.values()):
            return reach([row[first[0]] for row in self.rows], first[1:]) if first else [ABSENT] * len(shapes)
        found = zip(self.rows, map(paths.get, shapes))
        return [reach([row[path[0]]], path[1:])[0] if path else ABSENT for row, path in found]


def pick_row(row: dict[str, Any], columns: Columns) -> list[Any]:
    """The values of one row that is in no file. Raises a `LineError` if it is bad."""
    return [column[0] for column in Picker(columns, RowRules(), ReadStats()).table(Objects([row]), [0], True).values]


def jsonl_tables(buffers: Iterator[bytes], picker: Picker, is_named_json: bool) -> Iterator[Table]:
    """`buffers` are UTF-8. The rows of a .json file get the ids that `json_tables` would give them."""
    done = 0
    for first, lines in text.line_batches(buffers, picker.reject):
        numbers: Sequence[int] = range(first, first + len(lines))
        try:
            rows, is_clean = list(map(orjson.loads, lines)), True
        except orjson.JSONDecodeError:
            parsed = {number: _parse(line, number, picker) for number, line in zip(numbers, lines)}
            numbers = [number for number, row in parsed.items() if row is not ABSENT]
            rows, lines, is_clean = [parsed[n] for n in numbers], [lines[n - first] for n in numbers], False
        ordinals = range(done + 1, (done := done + len(rows)) + 1) if is_named_json else ()
        yield _table(Objects(rows, lines, picker.columns.names, ordinals), numbers, picker, not is_clean)


def json_tables(buffers: Iterator[str], picker: Picker) -> Iterator[Table]:
    done = 0
    for lines, rows in json_rows(buffers, picker):
        ordinals = range(done + 1, (done := done + len(rows)) + 1)
        yield _table(Objects(rows, ordinals=ordinals), lines, picker, may_hold_surrogates=True)


def _parse(line: bytes, number: int, picker: Picker) -> Any:
    """ABSENT for a line that is blank or bad."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    try:
        row = line.decode("utf-8-sig").strip()
        return JSON.decode(row) if row else ABSENT
    except UnicodeDecodeError as error:
        picker.reject(text.undecodable(number, error, "utf-8"))
    except (ValueError, RecursionError) as error:
        may_span_lines = number == 1 and isinstance(error, json.JSONDecodeError)
        hint = ' If rows span several lines, set format="json".' if may_span_lines else ""
        picker.reject(LineError(number, f"{not_json(error)} Fix or remove the line.{hint}"))
    return ABSENT


def _table(objects: Objects, lines: Sequence[int], picker: Picker, may_hold_surrogates: bool) -> Table:
    if not set(map(type, objects.rows)) <= {dict}:
        for row, line in zip(objects.rows, lines):
            if not isinstance(row, dict):
                is_whole_file = line == 1 and isinstance(row, list)
                fix = 'If this lists the rows, set format="json".' if is_whole_file else "Fix or remove the row."
                problem = f'a row must be an object with "{picker.columns.names[0]}" in it, not {brief(row)}.'
                picker.reject(LineError(line, f"{problem} {fix}"))
        kept = [number for number, row in enumerate(objects.rows) if isinstance(row, dict)]
        objects, lines = objects.take(kept), [lines[number] for number in kept]
    return picker.table(objects, lines, may_hold_surrogates)
