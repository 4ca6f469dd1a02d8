"""The split keys of whole records, for a transform, whose outputs all share the key of their record."""

import contextlib
from typing import Any

from lm_datamodule.base.hashing import HASHED_CHARS, byte_hashes
from lm_datamodule.reading.columns import Columns, SplitKey, Table
from lm_datamodule.reading.json_records import Objects
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.values import ABSENT, Blank, as_text, is_null, without_surrogates


def split_keys(records: list[dict[str, Any]], columns: Columns, is_strict: bool) -> list[SplitKey | None]:
    """Return None for a record that gives no key. With `is_strict`, so does one that lacks a field of a template."""
    if columns.split_keys is not None:
        values = [_values(records, name, columns.as_text) for name in columns.names]
        texts = columns.split_keys(Table(range(len(records)), values, [0] * len(records)))
    else:
        fields = [_values(records, name, is_text=True) for name in columns.fields or columns.required[:1]]
        texts = fields[0] if len(fields) == 1 else [_longest(found, is_strict) for found in zip(*fields)]
    hashes = byte_hashes(map(_hashed_bytes, texts))
    return [None if text is None else SplitKey(found, len(text)) for text, found in zip(texts, hashes)]


def split_by_values(records: list[dict[str, Any]], column: str | None) -> list[str | None] | None:
    return None if column is None else without_surrogates(_values(records, column, is_text=True))


def _longest(fields: tuple[str | None, ...], is_strict: bool) -> str | None:
    return None if is_strict and None in fields else max((field or "" for field in fields), key=len)


def _hashed_bytes(key: str | bytes | None) -> bytes:
    if not isinstance(key, str):
        return key or b""
    try:
        return key[:HASHED_CHARS].encode()
    except UnicodeError:
        return _hashed_bytes(without_surrogates(key))


def _values(records: list[dict[str, Any]], name: str, is_text: bool) -> list[Any]:
    """Return a column as a formatter would get it, with None where a record lacks it or where it is not text."""
    values = Objects(records).values(name)
    return values if set(map(type, values)) <= {str} else [_value(value, is_text) for value in values]


def _value(value: Any, is_text: bool) -> Any:
    if value is ABSENT or value is None or (isinstance(value, float) and is_null(value)):
        return None
    if not is_text:
        return None if isinstance(value, Blank) else value
    with contextlib.suppress(LineError):
        return as_text(value, "", 0)
    return None
