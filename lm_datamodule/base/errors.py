"""The errors that users see, and the phrases they share."""

import difflib
import importlib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from lm_datamodule.base.urls import redact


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


def quoted_option(value: object) -> str:
    """As `brief`, for the value of an option that is wrong, and so may hold credentials in any place."""

    def public(part: object, is_in_mapping: bool) -> object:
        if isinstance(part, Mapping):
            return {public(key, False): public(item, True) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [public(item, is_in_mapping) for item in part]
        if isinstance(part, str):
            return "..." if is_in_mapping else re.sub(r"\w+://\S+", lambda url: redact(url[0]), part)
        return part if part is None or isinstance(part, int | float) else f"<{type(part).__name__}>"

    return brief(public(value, False))


def counted(number: int, noun: str) -> str:
    """As in "1 file" and "2,000 files"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f'This needs {module.split(".")[0]}: pip install "lm-datamodule[{extra}]"') from error
