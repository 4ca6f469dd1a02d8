"""The values in records: parsed from JSON, and turned into text."""

import datetime
import decimal
import json
from typing import Any, Self

import numpy as np

from lm_datamodule.base.errors import brief
from lm_datamodule.reading.text import LineError

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()
"""The value of a column that a record lacks."""


class SpeltNumber(float):
    """A number from JSON that is still "1.50" as text."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


class Blank(str):
    """An empty cell of a CSV file, which has no other way to write null."""


class Label(str):
    """The name of a class, which the data set stores as a number."""

    number: int


class LabelNumber(int):
    """The number of a class, as a transform is given it. As text it is still the class's name."""

    name: str

    def __str__(self) -> str:
        return self.name


def with_label_numbers(value: Any) -> Any:
    if isinstance(value, Label):
        number = LabelNumber(value.number)
        number.name = str(value)
        return number
    return list(map(with_label_numbers, value)) if type(value) is list and Label in map(type, value[:1]) else value


# Unlike orjson, these take what Python's own `json.dump` writes: NaN, and half of a surrogate pair.
JSON = json.JSONDecoder()
JSON_AS_SPELT = json.JSONDecoder(parse_float=SpeltNumber, parse_constant=SpeltNumber)


def is_null(value: Any) -> bool:
    """NaN is null too, since pandas writes a missing value so."""
    return value is None or value is ABSENT or (isinstance(value, float | np.floating) and value != value)


def as_text(value: Any, name: str, line: int) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise LineError(line, f'"{name}" is not valid UTF-8: {brief(value)}. Fix or remove the row.') from None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, dict) and value and "0" not in value:
        fix = f'Name what is inside it, such as "{name}.{next(iter(value))}".'
    else:
        fix = f'To take its first item and no other, name "{name}.0".' if value else "Fix or remove the row."
        if line == 1:
            fix += ' If this line holds whole columns, set format="json".'
    raise LineError(line, f'"{name}" is {brief(value)}, not text. {fix}')


def without_surrogates(value: Any) -> Any:
    """Put U+FFFD for each lone surrogate, which is what a text that was cut inside an emoji ends in."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    return list(map(without_surrogates, value)) if isinstance(value, list) else value
