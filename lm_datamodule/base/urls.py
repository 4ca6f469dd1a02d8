"""URLs and storage options as messages and checkpoints may hold them: without credentials."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

StorageOptions = Mapping[str, Any] | None
"""The options that are passed to fsspec. They may hold credentials."""

_PUBLIC_OPTIONS = ("anon", "client_kwargs", "endpoint_url", "profile", "project", "region_name", "requester_pays")
# In these schemes, what stands before "@" is a container and no user.
_CONTAINER_AT = re.compile(r"(abfss?|az|wasbs?|oci)://[\w$.-]+@")


def is_url(location: str) -> bool:
    return "://" in location and re.match(r"[a-zA-Z][\w+.:-]+://", location) is not None


def redact(location: str) -> str:
    """Return the URL without its user, password and query. In other schemes than HTTP, a bare "?" is a wildcard."""
    if not is_url(location):
        return location
    path, _, query = location.partition("?")
    location = path if "=" in query or path.startswith("http") else location
    if _CONTAINER_AT.match(location):
        return location
    return re.sub(r"://(?:[^/]*|[^/@]*:(?![0-9]+/)[^@]*)@", "://", location)


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the storage options that are known to hold no secret."""

    def without_secrets(value: Any) -> Any:
        if isinstance(value, Mapping):
            return public_options(value)
        return redact(value) if isinstance(value, str) else value

    return {key: without_secrets(value) for key, value in options.items() if key in _PUBLIC_OPTIONS}


def describe_error(error: BaseException, url: str, options: Mapping[str, Any] | None) -> str:
    """Describe a library's error, without the secrets that it may quote."""
    text = f"{type(error).__name__}: {error.__cause__ or error}".replace(url, redact(url))
    text = re.sub(r"\w+://\S+", lambda found: redact(found[0]), text)
    login = re.search(r"://([^@]*)@", url) if "@" not in redact(url) else None
    secrets = {*_strings_in(options or {}), url.partition("?")[2], *(login[1].split(":") if login else ())}
    secrets -= set(_strings_in(public_options(options or {})))
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings_in(item)
