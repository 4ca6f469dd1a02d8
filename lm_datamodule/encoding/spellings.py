"""Finds where text spells a special token."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from lm_datamodule.reading.tally import Tally


class Spellings(NamedTuple):
    """Those of some special tokens."""

    pattern: re.Pattern[str]
    openers: str
    """Their first characters. Looking for one character is ten times as fast as the pattern."""

    def is_in(self, text: str) -> bool:
        return any(map(text.__contains__, self.openers)) and self.pattern.search(text) is not None

    def tally(self, columns: Sequence[Sequence[str]], tally: Tally) -> bool:
        """Count the rows in which some column holds one, and say whether any does."""
        search = self.pattern.search
        found = {
            row: match[0]
            for opener in self.openers
            for column in columns
            for row, text in enumerate(column)
            if opener in text and (match := search(text, text.index(opener)))
        }
        if found:
            tally.count_spelt(found[min(found)], len(found))
        return bool(found)


@functools.lru_cache(maxsize=32)
def spellings_of(tokens: tuple[str, ...], unless_before: str = "") -> Spellings:
    longest_first = sorted(tokens, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first)) or "(?!)"  # which matches nothing
    pattern = re.compile(f"({choices})(?!{unless_before})" if unless_before else f"({choices})")
    return Spellings(pattern, "".join(sorted({token[:1] for token in tokens})))
