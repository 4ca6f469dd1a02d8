"""Finds where text spells a special token."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from lm_datamodule.reading.read_stats import ReadStats


class Spellings(NamedTuple):
    """A finder for the spellings of some special tokens."""

    pattern: re.Pattern[str]
    openers: str
    """The tokens' first characters. Looking for one character is ten times as fast as the pattern."""

    def is_in(self, text: str) -> bool:
        return any(map(text.__contains__, self.openers)) and self.pattern.search(text) is not None

    def count_in(self, columns: Sequence[Sequence[str]], stats: ReadStats) -> bool:
        """Count the records in which some column spells a token, and return whether any does."""
        search = self.pattern.search
        found = {
            record: match[0]
            for opener in self.openers
            for column in columns
            for record, text in enumerate(column)
            if opener in text and (match := search(text, text.index(opener)))
        }
        if found:
            stats.count_spelt(found[min(found)], len(found))
        return bool(found)


@functools.lru_cache(maxsize=32)
def spellings_of(tokens: tuple[str, ...], unless_before: str = "") -> Spellings:
    """Return a finder for these tokens. It passes over a spelling that `unless_before` follows."""
    longest_first = sorted(tokens, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first)) or "(?!)"  # which matches nothing
    pattern = re.compile(f"({choices})(?!{unless_before})" if unless_before else f"({choices})")
    return Spellings(pattern, "".join(sorted({token[:1] for token in tokens})))
