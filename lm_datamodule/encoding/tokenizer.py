"""A tokenizer that loads only when there is text to encode. Facts about it, such as its size, come from the cache."""

import os
import re
import secrets
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of, id_dtype
from lm_datamodule.base.errors import ConfigError, brief, suggest
from lm_datamodule.base.hashing import content_key
from lm_datamodule.cache.store import Cache
from lm_datamodule.encoding.definition import Definition
from lm_datamodule.encoding.engines import Engine, hides_specials, load_engine
from lm_datamodule.encoding.long_texts import encode_in_slices, safe_cut
from lm_datamodule.encoding.spellings import Spellings, spellings_of
from lm_datamodule.encoding.tokenizer_spec import TokenizerSpec, TokenLengths, token_lengths
from lm_datamodule.reading.text import END_OF_TEXT

# Checkpoints store a hash of this text's ids, so it never changes.
_PROBE = "The quick brown fox isn't 12345.6 years OLD.\n\n  def f(x):\treturn x  # café, naïve, 你好"
MARK_START = f"q{secrets.token_hex(4)}q"
"""How each mark starts: random, so that no text can forge one, and ASCII, which is the quickest to search."""
MARK = re.compile(f"{MARK_START}[0-9]+q")

Allowed = tuple[str, ...]
"""The special tokens whose spelling in the data becomes the token."""


