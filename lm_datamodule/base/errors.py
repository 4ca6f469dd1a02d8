"""The errors that users see, and the phrases they share."""

import difflib
import importlib
import unicodedata
from collections.abc import Iterable
from typing import Any


class ConfigError(ValueError):
    """An option is misspelt, has the wrong type or cannot work."""


class DataError(ValueError):
    """A file or a row cannot be read as configured."""


class ResumeError(ValueError):
    """A checkpoint does not fit this data."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name, or with all of them."""
    names = {choice.lower(): choice for choice in valid}
    near = difflib.get_close_matches(str(name).lower(), names, n=1)
    return f'Did you mean "{names[near[0]]}"?' if near else f"Choose from: {', '.join(names.values())}."


def printable(text: str) -> str:
    """Spell out the characters that could steer a terminal or reorder a page. Newlines and tabs stay."""
    return "".join(
        ascii(char)[1:-1] if char not in "\n\t" and unicodedata.category(char) in ("Cc", "Cf", "Cs") else char
        for char in text
    )


def brief(value: object) -> str:
    """A value as it is quoted in a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def counted(number: int, noun: str) -> str:
    """As in "1 file" and "2,000 files"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f'This needs {module.split(".")[0]}: pip install "lm-datamodule[{extra}]"') from error
