"""What the encoders that run a tokenizer share."""

from dataclasses import dataclass
from typing import Any

from lm_datamodule.encoding.tokenizer import Allowed, Tokenizer


@dataclass(frozen=True)
class TextEncoder:
    """A tokenizer, and the special tokens that the data may spell."""

    tokenizer: Tokenizer
    allowed: Allowed

    @property
    def id_limit(self) -> int:
        return self.tokenizer.size

    def _options(self, kind: str, **particular: Any) -> dict[str, Any]:
        """Return `Encoder.options`, from the options that only this kind of encoder has."""
        tokenizer = {"tokenizer": self.tokenizer.digest, "eos_token": self.tokenizer.eos_token}
        return {"kind": kind, **tokenizer, "allowed": self.allowed, **particular}
