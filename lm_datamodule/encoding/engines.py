"""The libraries that turn text into ids, behind one protocol: fastokens where it can, and tokenizers elsewhere."""

import itertools
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import fastokens
import numpy as np
import orjson

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.encoding.tokenizer_spec import TOKEN_FLAGS


class Engine(Protocol):
    """A tokenizer library with one tokenizer loaded."""

    def encode(self, texts: Sequence[str], with_template: bool = False) -> tuple[Array, Ints]:
        """Return all ids, and the edges between the texts. Text that spells a special token stays text."""

    def decode(self, ids: list[int]) -> str: ...

    def add(self, tokens: list[dict[str, Any]]) -> list[int]:
        """Add ordinary tokens, given as tokenizer.json lists them, and return their ids."""


def load_engine(spec: dict[str, Any], hide_specials: bool = True) -> Engine:
    """Load the fastest engine that runs this tokenizer. Without `hide_specials`, it is for decoding only."""
    try:
        if "ranks" in spec:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "ranks.tiktoken")
                path.write_text("".join(f"{token} {rank}\n" for token, rank in spec["ranks"].items()))
                return _Fastokens(fastokens.Tokenizer.from_tiktoken(str(path), spec["pattern"], spec["special"]))
        spec = _without_special_pieces(spec) if hide_specials else spec
        if spec["model"].get("byte_fallback") and ">" not in spec["model"]["vocab"]:
            return _Tokenizers(spec)  # fastokens would find special tokens in text that such a vocabulary cannot spell
        try:
            return _Fastokens(fastokens.Tokenizer.from_json_str(orjson.dumps(_with_one_split(spec)).decode()), spec)
        except ValueError:
            return _Tokenizers(spec)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise ConfigError(
            f"tokenizer: it cannot be loaded ({error}). If a newer release of tokenizers saved it, install that one."
        ) from None


def _with_one_split(spec: dict[str, Any]) -> dict[str, Any]:
    """SmolLM2 and StarCoder cut at each digit and then as GPT-2 does. As one pattern, that is four times as fast."""
    steps = (spec.get("pre_tokenizer") or {}).get("pretokenizers") or []
    if len(steps) != 2 or steps[0] != {"type": "Digits", "individual_digits": True}:
        return spec
    if steps[1]["type"] != "ByteLevel" or steps[1].get("add_prefix_space") or not steps[1].get("use_regex", True):
        return spec
    # Spelt out, since PCRE2 takes U+180E for a space and lacks the digits of Unicode 17.
    space = r"\t-\r \x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}"
    digit = r"\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}"
    words = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?[^{space}\p{{L}}{digit}]+"
    pattern = rf"[{digit}]|{words}|[{space}]+(?![^{space}{digit}])|[{space}]+"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {**spec, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, {**steps[1], "use_regex": False}]}}


def hides_specials(spec: dict[str, Any]) -> bool:
    """Whether the engine that encodes has its special tokens misspelt, and so cannot decode them."""
    return "ranks" not in spec and not isinstance(spec["model"]["vocab"], dict)


def _without_special_pieces(spec: dict[str, Any]) -> dict[str, Any]:
    """A Unigram model lists special tokens among its pieces, and would find them in text. Misspell them there."""
    if not hides_specials(spec):
        return spec
    pieces = spec["model"]["vocab"]
    added = spec.get("added_tokens") or []
    hidden = {token["content"] for token in added if token["special"] and token["id"] < len(pieces)}
    vocab = [[f"\ufdd2{piece}" if piece in hidden else piece, score] for piece, score in pieces]
    kept = [token for token in added if token["content"] not in hidden]
    return {**spec, "model": {**spec["model"], "vocab": vocab}, "added_tokens": kept}


class _Fastokens:
    """The fast engine. It hands the texts that it refuses to `_Tokenizers`."""

    def __init__(self, tokenizer: Any, spec: dict[str, Any] | None = None) -> None:
        self._tokenizer, self._spec = tokenizer, spec
        self._added: list[dict[str, Any]] = []

    def encode(self, texts: Sequence[str], with_template: bool = False) -> tuple[Array, Ints]:
        try:
            ids, edges = self._tokenizer.encode_batch_flat(texts, with_template, split_special_tokens=True)
        except ValueError as error:
            # It refuses a byte that has no token, such as 0x04 for SmolLM2, where tokenizers has a rule for it.
            if self._spec is None or isinstance(error, UnicodeError):
                raise DataError(f"The tokenizer cannot encode some text ({error}). Use one that can.") from None
            if len(texts) < 16:
                return self._reference.encode(texts, with_template)
            return self._encode_in_halves(texts)
        return np.frombuffer(ids, "<u4"), np.frombuffer(edges, "<i8")

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def add(self, tokens: list[dict[str, Any]]) -> list[int]:
        added = [SimpleNamespace(content=t["content"], special=False, **{f: t[f] for f in TOKEN_FLAGS}) for t in tokens]
        self._tokenizer.add_tokens(added)
        self._added += tokens
        vars(self).pop("_reference", None)  # it is loaded again, with these tokens
        return [self._tokenizer.token_to_id(token["content"]) for token in tokens]

    def _encode_in_halves(self, texts: Sequence[str]) -> tuple[Array, Ints]:
        """Narrow down the texts that are refused, so that the slower engine gets few."""
        middle = len(texts) // 2
        first_ids, first_edges = self.encode(texts[:middle])
        second_ids, second_edges = self.encode(texts[middle:])
        return np.concatenate([first_ids, second_ids]), np.concatenate([first_edges, second_edges[1:] + len(first_ids)])

    @cached_property
    def _reference(self) -> Engine:
        reference = _Tokenizers(self._spec)
        reference.add(self._added)  # both libraries number added tokens alike
        return reference


class _Tokenizers:
    """The reference engine, which runs any tokenizer.json."""

    def __init__(self, spec: Any) -> None:
        import tokenizers

        self._source = tokenizers.Tokenizer.from_str(orjson.dumps(spec).decode())
        self._compile()

    def _compile(self) -> None:
        # Release 1.0 of tokenizers encodes with a compiled object, and takes `encode_special_tokens` as an argument.
        if hasattr(self._source, "compile"):
            self._tokenizer = self._source.compile()
            self._encode, self._options = self._tokenizer.encode_batch, {"encode_special_tokens": True}
        else:
            self._source.encode_special_tokens = True
            self._tokenizer, self._encode, self._options = self._source, self._source.encode_batch_fast, {}

    def encode(self, texts: Sequence[str], with_template: bool = False) -> tuple[Array, Ints]:
        ids = [found.ids for found in self._encode(texts, add_special_tokens=with_template, **self._options)]
        return np.fromiter(itertools.chain.from_iterable(ids), np.uint32), edges_of(list(map(len, ids)))

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def add(self, tokens: list[dict[str, Any]]) -> list[int]:
        import tokenizers

        self._source.add_tokens([tokenizers.AddedToken(t["content"], **{f: t[f] for f in TOKEN_FLAGS}) for t in tokens])
        self._compile()
        return [self._tokenizer.token_to_id(token["content"]) for token in tokens]
