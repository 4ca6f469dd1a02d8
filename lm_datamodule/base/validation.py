"""Checks of a config dataclass against its own annotations."""

import dataclasses
import datetime
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from lm_datamodule.base.errors import ConfigError, quoted_option, suggest
from lm_datamodule.base.frozen import frozen
from lm_datamodule.base.urls import redact

OBJECT_MARKER = "<object: pass it again>"
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


def check_names(given: Iterable[Any], valid: Iterable[str], owner: str) -> None:
    names = list(valid)
    for name in given:
        if name not in names:
            raise ConfigError(f'{owner} has no option "{redact(str(name))}". {suggest(name, names)}')


def plain(value: Any) -> Any:
    """Paths, dates, sets, NumPy numbers and OmegaConf containers as the built-in values that a checkpoint can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping) and not type(value).__module__.startswith("datasets"):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [plain(item) for item in value]
    return value


def storable(value: Any) -> Any:
    """A marker in place of an object, such as a tokenizer or a data set. A checkpoint holds only plain values."""
    value = plain(value)
    return value if value is None or type(value) in (bool, int, float, str, list, dict) else OBJECT_MARKER


def refuse_marker(value: Any, subject: str, argument: str) -> None:
    if isinstance(value, str) and value == OBJECT_MARKER:
        raise ConfigError(f"{subject} was an object, which checkpoints do not hold. Pass {argument}= again.")


class Checked:
    """A frozen dataclass that refuses unknown names and wrong types, and holds plain values."""

    def __new__(cls, *args: Any, **options: Any) -> Self:
        check_names(options, _annotations(cls), _label(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, annotation in _annotations(type(self)).items():
            value = plain(getattr(self, name))
            if type(value) is float and value.is_integer() and value >= 1000 and not _fits(value, annotation):
                value = int(value)  # a large count, written like 1e6
            if not _fits(value, annotation):
                raise ConfigError(f"{_label(type(self))}: {_mismatch(name, value, annotation)}")
            object.__setattr__(self, name, frozen(value))

    def _at_least(self, least: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and value < least:
                raise ConfigError(f"{_label(type(self))}: {name} must be at least {least}, not {value}.")


def _label(cls: type) -> str:
    return "LMDataModule" if cls.__name__ == "Options" else cls.__name__


def _annotations(cls: Any) -> dict[str, Any]:
    """Each field's type. Of `Annotated[Any, T]`, that is T."""
    return {field.name: getattr(field.type, "__metadata__", [field.type])[0] for field in dataclasses.fields(cls)}


def _members(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _fits(value: Any, annotation: Any) -> bool:
    return any(_fits_member(value, member) for member in _members(annotation))


def _fits_member(value: Any, member: Any) -> bool:
    origin, arguments = typing.get_origin(member), typing.get_args(member)
    if origin is Literal:
        return value in arguments
    if origin is Sequence:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    if origin is Mapping:
        return isinstance(value, dict) and all(
            _fits(key, arguments[0]) and _fits(item, arguments[1]) for key, item in value.items()
        )
    if member is float:
        return type(value) in (int, float) and math.isfinite(value)
    return member is Any or (type(value) is int if member is int else isinstance(value, origin or member))


def _mismatch(name: str, value: Any, annotation: Any) -> str:
    members = _members(annotation)
    choices = [choice for m in members if typing.get_origin(m) is Literal for choice in typing.get_args(m)]
    if choices:
        or_a_list = " Or give a list." if any(typing.get_origin(m) is Sequence for m in members) else ""
        return f"{name} cannot be {quoted_option(value)}. {suggest(value, choices)}{or_a_list}"
    words: dict[Any, str] = {
        **_WORDS,
        Sequence: "a list",
        Mapping: "a mapping",
        os.PathLike: "a path",
        Callable: "a function",
    }
    wanted = " or ".join(words.get(typing.get_origin(m) or m, "a source") for m in members)
    if name == "storage_options":  # the value may be a secret
        return f"{name} must be {wanted}."
    if typing.get_origin(members[0]) in (Mapping, Sequence) and (item := typing.get_args(members[0])[-1]) is not Any:
        wanted += f" of {_WORDS.get(item, 'mappings')} each"
    hint = f""" In an override, quote text twice: "{name}='[SEP]'".""" if str in members else ""
    return f"{name} must be {wanted}, not {quoted_option(value)}.{hint}"
