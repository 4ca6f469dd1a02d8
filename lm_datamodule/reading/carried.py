"""The columns that travel to the batch as they are. A record's values are stored as one JSON list."""

import contextlib
import datetime
import decimal
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lm_datamodule.reading.values import with_label_numbers

Kind = tuple[str, tuple[int, ...]] | None
"""The dtype and the shape of a column's values, or None where they make no tensor."""

_DTYPES = {"b": "bool", "i": "int64", "f": "float32"}  # in the order in which each can hold those before it
_SCALARS: dict[type, Kind] = {bool: ("bool", ()), float: ("float32", ()), decimal.Decimal: ("float32", ()), str: None}
_NUMBER = re.compile(r"[+-]?(?!0\d)(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf|nan")  # "007" is a name


def stored(values: Iterable[Any]) -> bytes:
    """Return the bytes of one record's values. Raise a TypeError if JSON cannot hold them."""
    return _ENCODER.encode(list(map(with_label_numbers, values))).encode()


def _as_json(value: Any) -> Any:
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time):
        return float(value) if isinstance(value, decimal.Decimal) else value.isoformat()
    if not hasattr(value, "tolist"):
        raise TypeError(f"it is of the type {type(value).__name__}")
    return value.tolist()


_ENCODER = json.JSONEncoder(default=_as_json)


def kind_of(values: Iterable[Any], are_cells: bool) -> Kind:
    """`are_cells` is for CSV, which spells its numbers as text."""
    values = map(with_label_numbers, values)
    return common_kind(set(map(_kind_of_one, map(parsed, values) if are_cells else values)))


def common_kind(kinds: Iterable[Any]) -> Kind:
    """Return the kind that holds them all. Each may also be a kind as JSON gives it back."""
    found = [kind and (kind[0], tuple(kind[1])) for kind in kinds]
    if None in found or len({shape for _, shape in found}) != 1:
        return None
    return max((dtype for dtype, _ in found), key=list(_DTYPES.values()).index), found[0][1]


def merged_kinds(all_kinds: Iterable[Mapping[str, Any]]) -> dict[str, Kind]:
    """From the kinds of the columns in several files, by name."""
    merged: dict[str, Kind] = {}
    for name, kind in (pair for kinds in all_kinds for pair in kinds.items()):
        merged[name] = common_kind([merged.get(name, kind), kind])
    return merged


def parsed(value: Any) -> Any:
    """Return the number, truth value or list that a cell spells, or else the cell."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower())
        if _NUMBER.fullmatch(value.strip().lower()):
            return float(value)
    return value


def _kind_of_one(value: Any) -> Kind:
    if type(value) in _SCALARS:
        return _SCALARS[type(value)]
    try:
        array = np.asarray(value)
    except ValueError:  # lists of several lengths
        return None
    letter = "i" if array.dtype.kind == "u" and array.max(initial=0) < 2**63 else array.dtype.kind
    return (_DTYPES[letter], array.shape) if letter in _DTYPES else None
