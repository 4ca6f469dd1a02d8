"""The texts of examples to tokens, and their ranges of targets from characters to tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.encoding.chats.examples import Example
from lm_datamodule.encoding.tokenizer import MARK_START, Tokenizer

UNKNOWN_TOKEN = (
    "a message encodes to a special token (the unknown token?), so its replies cannot be found. Fix or remove the row."
)


class Located(NamedTuple):
    """An example whose replies are placed among its special tokens, which are easy to find again in its ids."""

    text: str
    specials: int
    replies: list[tuple[int, str, int]]
    """For each: the special tokens before it, the text from the last of those up to it, and those up to its end."""


class Tokens(NamedTuple):
    """Some examples, encoded. The spans count from each example's first token."""

    ids: Array
    edges: Ints
    span_counts: Ints
    span_starts: Ints
    span_stops: Ints


class Unplaceable(Exception):
    """Its argument lists the examples whose ids hold more special tokens than their texts."""


def located(example: Example) -> Located:
    text, replies, before, at = example.text, [], 0, 0
    for _, start, stop, _ in example.spans:
        before += text.count(MARK_START, at, start)
        through = before + text.count(MARK_START, start, stop)
        replies.append((before, text[max(0, text.rfind(MARK_START, 0, start)) : start], through))
        before, at = through, stop
    return Located(text, before + text.count(MARK_START, at), replies)


def encode(examples: Sequence[Located], tokenizer: Tokenizer) -> Tokens:
    """A token that joins a context and its reply is a target."""
    ids, edges = tokenizer.encode_all([example.text for example in examples], marked=True)
    specials = np.flatnonzero(tokenizer.is_special[ids])
    firsts = specials.searchsorted(edges)
    if (wrong := np.flatnonzero(np.diff(firsts) != [example.specials for example in examples])).size:
        raise Unplaceable(wrong.tolist())
    counts = np.array([len(example.replies) for example in examples], np.int64)
    if not counts.any():
        return Tokens(ids, edges, counts, counts[:0], counts[:0])
    owners = np.arange(len(examples)).repeat(counts)
    before, leads, through = zip(*(reply for example in examples for reply in example.replies))
    stops = specials[firsts[owners] + through - 1] + 1
    lead_starts = np.where(np.array(before) > 0, specials[firsts[owners] + before - 1], edges[owners])
    numbers = {lead: number for number, lead in enumerate(dict.fromkeys(leads))}
    lengths = tokenizer.lengths_of(list(numbers), marked=True)[list(map(numbers.__getitem__, leads))]
    starts = np.minimum(tokenizer.tokens_past(lengths, ids, lead_starts), stops - 1)
    return Tokens(ids, edges, counts, starts - edges[owners], stops - edges[owners])
