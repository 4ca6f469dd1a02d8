"""What a tokenizer's definition says about its tokens: their ids, which are special, and how much text each spells."""

import base64
import re
from typing import Any, NamedTuple

import numpy as np
import orjson

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.encoding.definition import Definition

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class TokenizerSpec:
    """A parsed definition, without the settings that would cut, pad or randomise the ids."""

    def __init__(self, definition: Definition) -> None:
        try:
            self.json: dict[str, Any] = orjson.loads(definition.content)
            self.ids, self.added = _tiktoken_ids(self.json) if "ranks" in self.json else _tokenizer_json_ids(self.json)
        except (ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"tokenizer: this is not a tokenizer.json ({error!r}). Check the path.") from None
        named = {value for key, value in definition.settings.items() if key.endswith("_token")}
        named.update(definition.settings["additional_special_tokens"])
        for token in self.added:
            token["special"] = token["special"] or token["content"] in named
            self.ids[token["content"]] = token["id"]
        self.specials = {token["content"]: token for token in self.added if token["special"]}
        if "ranks" not in self.json:
            self.json.update(truncation=None, padding=None)
            if self.json["model"].get("dropout"):
                self.json["model"]["dropout"] = None


def _tokenizer_json_ids(spec: dict[str, Any]) -> tuple[dict[str, int], list[dict[str, Any]]]:
    """Return the id of each token, and the added tokens."""
    vocab = spec["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {piece: i for i, (piece, _) in enumerate(vocab)}
    return ids, spec.get("added_tokens") or []


def _tiktoken_ids(spec: dict[str, Any]) -> tuple[dict[str, int], list[dict[str, Any]]]:
    """Return the id of each token, and the added tokens.

    Tokens are spelt as in a byte-level tokenizer.json, so that one vocabulary has one hash in both forms.
    """
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    visible = {byte: 256 + i for i, byte in enumerate(hidden)}
    ids = {base64.b64decode(token).decode("latin-1").translate(visible): i for token, i in spec["ranks"].items()}
    flags = dict.fromkeys(TOKEN_FLAGS, False)
    return ids, [{"content": token, "id": i, "special": True, **flags} for token, i in spec["special"].items()]


class TokenLengths(NamedTuple):
    """The length of each token, and whether those lengths can be taken for bytes of text."""

    by_id: Ints
    """Each token's UTF-8 bytes of text, as the tokenizer has normalised it. A special token has none."""
    are_bytes: bool
    """Whether the tokens spell all of the text. WordPiece's, for one, leave the spaces out."""


def token_lengths(tokenizer: TokenizerSpec) -> TokenLengths:
    spec, ids = tokenizer.json, tokenizer.ids
    model = spec.get("model", {})
    prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    steps = [step for stage in ("normalizer", "pre_tokenizer", "decoder") for step in _flat_steps(spec.get(stage))]
    is_byte_level = "ranks" in spec or any(step["type"] == "ByteLevel" for step in steps)
    marks_spaces = any(step["type"] == "Metaspace" or step.get("content") == "▁" for step in steps)

    def length(token: str) -> int:
        if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(token):
            return 1
        text = token.removeprefix(prefix).removesuffix(suffix) or token
        return len(text) if is_byte_level else len(text.replace("▁", " ").encode())

    lengths = np.zeros(max(ids.values()) + 1, np.int64)
    has_affixes = bool(prefix or suffix)
    measure = len if is_byte_level and not has_affixes else length  # the same result, but faster
    lengths[list(ids.values())] = list(map(measure, ids))
    for token in tokenizer.added:
        lengths[token["id"]] = 0 if token["special"] else len(token["content"].encode())
    return TokenLengths(lengths, (is_byte_level or marks_spaces) and not has_affixes)


def _flat_steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the steps of a stage of tokenizer.json, with its sequences flattened."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or []
    return [step for part in inner for step in _flat_steps(part)]
