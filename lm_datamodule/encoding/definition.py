"""Reduces every way to name a tokenizer to the same two things: its content and its settings."""

import base64
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
import xxhash

from lm_datamodule.base.errors import ConfigError, import_extra, quoted_option
from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.retries import status_of
from lm_datamodule.base.storage import stat
from lm_datamodule.cache.entry import Writer
from lm_datamodule.cache.store import Cache, CannotWrite

# tiktoken pins the very files of this repo for "gpt2", and the Hub is reachable from more places than its own host.
_ALIASES = {"gpt2": "openai-community/gpt2"}
_TIKTOKEN_NAMES = ("r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base", "o200k_harmony")
_PROCESSOR_TEMPLATE = "chat_template.json"
_OPTIONAL_FILES = (
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_FOLDER_FILES = (
    *_OPTIONAL_FILES,
    _PROCESSOR_TEMPLATE,
    "additional_chat_templates/default.jinja",
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "tekken.json",
    "*.model",
)
"""Patterns for the files that decide what AutoTokenizer makes of a folder, which may hold a model's weights too."""

Meaning = Literal["file", "transformers"]
"""What a Hub id or a folder stands for: its tokenizer.json as it is stored, or what AutoTokenizer makes of it."""
Locate = Callable[[str], Path | None]
"""Gives the path of one of a saved tokenizer's files by name."""


@dataclass(frozen=True)
class Definition:
    """All that a tokenizer is made from, as plain values."""

    content: bytes
    """The JSON of a tokenizer.json, or of a tiktoken encoding's ranks, pattern and special tokens."""
    settings: dict[str, Any]
    """`eos_token` and the like as text, `additional_special_tokens` and `chat_template`."""
    unreachable: tuple[str, ...] = ()
    """The optional files that the Hub could not be asked for."""

    @property
    def digest(self) -> str:
        return content_key(xxhash.xxh3_128_hexdigest(self.content), self.settings)


def define(tokenizer: Any, cache: Cache, meaning: Meaning = "file") -> Definition:
    """Return the definition of a name, a path or an object. `meaning` applies only to a Hub id or a folder."""
    if not isinstance(tokenizer, str):
        return _from_object(tokenizer)
    path = Path(os.path.expanduser(tokenizer))
    is_name = tokenizer in _ALIASES or tokenizer in _TIKTOKEN_NAMES
    is_path = path.exists() or path.is_absolute() or tokenizer.startswith(".") or path.suffix == ".json"
    if is_name or not is_path:  # a name keeps what it first stood for, so that a warm start needs no server
        key = [tokenizer] if is_name or meaning == "file" else [tokenizer, meaning]
        return _cached(tokenizer, key, cache, lambda: _download(tokenizer, meaning))
    if path.is_dir() and meaning == "transformers":
        files = [file for pattern in _FOLDER_FILES for file in sorted(path.glob(pattern)) if file.is_file()]
        key = [*map(str, files), *cache.memo.digests([stat(str(file)) for file in files])]
        return _cached(tokenizer, key, cache, lambda: _from_auto_tokenizer(str(path), path.joinpath))
    main = path / "tokenizer.json" if path.is_dir() else path
    return _from_files(str(main), lambda name: main if name == "tokenizer.json" else main.parent / name)


def template_in(path: str) -> str:
    """Return the chat template in a Jinja file, or in a JSON file such as a processor's chat_template.json."""
    try:
        text = Path(path).expanduser().read_text("utf-8-sig")
        template = orjson.loads(text)["chat_template"] if path.endswith(".json") else text
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"chat_template: no template can be read from {quoted_option(path)} ({type(error).__name__}). "
            'Give Jinja text, or the path of a file of it, or of a JSON file with a "chat_template".'
        ) from None
    if not isinstance(template, str) or "{" not in template:
        raise ConfigError(f"chat_template: {path} does not hold one Jinja template. Give a file that does.")
    return template


def _cached(tokenizer: str, key_parts: list[str], cache: Cache, load: Callable[[], Definition]) -> Definition:
    """Return the definition that the cache has under this key. Otherwise load it, and keep it if it is complete."""
    key = cache.key("tokenizer", *key_parts)
    if (entry := cache.find(key)) is not None:
        return Definition(entry.load("content").tobytes(), entry.manifest["settings"])
    definition = load()

    def write(writer: Writer) -> dict[str, Any]:
        writer.append(content=np.frombuffer(definition.content, np.uint8))
        return {"kind": "tokenizer", "inputs": [tokenizer], "settings": definition.settings}

    if not definition.unreachable:
        with contextlib.suppress(CannotWrite):
            cache.build(key, write)
    return definition


def _download(name: str, meaning: Meaning) -> Definition:
    try:
        if name in _TIKTOKEN_NAMES:
            import tiktoken

            return _from_object(tiktoken.get_encoding(name))
        if name in _ALIASES:  # like a tiktoken encoding, it has no settings
            return _from_files(name, {"tokenizer.json": _hub_file(_ALIASES[name], "tokenizer.json", [])}.get)
        unreachable: list[str] = []
        load = _from_files if meaning == "file" else _from_auto_tokenizer
        definition = load(name, lambda file: _hub_file(name, file, unreachable))
        return replace(definition, unreachable=tuple(unreachable))
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"tokenizer={name!r} is no local path and cannot be downloaded ({type(error).__name__}). Check the name, "
            "the network and, for a gated model, your login; or give the path of a tokenizer.json."
        ) from error


