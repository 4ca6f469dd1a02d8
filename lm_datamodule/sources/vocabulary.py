"""What the ids of a source mean."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import ConfigError


class Codec(Protocol):
    """A tokenizer or an alphabet: what turns text into ids and back."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def token_bytes(self) -> Ints | None:
        """The bytes of text that each id stands for, with 0 for special tokens. None if that is not known."""


@dataclass(frozen=True)
class Vocabulary:
    """What is known of a source's ids, with None for the rest. The `known_` methods raise in place of None."""

    size: int | None = None
    id_hash: str | None = None
    """A hash of which token has which id."""
    eos_id: int | None = None
    pad_id: int | None = None
    codec: Codec | None = None

    def known_size(self) -> int:
        return _known(self.size, "vocab_size")

    def known_eos_id(self) -> int | None:
        """None where it is known that there is none."""
        return self.eos_id if self.codec is not None else _known(self.eos_id, "eos_id")

    def known_pad_id(self) -> int:
        return self.pad_id or 0 if self.codec is not None else _known(self.pad_id, "vocab_size")

    def known_codec(self) -> Codec:
        if self.codec is None:
            raise ConfigError("Token files do not say what their ids mean. Set tokenizer to encode or decode.")
        return self.codec

    def token_bytes(self) -> Ints | None:
        """As `Codec.token_bytes`, with 0 for the ids that Shards may have beyond their tokenizer's."""
        if self.codec is None or self.size is None or (sizes := self.codec.token_bytes()) is None:
            return None
        return np.pad(sizes, (0, self.size - len(sizes)))

    def agrees_with(self, size: int | None, id_hash: str | None) -> bool:
        if self.id_hash is not None and id_hash is not None:
            return self.id_hash == id_hash
        return self.size is None or size is None or self.size == size


def _known(value: int | None, option: str) -> int:
    if value is None:
        raise ConfigError(f"Token files do not say what their vocabulary is. Set {option} on the source, or tokenizer.")
    return value
