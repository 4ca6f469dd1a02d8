"""Encodes the texts of examples, and converts their spans of targets from characters to tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.encoding.chats.examples import Example
from lm_datamodule.encoding.encoder import EncodedExamples
from lm_datamodule.encoding.tokenizer import MARK_START, Tokenizer


class Unplaceable(Exception):
    """Raised with a list of the examples whose ids hold more special tokens than their texts."""


@dataclass
class MarkedTexts:
    """Examples whose replies are placed among their special tokens, which are easy to find again in their ids."""

    # For each example:
    texts: list[str] = field(default_factory=list)
    special_counts: list[int] = field(default_factory=list)
    span_counts: list[int] = field(default_factory=list)
    # For each span of targets, which is a reply unless that has parts with no loss:
    specials_before: list[int] = field(default_factory=list)
    """How many special tokens its example has before it."""
    leads: list[str] = field(default_factory=list)
    """The text from the last of those tokens up to the reply."""
    specials_through: list[int] = field(default_factory=list)
    """How many special tokens its example has up to its end. The last of them is its stop token."""
    inner_stops: dict[int, tuple[int, str]] = field(default_factory=dict)
    """For the spans that stop inside their reply, by number: `specials_before` and the lead of that place."""

    def add(self, example: Example) -> None:
        text, count, counted_to = example.text, 0, 0
        for number, (message, start, stop, _) in enumerate(example.spans, 1):
            count += text.count(MARK_START, counted_to, start)
            self.specials_before.append(count)
            self.leads.append(_lead(text, start))
            count += text.count(MARK_START, start, stop)
            reply_stop = stop
            if number < len(example.spans) and example.spans[number].message == message:
                self.inner_stops[len(self.specials_through)] = count, _lead(text, stop)
                reply_stop = max(span.stop for span in example.spans if span.message == message)
            self.specials_through.append(count + text.count(MARK_START, stop, reply_stop))
            counted_to = stop
        self.texts.append(text)
        self.special_counts.append(count + text.count(MARK_START, counted_to))
        self.span_counts.append(len(example.spans))

    def encode(self, tokenizer: Tokenizer) -> EncodedExamples:
        """Encode the examples. A token that joins a context and its reply is a target."""
        ids, edges = tokenizer.encode_all(self.texts, marked=True)
        ids = ids.astype(tokenizer.dtype)
        special_places = np.flatnonzero(tokenizer.is_special.take(ids))
        special_edges = special_places.searchsorted(edges)
        if (wrong := np.flatnonzero(np.diff(special_edges) != self.special_counts)).size:
            raise Unplaceable(wrong.tolist())
        span_counts = np.array(self.span_counts, np.int64)
        if not self.leads:
            return EncodedExamples(ids, edges, span_counts, np.empty(0, np.int64), np.empty(0, np.int64))

        # From here on, each array has a value for each span.
        example_starts, first_specials = edges[:-1].repeat(span_counts), special_edges[:-1].repeat(span_counts)

        def tokens_at(spans: Any, specials_before: Sequence[int], leads: Sequence[str]) -> Ints:
            before = np.array(specials_before, np.int64)
            last_specials = special_places[first_specials[spans] + before - 1]
            lead_starts = np.where(before > 0, last_specials, example_starts[spans])
            return tokenizer.tokens_past(_lengths(leads, tokenizer), ids, lead_starts)

        stops = special_places[first_specials + self.specials_through - 1] + 1
        ends, starts = ids[stops - 1], np.minimum(tokens_at(slice(None), self.specials_before, self.leads), stops - 1)
        if inner := list(self.inner_stops):
            stops[inner] = np.maximum(starts[inner], tokens_at(inner, *zip(*self.inner_stops.values())))
        return EncodedExamples(ids, edges, span_counts, starts - example_starts, stops - example_starts, ends)


def _lead(text: str, place: int) -> str:
    return text[max(0, text.rfind(MARK_START, 0, place)) : place]


def _lengths(leads: Sequence[str], tokenizer: Tokenizer) -> Ints:
    """Measure each lead. Most are the same, so only the distinct ones are encoded."""
    numbers = {lead: number for number, lead in enumerate(dict.fromkeys(leads))}
    lengths = tokenizer.lengths_of(list(numbers), marked=True)
    return lengths[[numbers[lead] for lead in leads]]
