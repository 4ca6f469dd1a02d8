"""Decodes what `datasets` stores in another form than it shows: JSON as text, and a class as its number."""

from collections.abc import Callable
from typing import Any

import orjson
import pyarrow as pa

from lm_datamodule.reading.values import JSON, JSON_AS_SPELT, Label

Decoder = Callable[[Any], Any]


def features_in(schema: Any) -> dict[str, Any]:
    """Return the features that `datasets` wrote into a file's schema, by column, as plain values."""
    try:
        return dict(orjson.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError):
        return {}


def decoder_for(kind: Any, feature: Any, as_text: bool) -> Decoder | None:
    """Return a function from a stored value of this Arrow type to what it stands for, or None if that is itself."""
    if not isinstance(feature, dict):  # a list of one feature describes a list of values
        feature = {"feature": feature[0]} if feature else {}
    inner = feature.get("feature", feature) if "_type" in feature or len(feature) == 1 else feature
    if isinstance(kind, pa.JsonType) or feature.get("_type") == "Json":
        return _unless_null(lambda stored: _parse_json(stored, as_text))
    if feature.get("_type") == "ClassLabel" and pa.types.is_integer(kind):
        labels = {number: _label(number, name) for number, name in enumerate(feature["names"])}
        return labels.get  # which gives None for -1, the number of no class
    if pa.types.is_struct(kind):
        fields = inner if isinstance(feature.get("_type"), str) else feature  # an old "Sequence" is a struct of lists
        return _struct_decoder(kind, fields, as_text)
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and (decode_item := decoder_for(kind.value_type, inner, as_text)):
        return _unless_null(lambda items: list(map(decode_item, items)))
    return None


def _struct_decoder(kind: Any, features: dict[str, Any], as_text: bool) -> Decoder | None:
    decoders = {}
    for field in kind:
        if decoder := decoder_for(field.type, features.get(field.name), as_text):
            decoders[field.name] = decoder

    def decode(struct: dict[str, Any]) -> dict[str, Any]:
        return struct | {name: decoder(struct[name]) for name, decoder in decoders.items()}

    def decode_without_nulls(struct: dict[str, Any]) -> dict[str, Any]:
        return {k: decoders[k](v) if k in decoders else v for k, v in struct.items() if v is not None}

    if not as_text:  # Arrow gives each value every key that any has, as null, which would corrupt a tool's schema
        return _unless_null(decode_without_nulls)
    return _unless_null(decode) if decoders else None


def _unless_null(decode: Decoder) -> Decoder:
    return lambda value: None if value is None else decode(value)


def _parse_json(stored: str, as_text: bool) -> Any:
    try:
        return (JSON_AS_SPELT if as_text else JSON).decode(stored)
    except ValueError:
        return stored


def _label(number: int, name: str) -> Label:
    label = Label(name)
    label.number = number
    return label
