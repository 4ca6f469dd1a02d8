"""What a source is given to open itself."""

import contextlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.cache.copies import Copies
from lm_datamodule.cache.store import Cache
from lm_datamodule.corpus.splits import Split
from lm_datamodule.encoding.chunks import Runner
from lm_datamodule.encoding.definition import Meaning, define
from lm_datamodule.encoding.tokenizer import Tokenizer
from lm_datamodule.options import Options
from lm_datamodule.sources.conventions import Conventions
from lm_datamodule.sources.vocabulary import Vocabulary

if TYPE_CHECKING:
    from lm_datamodule.sources.source import Source

HASHED_BYTES = 4 << 30
"""The most bytes of local shards that a DataModule hashes whole. Beyond that, a run would start late."""


def run_here(function: Any, items: Any) -> Iterator[Any]:
    return map(function, items)


def new_conventions(source: "Source", options: Options) -> Conventions:
    """Return the conventions that all members of a new run share.

    Chats and "hf" batches are for models that transformers serves, so they take a tokenizer's name as it does.
    """
    is_for_transformers = source.has_chats or options.batch_format == "hf"
    is_installed = importlib.util.find_spec("transformers") is not None
    return Conventions(tokenizer="transformers" if is_for_transformers and is_installed else "file")


@dataclass
class _Shared:
    """What is made once for a DataModule, whichever of its sources asks."""

    source: "Source"
    options: Options
    runner: Runner = run_here
    tokenizers: dict[Meaning, Tokenizer] = field(default_factory=dict)
    vocabularies: dict[Meaning, Vocabulary] = field(default_factory=dict)

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.options.cache_dir)

    @cached_property
    def copies(self) -> Copies:
        return Copies(self.cache, self.options.cache_bytes)

    def tokenizer(self, meaning: Meaning) -> Tokenizer:
        chosen = "gpt2" if self.options.tokenizer is None else self.options.tokenizer
        if meaning not in self.tokenizers:
            tokenizer = Tokenizer(define(chosen, self.cache, meaning), self.options.eos_token, self.cache)
            self.tokenizers.setdefault(meaning, tokenizer)  # another thread may have been first
        return self.tokenizers[meaning]


@dataclass(frozen=True)
class OpenContext:
    """The options, the cache, the tokenizer and a source's conventions. Copies of it share the cache and tokenizer."""

    source: "Source"
    options: Options
    _shared: _Shared
    conventions: Conventions
    """A member's conventions. In the context of a whole source, they are those that its members share."""
    is_eval_set: bool = False
    """The source is one of `eval_sets`, so what it calls its training split is evaluated."""
    hashed_sizes: list[int] = field(default_factory=list)
    """The bytes that `may_hash` has allowed."""

    @classmethod
    def of(cls, source: "Source", options: Options) -> Self:
        return cls(source, options, _Shared(source, options), new_conventions(source, options))

    @property
    def keeps_documents_apart(self) -> bool:
        """An evaluation set's batches have the keys of the run's, so that one model takes both."""
        return any(source.keeps_documents_apart(self.options) for source in (self.source, self._shared.source))

    @property
    def has_trees(self) -> bool:
        return self.source.has_trees or self._shared.source.has_trees

    @property
    def is_padded(self) -> bool:
        return self.source.is_padded or self._shared.source.is_padded

    def use_of(self, split: Split) -> Split:
        """What a split of this source is used for."""
        return "val" if self.is_eval_set else split

    @property
    def vocabulary(self) -> Vocabulary:
        """The vocabulary of all members together."""
        shared, meaning = self._shared, self.conventions.tokenizer
        if meaning not in shared.vocabularies:
            shared.vocabularies[meaning] = shared.source.vocabulary(self)
        return shared.vocabularies[meaning]

    @property
    def runner(self) -> Runner:
        """Where files are hashed and encoded."""
        return self._shared.runner

    @contextlib.contextmanager
    def running_on(self, runner: Runner) -> Iterator[None]:
        before, self._shared.runner = self.runner, runner
        try:
            yield
        finally:
            self._shared.runner = before

    def may_hash(self, size: int) -> bool:
        """Whether so many more bytes fit `HASHED_BYTES`. If so, they count as used."""
        if fits := sum(self.hashed_sizes) + size <= HASHED_BYTES:
            self.hashed_sizes.append(size)
        return fits

    @property
    def cache(self) -> Cache:
        return self._shared.cache

    @property
    def copies(self) -> Copies:
        return self._shared.copies

    @property
    def tokenizer(self) -> Tokenizer:
        return self._shared.tokenizer(self.conventions.tokenizer)

    def vocabulary_of_ids(self, vocab_size: int | None) -> Vocabulary:
        """For data that is tokenized already. A tokenizer tells of its ids only if the user named one."""
        known = Vocabulary() if self.options.tokenizer is None else self.tokenizer_vocabulary()
        if vocab_size is not None and vocab_size < (known.size or 0):
            raise ConfigError(f"vocab_size={vocab_size}, but the tokenizer has {known.size} ids. Fix one of them.")
        return replace(known, size=vocab_size or known.size)

    def tokenizer_vocabulary(self) -> Vocabulary:
        tokenizer = self.tokenizer
        pad_id = tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id
        return Vocabulary(tokenizer.size, tokenizer.id_hash, tokenizer.eos_id, pad_id, tokenizer)
