"""How much text each token of a vocabulary stands for."""

import re
from typing import Any, NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.encoding.engines import TokenizerSpec

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class TokenLengths(NamedTuple):
    """The length of each token, and whether those lengths can be taken for bytes of text."""

    by_id: Ints
    """UTF-8 bytes of the text as the tokenizer has normalised it. A special token has none."""
    are_bytes: bool
    """The tokens spell all of the text. False where they leave the spaces out, as WordPiece's do."""


def token_lengths(tokenizer: TokenizerSpec) -> TokenLengths:
    spec, ids = tokenizer.json, tokenizer.ids
    model = spec.get("model", {})
    prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    steps = [step for stage in ("normalizer", "pre_tokenizer", "decoder") for step in _steps(spec.get(stage))]
    is_byte_level = "ranks" in spec or any(step["type"] == "ByteLevel" for step in steps)
    marks_spaces = any(step["type"] == "Metaspace" or step.get("content") == "▁" for step in steps)

    def length(token: str) -> int:
        if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(token):
            return 1
        text = token.removeprefix(prefix).removesuffix(suffix) or token
        return len(text) if is_byte_level else len(text.replace("▁", " ").encode())

    lengths = np.zeros(max(ids.values()) + 1, np.int64)
    lengths[list(ids.values())] = list(map(len if is_byte_level and not prefix + suffix else length, ids))
    for token in tokenizer.added:
        lengths[token["id"]] = 0 if token["special"] else len(token["content"].encode())
    return TokenLengths(lengths, (is_byte_level or marks_spaces) and not prefix + suffix)


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A stage of tokenizer.json, with its sequences flattened."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or []
    return [step for part in inner for step in _steps(part)]
