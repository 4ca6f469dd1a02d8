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
    """A file or a record cannot be read as configured."""


class ResumeError(ValueError):
    """A checkpoint does not fit this data."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """Return a sentence that offers the nearest valid name, or all of them if none is near."""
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
    """Quote a value for a message, in at most 80 characters."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def quoted_option(value: object) -> str:
    """Quote the value of a wrong option, without the credentials that it may hold in any place."""

    def without_secrets(part: object, is_in_mapping: bool) -> object:
        if isinstance(part, Mapping):
            return {without_secrets(key, False): without_secrets(item, True) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [without_secrets(item, is_in_mapping) for item in part]
        if isinstance(part, str):
            return "..." if is_in_mapping else re.sub(r"\w+://\S+", lambda url: redact(url[0]), part)
        return part if part is None or isinstance(part, int | float) else f"<{type(part).__name__}>"

    return brief(without_secrets(value, False))


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 file" and "2,000 files"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f'This needs {module.split(".")[0]}: pip install "lm-datamodule[{extra}]"') from error
