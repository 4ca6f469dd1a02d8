"""Values out of rows, by column name."""

import datetime
import decimal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm_datamodule.base.errors import brief
from lm_datamodule.reading.text import LineError


@dataclass(frozen=True)
class Columns:
    """The columns that an encoder wants of each row. A name with dots reaches into nested values."""

    names: Sequence[str]
    as_text: bool = True
    """False leaves lists and objects as they are."""
    other_name: str | None = None
    """What the only column may be called instead."""

    def among(self, keys: Sequence[str]) -> "Columns":
        if self.other_name and match(self.names[0], keys) is None and match(self.other_name, keys) is not None:
            return Columns([self.other_name], self.as_text)
        return self


class Table(NamedTuple):
    """Some rows: the line of each, and one list of values per column."""

    lines: Sequence[int]
    values: list[list[Any]]


def match(name: str, keys: Iterable[str]) -> str | None:
    """The key that `name` means: itself, or else the only one that differs just in case and outer spaces."""
    keys = list(keys)
    near = [key for key in keys if key == name] or [key for key in keys if _fold(key) == _fold(name)]
    return near[0] if len(near) == 1 else None


def top_level(name: str, keys: Sequence[str], line: int) -> str:
    """The one of `keys` that holds the column, which may be nested."""
    key = match(name, keys)
    key = match(name.partition(".")[0], keys) if key is None else key
    if key is None:
        raise missing(name, keys, line)
    return key


def missing(name: str, keys: Sequence[str], line: int) -> LineError:
    if sum(_fold(key) == _fold(name) for key in keys) > 1:
        return LineError(line, f'several columns are called "{name}". Rename all but one.')
    found = ", ".join(brief(key) for key in keys[:30]) or "none"
    return LineError(line, f'there is no column "{name}". The columns are: {found}. Name one of those, or fix the row.')


def table_of(rows: Sequence[Any], lines: Sequence[int], columns: Columns) -> Table:
    return Table(
        lines, [[_value(row, name, line, columns) for row, line in zip(rows, lines)] for name in columns.names]
    )


def plain_table(rows: Sequence[Any], lines: Sequence[int], columns: Columns) -> Table | None:
    """The same as `table_of` and much faster, or None if some value needs a closer look."""
    try:
        values = [_reach(rows, name) for name in columns.among(list(rows[0])).names]
    except (LookupError, TypeError, AttributeError):
        return None
    wanted = {str} if columns.as_text else {list}
    return Table(lines, values) if all(set(map(type, column)) <= wanted for column in values) else None


def _reach(rows: Sequence[Any], name: str) -> list[Any]:
    if "." not in name or (rows and name in rows[0]):
        return [row[name] for row in rows]
    for step in name.split("."):
        rows = [row[int(step) if step.isdecimal() and type(row) is list else step] for row in rows]
    return list(rows)


def _fold(name: str) -> str:
    return name.strip().lstrip("\ufeff").casefold()


def _value(row: Any, name: str, line: int, columns: Columns) -> Any:
    if not isinstance(row, dict):
        raise LineError(line, f'a row must be an object with "{name}" in it, not {brief(row)}. Fix or remove the row.')
    name = columns.among(list(row)).names[0] if columns.other_name else name
    key = top_level(name, list(row), line)
    value = row[key]
    for step in name.split(".")[1:] if _fold(key) != _fold(name) else ():
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict) and (inner := match(step, value)) is not None:
            value = value[inner]
        else:
            raise LineError(line, f'"{name}" is missing: {brief(value)} has no "{step}". Fix or remove the row.')
    if value is None or value != value:  # pandas writes a missing value as NaN
        raise LineError(line, f'"{name}" is null. Fix or remove the row.')
    return as_text(value, name, line) if columns.as_text else value


def as_text(value: Any, name: str, line: int) -> str:
    try:
        if isinstance(value, str):
            value.encode()
            return value
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError:
        raise LineError(line, f'"{name}" is not valid Unicode: {brief(value)}. Fix or remove the row.') from None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    inner = next(iter(value), "key") if isinstance(value, dict) else 0
    fix = f'Name what is inside it, such as "{name}.{inner}".'
    fix = 'If pandas wrote this, save it with orient="records".' if inner == "0" else fix
    raise LineError(line, f'"{name}" is {brief(value)}, not text. {fix}')
