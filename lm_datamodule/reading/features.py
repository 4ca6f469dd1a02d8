"""What `datasets` stores in another form than it shows: JSON as text, and a class as its number."""

from collections.abc import Callable
from typing import Any

import orjson
import pyarrow as pa

from lm_datamodule.reading.values import JSON, JSON_AS_SPELT, Label

Decoder = Callable[[Any], Any]


def features_in(schema: Any) -> dict[str, Any]:
    """The features that `datasets` wrote into a file's schema, by column, as plain values."""
    try:
        return dict(orjson.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError):
        return {}


def decoder_for(kind: Any, feature: Any, as_text: bool) -> Decoder | None:
    """From a stored value of this Arrow type to the one that it stands for. None if they are the same."""
    feature = feature if isinstance(feature, dict) else {"feature": feature[0]} if feature else {}
    inner = feature.get("feature", feature) if "_type" in feature or len(feature) == 1 else feature
    if isinstance(kind, pa.JsonType) or feature.get("_type") == "Json":
        return _unless_null(lambda stored: _parsed(stored, as_text))
    if feature.get("_type") == "ClassLabel" and pa.types.is_integer(kind):
        return dict(map(_label, range(len(feature["names"])), feature["names"])).get  # -1 means that there is none
    if pa.types.is_struct(kind):
        fields = inner if isinstance(feature.get("_type"), str) else feature  # an old "Sequence" is a struct of lists
        own = {
            field.name: found for field in kind if (found := decoder_for(field.type, fields.get(field.name), as_text))
        }
        if not as_text:  # Arrow gives each value every key that any has, as null, which would corrupt a tool's schema
            return _unless_null(lambda row: {k: own[k](v) if k in own else v for k, v in row.items() if v is not None})
        return (
            _unless_null(lambda row: row | {name: decode(row[name]) for name, decode in own.items()}) if own else None
        )
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and (of_item := decoder_for(kind.value_type, inner, as_text)):
        return _unless_null(lambda items: list(map(of_item, items)))
    return None


def _unless_null(decode: Decoder) -> Decoder:
    return lambda value: None if value is None else decode(value)


def _parsed(stored: str, as_text: bool) -> Any:
    try:
        return (JSON_AS_SPELT if as_text else JSON).decode(stored)
    except ValueError:
        return stored


def _label(number: int, name: str) -> tuple[int, Label]:
    label = Label(name)
    label.number = number
    return number, label