def _hub_file(repo: str, name: str, unreachable: list[str]) -> Path | None:
    """Return the file's local path, or None. Add an optional file that cannot be asked for to `unreachable`."""
    import huggingface_hub as hub

    if (cached := hub.try_to_load_from_cache(repo, name)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hub.hf_hub_download(repo, name))
    except hub.errors.LocalEntryNotFoundError as error:  # offline, an outage, or a mirror's way to say "not found"
        if name.startswith("tokenizer"):
            raise
        if status_of(error) != 404:
            unreachable.append(name)
    except hub.errors.EntryNotFoundError:
        pass
    return None


def _from_auto_tokenizer(name: str, locate: Locate) -> Definition:
    """Load a Hub id or a folder with transformers, which may change the tokenizer that its files describe."""

    def has(file: str) -> bool:
        return (path := locate(file)) is not None and path.is_file()

    for file in ("tokenizer_config.json", *_OPTIONAL_FILES):
        locate(file)  # this notices an outage, which transformers would take for a missing file
    transformers = import_extra("transformers", "chat")
    try:
        # Without `mistral_format`, mistral-common would give a tokenizer that has no tokenizer.json.
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, mistral_format=False)
    except Exception as error:
        raise ConfigError(
            f"tokenizer={name!r} cannot be loaded by AutoTokenizer, which may run no code of the model's here. Load "
            f"it yourself and pass the object, or give the path of its tokenizer.json. The cause: {error!r}"
        ) from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise ConfigError(f"tokenizer={name!r} is no fast tokenizer in transformers. Give a tokenizer.json's path.")
    if not any(map(has, ["tokenizer.json", *loaded.vocab_files_names.values()])):  # transformers makes an empty one
        raise _no_vocabulary(name)
    if not loaded.chat_template and has(_PROCESSOR_TEMPLATE):
        loaded.chat_template = template_in(str(locate(_PROCESSOR_TEMPLATE)))
    return _from_object(loaded)


def _no_vocabulary(label: str) -> ConfigError:
    return ConfigError(f"tokenizer: there is no tokenizer.json at {label}. Save one with save_pretrained().")


def _from_files(label: str, locate: Locate) -> Definition:
    """Read a saved tokenizer as it is stored."""

    def read(name: str) -> bytes:
        path = locate(name)
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf") if path is not None and path.is_file() else b""

    if not (content := read("tokenizer.json")):
        raise _no_vocabulary(label)
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        try:
            config |= {key: value for key, value in orjson.loads(read(name) or b"{}").items() if value is not None}
        except (ValueError, AttributeError) as error:
            raise ConfigError(f"tokenizer: the {name} of {label} is not valid JSON ({error}). Fix it.") from None
    template = read("chat_template.jinja").decode().replace("\r\n", "\n")
    return Definition(content, _settings(config, template or config.get("chat_template")))


def _settings(config: dict[str, Any], template: Any) -> dict[str, Any]:
    def spelling(token: Any) -> str:
        return str(token["content"] if isinstance(token, dict) else token)

    settings: dict[str, Any] = {
        key: spelling(value)
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    others = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    settings["additional_special_tokens"] = list(map(spelling, others.values() if isinstance(others, dict) else others))
    if isinstance(template, list):
        template = {item["name"]: item["template"] for item in template}
    if isinstance(template, dict):
        if template.get("tool_use"):
            settings["tool_use_template"] = template["tool_use"]
        template = template.get("default")
    return settings | {"chat_template": template}


def _from_object(tokenizer: Any) -> Definition:
    if hasattr(tokenizer, "_mergeable_ranks"):
        ranks = {base64.b64encode(token).decode(): rank for token, rank in tokenizer._mergeable_ranks.items()}
        content = {"ranks": ranks, "pattern": tokenizer._pat_str, "special": tokenizer._special_tokens}
        return Definition(orjson.dumps(content), _settings({}, None))
    if hasattr(tokenizer, "backend_tokenizer"):
        config = {**tokenizer.special_tokens_map, "additional_special_tokens": tokenizer.all_special_tokens}
        return Definition(tokenizer.backend_tokenizer.to_str().encode(), _settings(config, tokenizer.chat_template))
    if hasattr(tokenizer, "to_str"):
        return Definition(tokenizer.to_str().encode(), _settings({}, None))
    if hasattr(tokenizer, "tokenizer"):
        raise ConfigError(
            f"tokenizer is a processor ({type(tokenizer).__name__}). Pass tokenizer=processor.tokenizer, and give a "
            "Chat or Pairs chat_template=processor.chat_template."
        )
    raise ConfigError(
        "tokenizer must be a name, a path, a tiktoken.Encoding, a tokenizers.Tokenizer or a fast transformers "
        f"tokenizer, not {quoted_option(tokenizer)}."
    )
