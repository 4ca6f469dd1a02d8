"""The rule for a field that holds a value and is not read: it is refused if it may bear on the loss, and else named."""

import functools
import re
from collections.abc import Collection, Sized
from typing import Any, NamedTuple

from lm_datamodule.base.errors import brief
from lm_datamodule.reading.read_stats import ReadStats
from lm_datamodule.reading.values import is_null

_GRAVE_WORD = re.compile(
    "loss(es)?|histor(y|ies)|(mask|weight|train|channel|tool|function|image|audio|video)s?", re.IGNORECASE
)
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HARMLESS = ("special_tokens_mask",)
_MOST_NAMED = 100


class Unread(NamedTuple):
    """A field that is not read."""

    name: str
    value: Any
    kind: str = "key"
    """Either "column", or "key" for one in a message, a part, a call or the template's variables."""
    why: str | None = None
    """Why it is refused whatever its name is."""


def has_value(value: Any) -> bool:
    if isinstance(value, Sized) and getattr(value, "ndim", None) != 0:
        return len(value) > 0
    return not is_null(value)


@functools.lru_cache(maxsize=1024)
def is_grave(name: str) -> bool:
    """Whether the name suggests a field that changes what should train, or what the model should see."""
    return name not in _HARMLESS and any(map(_GRAVE_WORD.fullmatch, _WORD.findall(name)))


def folded(name: Any) -> str:
    return str(name).strip().lstrip("\ufeff").casefold()


def problem_with(field: Unread, ignored: Collection[str], stats: ReadStats) -> str | None:
    """Return why the field's record is refused. A harmless field is noted in `stats`. `ignored` are folded names."""
    if folded(field.name) in ignored or not has_value(field.value):
        return None
    if field.why is None and not is_grave(field.name):
        note(field.name, field.kind, stats)
        return None
    why = field.why or "is not read, and may bear on what should train"
    carry = " take it to the batch with carry," if field.kind == "column" else ""
    return (
        f"the {field.kind} {brief(field.name)} holds {brief(field.value)}, which {why}. Use it in a transform,{carry} "
        f"or drop it on purpose with ignore=[{brief(field.name)}]."
    )


def note(name: str, kind: str, stats: ReadStats) -> None:
    if name not in (names := stats.unread.setdefault(kind, [])) and len(names) < _MOST_NAMED:
        names.append(name)