class Tokenizer:
    """The user's tokenizer, whichever way it was named and whichever library runs it."""

    def __init__(self, definition: Definition, eos_token: str | None, cache: Cache) -> None:
        self._definition, self._eos_token, self._cache = definition, eos_token, cache
        self.digest = definition.digest
        self._variants: dict[tuple[str, ...], Tokenizer] = {}
        self._locks: dict[int, threading.RLock] = {}
        self.settings, self.unreachable = definition.settings, definition.unreachable

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._definition, self._eos_token, self._cache)

    @property
    def size(self) -> int:
        return int(self._facts["size"])

    @property
    def id_hash(self) -> str:
        """A hash of which token has which id."""
        return str(self._facts["vocabulary"])

    @property
    def behaviour(self) -> str:
        """A hash of how a sample is encoded."""
        return str(self._facts["probe"])

    @property
    def bos(self) -> list[int]:
        """The ids that the tokenizer's template puts before a text."""
        return list(self._facts["bos"])

    @property
    def newline(self) -> list[int]:
        """The ids of a line end. The list is empty where the tokenizer drops line ends."""
        return list(self._facts["newline"])

    @property
    def dtype(self) -> type[np.uint16 | np.uint32]:
        return id_dtype(self.size)

    @property
    def eos_token(self) -> str:
        return self._eos_token or self.settings.get("eos_token") or END_OF_TEXT

    @cached_property
    def eos_id(self) -> int | None:
        if self._eos_token:
            return self.token_id(self._eos_token, "eos_token")
        has_eos = self.settings.get("eos_token") or self._facts["end_of_text"]
        return self._find_id(self.eos_token) if has_eos else None

    @cached_property
    def pad_id(self) -> int | None:
        return self._find_id(self.settings["pad_token"]) if self.settings.get("pad_token") else None

    def require_eos(self) -> int:
        if self.eos_id is None:
            raise ConfigError(
                f"The tokenizer names no EOS and has no {END_OF_TEXT}. Set eos_token to one of its tokens."
            )
        return self.eos_id

    def token_id(self, token: str, option: str) -> int:
        if (found := self._find_id(token)) is None:
            hint = " A backslash in an override is not an escape: pass the character itself." if "\\" in token else ""
            raise ConfigError(f"{option}={brief(token)} is not one token of the vocabulary. Name one that is.{hint}")
        return found

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0].tolist()  # type: ignore[no-any-return]

    def decode(self, ids: list[int]) -> str:
        with self._lock:
            return self._decoder.decode(ids)

    def encode_all(
        self, texts: Sequence[str], continued: bool = False, marked: bool = False, allowed: Allowed = ()
    ) -> tuple[Array, Ints]:
        """Return the ids of all texts, and the edges between them.

        With `continued`, the first text is what follows a `cut`. With `marked`, the texts may come from `mark`.
        The spelling of a special token stays text, unless it is `allowed`.
        """
        return encode_in_slices(partial(self._encode, marked=marked, allowed=allowed), texts, continued)

    def lengths_of(self, heads: Sequence[str], marked: bool, allowed: Allowed = ()) -> Ints:
        """Return how much each text spells once the tokenizer has normalised it, in the units of `tokens_past`."""
        ids, edges = self.encode_all(heads, marked=marked, allowed=allowed)
        return np.diff(edges_of(self._spelt_lengths.take(ids))[edges])

    def tokens_past(self, lengths: Ints, ids: Array, starts: Ints) -> Ints:
        """Return, from each start, the first token that is not wholly within a head of that length.

        A head alone may be cut into other tokens than it is within a longer text, but they spell as much.
        """
        ends = edges_of(self._spelt_lengths.take(ids))
        return ends.searchsorted(ends[starts] + lengths, "right") - 1

    def token_bytes(self) -> Ints | None:
        """Return the bytes of text for each id, with 0 for special tokens, or None if the vocabulary does not say."""
        return self._lengths.by_id if self._lengths.are_bytes else None

    def cut(self, text: str, start: int, allowed: Allowed = ()) -> int | None:
        """Return a place from `start` on where the text can be cut without changing its ids, if one is found."""
        return safe_cut(partial(self._encode, marked=False, allowed=allowed), text, start)

    def mark(self, literal: str, spellings: Spellings | None = None) -> str:
        """Replace each special token in a template's text by a mark, which users' text never holds.

        Marks are ordinary added tokens with their special token's flags. So a whole rendered text is encoded in one go,
        exactly as its tokenizer would, while whatever spells a special token between the marks stays text.
        """
        parts = (spellings or spellings_of(self.specials)).pattern.split(literal)
        parts[1::2] = map(self._marks.__getitem__, parts[1::2])
        return "".join(parts)

    def with_specials(self, tokens: Iterable[str]) -> "Tokenizer":
        """Return a tokenizer that takes these added tokens for special too, and so does not find them in text."""
        new = tuple(sorted(set(tokens) - set(self.specials)))
        if not new:
            return self
        settings = self.settings | {"additional_special_tokens": [*self.settings["additional_special_tokens"], *new]}
        if new not in self._variants:
            variant = Tokenizer(replace(self._definition, settings=settings), self._eos_token, self._cache)
            self._variants.setdefault(new, variant)  # another thread may have been first
        return self._variants[new]

    def allowed(self, option: Literal["all"] | Sequence[str] | None) -> Allowed:
        """Return the special tokens that the option `allowed_special` names."""
        if option == "all":
            return self.specials
        for token in option or ():
            if token not in self.specials:
                fix = suggest(token, self.specials[:30])
                raise ConfigError(f"allowed_special: {brief(token)} is no special token of this tokenizer. {fix}")
        return tuple(sorted(set(option or ())))

    def spellings(self, allowed: Allowed = ()) -> Spellings:
        """Return a finder for the special tokens that stay text."""
        return spellings_of(tuple(token for token in self.specials if token not in allowed))

    @cached_property
    def specials(self) -> tuple[str, ...]:
        return tuple(sorted(self._spec.specials))

    @property
    def added(self) -> list[str]:
        """The tokens that are matched whole, special or not."""
        return [token["content"] for token in self._spec.added]

    @cached_property
    def is_special(self) -> Array:
        """For each id, whether it is a special token's."""
        return np.isin(np.arange(self.size), self.special_ids)

    @cached_property
    def special_ids(self) -> list[int]:
        return [token["id"] for token in self._spec.specials.values()]

    @property
    def _lock(self) -> threading.RLock:
        """The lock for each use of the engine, which takes every core and may not be changed while it encodes.

        Its holder must not ask for `_facts`: on Python 3.11, a thread that is working those out holds their lock too.
        Each process has its own, since a fork may catch another thread holding it.
        """
        return self._locks.setdefault(os.getpid(), threading.RLock())

    @cached_property
    def _spec(self) -> TokenizerSpec:
        return TokenizerSpec(self._definition)

    @cached_property
    def _lengths(self) -> TokenLengths:
        return token_lengths(self._spec)

    @cached_property
    def _spelt_lengths(self) -> Ints:
        """The length of each token. A special token may stand for any unknown word, so it gets a large number."""
        return np.where(self._lengths.by_id > 0, self._lengths.by_id, 1 << 16)

    @cached_property
    def _engine(self) -> Engine:
        return load_engine(self._spec.json)

    @cached_property
    def _decoder(self) -> Engine:
        spec = self._spec.json
        return load_engine(spec, hide_specials=False) if hides_specials(spec) else self._engine

    @cached_property
    def _marks(self) -> dict[str, str]:
        return {content: f"{MARK_START}{token['id']}q" for content, token in self._spec.specials.items()}

    @cached_property
    def _real_ids(self) -> Array:
        """The real id for each id of the engine's. The first use teaches the engine the marks."""
        specials = self._spec.specials.values()
        ids = self._engine.add([token | {"content": self._marks[token["content"]]} for token in specials])
        real = np.arange(max([*self._spec.ids.values(), *ids]) + 1, dtype=np.uint32)
        real[ids] = self.special_ids
        return real

    @cached_property
    def _facts(self) -> dict[str, Any]:
        def work_out() -> dict[str, Any]:
            ids, newline = self._spec.ids, self.encode("\n")
            with self._lock:
                bare, framed = (self._engine.encode(["a"], template)[0].tolist() for template in (False, True))
            return {
                "size": max(ids.values()) + 1,
                "vocabulary": content_key(ids),
                "probe": content_key(self.encode(_PROBE)),
                "newline": newline if "\n" in self._decode_ordinary(newline) else [],
                "end_of_text": END_OF_TEXT in self._spec.specials,  # RoBERTa has one that it never uses
                "bos": framed[: framed.index(bare[0])] if bare else [],
            }

        return self._cache.memo.recall(self._cache.key("tokenizer facts", self.digest), work_out)

    def _find_id(self, token: str) -> int | None:
        """Return the id of a vocabulary entry, or of text that encodes to one token, such as a newline."""

        def work_out() -> list[int]:
            if token in self._spec.specials:
                return [self._spec.ids[token]]
            if len(ids := self.encode(token)) == 1 and self._decode_ordinary(ids) == token:
                return ids
            ids = [self._spec.ids[token]] if token in self._spec.ids else []
            return [] if "\ufffd" in self._decode_ordinary(ids) else ids  # a byte-level entry may be half a character

        found = self._cache.memo.recall(self._cache.key("token", self.digest, token), work_out)
        return found[0] if found else None

    def _decode_ordinary(self, ids: list[int]) -> str:
        """Decode ids that are not special. Unlike `decode`, this never has to load a second engine."""
        with self._lock:
            return self._engine.decode(ids)

    def _encode(self, texts: Sequence[str], marked: bool, allowed: Allowed) -> tuple[Array, Ints]:
        texts = [self.mark(text, spellings_of(allowed)) for text in texts] if allowed else texts
        with self._lock:
            if not (marked or allowed):
                return self._engine.encode(texts)
            real_ids = self._real_ids
            ids, edges = self._engine.encode(texts)
        return real_ids[ids], edges
