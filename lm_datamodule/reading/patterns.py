"""Globs, their braces, and the patterns of `exclude`."""

import re
from collections.abc import Callable, Sequence

from lm_datamodule.base.errors import ConfigError

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")

IsExcluded = Callable[[str], bool]
"""A test of a name below the folder. The name of a subfolder ends in "/"."""


def without_braces(pattern: str) -> list[str]:
    """Return the patterns that one with braces stands for: *.{py,md} gives *.py and *.md."""
    if (found := _BRACES.search(pattern)) is None:
        return [pattern]
    choices = (pattern[: found.start()] + choice + pattern[found.end() :] for choice in found[1].split(","))
    return [expanded for choice in choices for expanded in without_braces(choice)]


def glob_matcher(pattern: str) -> Callable[[str], object]:
    """Return a test of whether a remote name matches, as fsspec would have it."""
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(pattern)).match


def excluding(patterns: str | Sequence[str] | None) -> IsExcluded | None:
    """Return a test for the patterns, which mean what they would in a .gitignore file in the folder."""
    if not patterns:
        return None
    import pathspec

    patterns = [patterns] if isinstance(patterns, str) else patterns
    lines = [line for pattern in patterns for line in without_braces(pattern)]
    try:
        spec = pathspec.GitIgnoreSpec.from_lines(line[1:] if line.startswith("./") else line for line in lines)
    except ValueError as error:
        raise ConfigError(f"exclude: {error}. Write patterns as in a .gitignore file.") from None
    if any(line.startswith("!") for line in lines):  # which may take back a file from any folder
        return lambda name: not name.endswith("/") and spec.match_file(name)
    return spec.match_file
