"""From a mapping to the source that it describes."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from lm_datamodule.base.errors import ConfigError, quoted_option, suggest
from lm_datamodule.sources.source import Source

BACKENDS = {"text": "Text", "chars": "Chars", "shards": "Shards", "qa": "QA", "chat": "Chat", "mix": "Mix"}
BACKENDS |= {"pairs": "Pairs", "tokenized": "Tokenized"}
"""Each backend's class, which is in the module of the backend's name."""


def source_from(source: Any) -> Source:
    """A source as it is, or from a mapping of its options with `backend`, or with its class as `_target_`."""
    if isinstance(source, Source):
        return source
    if not isinstance(source, Mapping):
        raise ConfigError(
            f"source must be one such as Text('corpus/'), or a mapping with backend, not a {type(source).__name__}."
        )
    options = {str(key): value for key, value in source.items() if key != "_target_"}
    kind = _named_class(str(source["_target_"])) if "_target_" in source else _backend_class(options.get("backend"))
    return kind(**options)


def _backend_class(backend: Any) -> type[Source]:
    if not backend:
        raise ConfigError(f"A source mapping needs backend. Choose from: {', '.join(BACKENDS)}.")
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ConfigError(f"There is no backend {quoted_option(backend)}. {suggest(backend, BACKENDS)}")
    return _named_class(f"{__package__}.{backend}.{BACKENDS[backend]}")


def _named_class(name: str) -> type[Source]:
    """One that is defined already comes first: a class from a function or a notebook cannot be imported."""
    defined = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in _subclasses(Source)}
    try:
        kind = defined.get(name) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"The source's class, {name}, cannot be imported ({error}). Define it, or pass source=."
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, Source)):
        raise ConfigError(f"_target_={name!r} is no source. Name Text, QA or the like, or a subclass of one.")
    return kind


def _subclasses(kind: Any) -> Iterator[type[Source]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
