"""The texts of examples to tokens, and their ranges of targets from characters to tokens."""

from dataclasses import dataclass, field

import numpy as np

from lm_datamodule.encoding.chats.examples import Example
from lm_datamodule.encoding.encoder import EncodedExamples
from lm_datamodule.encoding.tokenizer import MARK_START, Tokenizer


class Unplaceable(Exception):
    """Its argument lists the examples whose ids hold more special tokens than their texts."""


@dataclass
class MarkedTexts:
    """Examples whose replies are placed among their special tokens, which are easy to find again in their ids."""

    texts: list[str] = field(default_factory=list)
    specials: list[int] = field(default_factory=list)
    span_counts: list[int] = field(default_factory=list)
    specials_before: list[int] = field(default_factory=list)
    """This and the rest are for each reply."""
    leads: list[str] = field(default_factory=list)
    """The text from the last of those tokens up to the reply."""
    specials_through: list[int] = field(default_factory=list)

    def add(self, example: Example) -> None:
        text, count, at = example.text, 0, 0
        for _, start, stop, _ in example.spans:
            self.specials_before.append(count := count + text.count(MARK_START, at, start))
            self.leads.append(text[max(0, text.rfind(MARK_START, 0, start)) : start])
            self.specials_through.append(count := count + text.count(MARK_START, start, stop))
            at = stop
        self.texts.append(text)
        self.specials.append(count + text.count(MARK_START, at))
        self.span_counts.append(len(example.spans))

    def encode(self, tokenizer: Tokenizer) -> EncodedExamples:
        """A token that joins a context and its reply is a target."""
        ids, edges = tokenizer.encode_all(self.texts, marked=True)
        ids = ids.astype(tokenizer.dtype)
        specials = np.flatnonzero(tokenizer.is_special.take(ids))
        firsts = specials.searchsorted(edges)
        if (wrong := np.flatnonzero(np.diff(firsts) != self.specials)).size:
            raise Unplaceable(wrong.tolist())
        counts, before = np.array(self.span_counts, np.int64), np.array(self.specials_before, np.int64)
        if not self.leads:
            return EncodedExamples(ids, edges, counts, before, before)
        owners = np.arange(len(counts)).repeat(counts)
        stops = specials[firsts[owners] + self.specials_through - 1] + 1
        lead_starts = np.where(before > 0, specials[firsts[owners] + before - 1], edges[owners])
        numbers = {lead: number for number, lead in enumerate(dict.fromkeys(self.leads))}
        lengths = tokenizer.lengths_of(list(numbers), marked=True)[list(map(numbers.__getitem__, self.leads))]
        starts = np.minimum(tokenizer.tokens_past(lengths, ids, lead_starts), stops - 1)
        return EncodedExamples(ids, edges, counts, starts - edges[owners], stops - edges[owners])
