"""Sliding windows over characters."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.encoding.characters import ASCII, Alphabet, CharacterEncoder, characters_in
from lm_datamodule.encoding.record_characters import RecordCharacterEncoder, characters_in_records
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.files import encode_splits
from lm_datamodule.sources.opened import OpenSource
from lm_datamodule.sources.text_files import TextFileSource
from lm_datamodule.sources.vocabulary import Vocabulary
from lm_datamodule.sources.windowed import RowCutter, tail_splits


@dataclass(frozen=True, repr=False, kw_only=True)
class Chars(TextFileSource):
    """Plain text, one token per character. Files are joined with nothing between."""

    backend: Literal["chars"] = "chars"
    alphabet: Literal["ascii", "bytes", "corpus"] = "ascii"
    """Code points below 128, with 0 as padding; UTF-8 bytes; or the sorted characters of all splits."""
    characters: str | None = None
    """An alphabet of your own, in place of `alphabet`. A character's id is its place in it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.characters is None:
            return
        if self.alphabet != Chars.alphabet:
            raise ConfigError(f"Chars takes characters or alphabet={self.alphabet!r}, not both. Leave one out.")
        if not self.characters or len(set(self.characters)) < len(self.characters):
            raise ConfigError("characters must list each character once. Remove the repeats.")

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        alphabet = self._alphabet(context)
        return Vocabulary(alphabet.size, alphabet.id_hash, pad_id=0, codec=alphabet)

    def open(self, context: OpenContext) -> OpenSource:
        selection = self._selection(context)
        encoder = (CharacterEncoder if self.transform is None else RecordCharacterEncoder)(self._alphabet(context))
        with self._hashed_inputs(selection.files, selection, context, encoder) as inputs:
            encoded = encode_splits(inputs, encoder, context)
        fractions = self._fractions(context, encoded)
        spans = tail_splits(encoded["train"], fractions, fraction_counts_documents=False)
        fingerprint = {} if self.transform is None else {"checksum": encoded["train"].checksum}
        opened = RowCutter.of(context, 0).open(encoded, spans, fractions, context.cache, fingerprint)
        return self._with_notes(opened, selection)

    def _alphabet(self, context: OpenContext) -> Alphabet:
        if self.characters is not None or self.alphabet != "corpus":
            return Alphabet(self.characters or {"ascii": ASCII, "bytes": None}[self.alphabet])
        selection = self._selection(context)
        with self._hashed_inputs(selection.files, selection, context, None) as found:
            inputs = [input for of_a_split in found.values() for input in of_a_split]
            find = partial(characters_in if self.transform is None else characters_in_records, inputs)
            if self.transform is not None and self.transform_version is None:
                return Alphabet(find())
            key = context.cache.key("characters", [(input.digest, input.reading) for input in inputs])
            return Alphabet(context.cache.memo.recall(key, find))
