"""Records of JSONL and JSON files."""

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
from lm_datamodule.reading.json_document import json_records, not_json
from lm_datamodule.reading.picker import Picker, RecordRules
from lm_datamodule.reading.read_stats import ReadStats
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.values import ABSENT, JSON, JSON_AS_SPELT


@dataclass
class Objects:
    """Mappings as `Records`."""

    records: list[dict[str, Any]]
    sources: Sequence[bytes] = ()
    """Each record's JSON, if orjson parsed it and so lost the spelling of its numbers."""
    spelt_columns: Sequence[str] = ()
    """The columns in which the spelling matters: all but the columns of filters."""
    ordinals: Sequence[int] = ()
    """Each record's number in a JSON file, which may have all its records on one line."""
    are_cells: bool = False

    def values(self, name: str) -> list[Any]:
        try:
            values = [record[name] for record in self.records]
        except KeyError:
            values = self._looked_up(name)
        if self.sources and name in self.spelt_columns and float in map(type, values):
            spelt = Objects([JSON_AS_SPELT.decode(line.decode("utf-8-sig")) for line in self.sources]).values(name)
            return [again if type(value) is float else value for value, again in zip(values, spelt)]
        return values

    def keys(self, number: int) -> list[str]:
        return list(self.records[number])

    def all_keys(self) -> list[str]:
        return sorted(set().union(*self.records), key=str)

    def dicts(self) -> list[dict[str, Any]]:
        return self.records

    def take(self, numbers: list[int]) -> "Objects":
        sources = self.sources and [self.sources[i] for i in numbers]
        ordinals = self.ordinals and [self.ordinals[i] for i in numbers]
        return Objects([self.records[i] for i in numbers], sources, self.spelt_columns, ordinals, self.are_cells)

    def ids(self, lines: Sequence[int]) -> Sequence[int]:
        """A record of JSONL is known by the hash of its line, since a stream cannot count the lines before it."""
        return self.ordinals or list(byte_hashes(self.sources)) or [0] * len(lines)

    @cached_property
    def _shapes(self) -> tuple[list[tuple[str, ...]], set[tuple[str, ...]]]:
        """The keys of each record, and the few distinct ones among those."""
        shapes = list(map(tuple, self.records))
        return shapes, set(shapes)

    def _looked_up(self, name: str) -> list[Any]:
        shapes, distinct = self._shapes
        paths = {shape: path_to(name, shape) for shape in distinct}
        first = next(iter(paths.values()))
        if all(path == first for path in paths.values()):
            return reach([record[first[0]] for record in self.records], first[1:]) if first else [ABSENT] * len(shapes)
        found = zip(self.records, map(paths.get, shapes))
        return [reach([record[path[0]]], path[1:])[0] if path else ABSENT for record, path in found]


def pick_record(record: dict[str, Any], columns: Columns) -> list[Any]:
    """The values of one record that is in no file. Raises a `LineError` if it is bad."""
    return [
        column[0] for column in Picker(columns, RecordRules(), ReadStats()).table(Objects([record]), [0], True).values
    ]


def jsonl_tables(buffers: Iterator[bytes], picker: Picker, is_named_json: bool) -> Iterator[Table]:
    """`buffers` are UTF-8. The records of a .json file get the ids that `json_tables` would give them."""
    done = 0
    for first, lines in text.line_batches(buffers, picker.reject):
        numbers: Sequence[int] = range(first, first + len(lines))
        try:
            records, is_clean = list(map(orjson.loads, lines)), True
        except orjson.JSONDecodeError:
            parsed = {number: _parse(line, number, picker) for number, line in zip(numbers, lines)}
            numbers = [number for number, record in parsed.items() if record is not ABSENT]
            records, lines, is_clean = [parsed[n] for n in numbers], [lines[n - first] for n in numbers], False
        ordinals = range(done + 1, (done := done + len(records)) + 1) if is_named_json else ()
        yield _table(Objects(records, lines, picker.columns.names, ordinals), numbers, picker, not is_clean)


def json_tables(buffers: Iterator[str], picker: Picker) -> Iterator[Table]:
    done = 0
    for lines, records in json_records(buffers, picker):
        ordinals = range(done + 1, (done := done + len(records)) + 1)
        yield _table(Objects(records, ordinals=ordinals), lines, picker, may_hold_surrogates=True)


def _parse(line: bytes, number: int, picker: Picker) -> Any:
    """ABSENT for a line that is blank or bad."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    try:
        record = line.decode("utf-8-sig").strip()
        return JSON.decode(record) if record else ABSENT
    except UnicodeDecodeError as error:
        picker.reject(text.undecodable(number, error, "utf-8"))
    except (ValueError, RecursionError) as error:
        may_span_lines = number == 1 and isinstance(error, json.JSONDecodeError)
        hint = ' If rows span several lines, set format="json".' if may_span_lines else ""
        picker.reject(LineError(number, f"{not_json(error)} Fix or remove the line.{hint}"))
    return ABSENT


def _table(objects: Objects, lines: Sequence[int], picker: Picker, may_hold_surrogates: bool) -> Table:
    if not set(map(type, objects.records)) <= {dict}:
        for record, line in zip(objects.records, lines):
            if not isinstance(record, dict):
                is_whole_file = line == 1 and isinstance(record, list)
                fix = 'If this lists the rows, set format="json".' if is_whole_file else "Fix or remove the row."
                problem = f'a row must be an object with "{picker.columns.names[0]}" in it, not {brief(record)}.'
                picker.reject(LineError(line, f"{problem} {fix}"))
        kept = [number for number, record in enumerate(objects.records) if isinstance(record, dict)]
        objects, lines = objects.take(kept), [lines[number] for number in kept]
    return picker.table(objects, lines, may_hold_surrogates)
