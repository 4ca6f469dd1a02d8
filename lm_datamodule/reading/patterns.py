"""Braces in globs, and the patterns of `exclude`."""

import re
from collections.abc import Callable, Sequence

import pathspec

from lm_datamodule.base.errors import ConfigError

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")

IsExcluded = Callable[[str], bool]
"""Of a name below the folder. That of a subfolder ends in "/"."""


def without_braces(pattern: str) -> list[str]:
    """ "*.{py,md}" stands for "*.py" and "*.md"."""
    if (found := _BRACES.search(pattern)) is None:
        return [pattern]
    choices = (pattern[: found.start()] + choice + pattern[found.end() :] for choice in found[1].split(","))
    return [expanded for choice in choices for expanded in without_braces(choice)]


def excluding(patterns: str | Sequence[str] | None) -> IsExcluded | None:
    """The patterns mean what they would in a .gitignore file in the folder."""
    if not patterns:
        return None
    lines = [
        line for pattern in ([patterns] if isinstance(patterns, str) else patterns) for line in without_braces(pattern)
    ]
    try:
        spec = pathspec.GitIgnoreSpec.from_lines(line[1:] if line.startswith("./") else line for line in lines)
    except ValueError as error:
        raise ConfigError(f"exclude: {error}. Write patterns as in a .gitignore file.") from None
    if any(line.startswith("!") for line in lines):  # which may take back a file from any folder
        return lambda name: not name.endswith("/") and spec.match_file(name)
    return spec.match_file
