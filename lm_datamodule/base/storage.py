"""A local file or a remote object, read with retries, and never named with its credentials."""

import errno
import hashlib
import io
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from stat import S_ISREG
from typing import IO, Any, TypeVar

from lm_datamodule.base.errors import ConfigError, DataError

T = TypeVar("T")
R = TypeVar("R")

REQUEST_BYTES = 16 << 20
_LISTING_SECONDS, _REQUESTS_AT_ONCE = 10.0, 16
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
_VERSION_KEYS = ("ETag", "etag", "blob_id", "md5Hash", "Content-MD5", "Last-Modified", "mtime", "created")
_PUBLIC_OPTIONS = ("anon", "client_kwargs", "endpoint_url", "profile", "project", "region_name", "requester_pays")


def is_url(location: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.:-]+://", location) is not None


def redact(location: str) -> str:
    """A URL without its user, password and query. In other schemes than HTTP, a bare "?" is a wildcard."""
    if not is_url(location):
        return location
    path, _, query = location.partition("?")
    location = path if "=" in query or path.startswith("http") else location
    return re.sub(r"://(?:[^/]*|[^/@]*:(?![0-9]+/)[^@]*)@", "://", location)


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The storage options that are known to hold no secret."""
    kept = {key: value for key, value in options.items() if key in _PUBLIC_OPTIONS}
    return {
        key: public_options(value) if isinstance(value, Mapping) else redact(value) if isinstance(value, str) else value
        for key, value in kept.items()
    }


@dataclass(frozen=True)
class File:
    location: str = field(repr=False)
    size: int
    stamp: str
    """Changes whenever the content does. Empty if the server gives nothing of the kind."""
    options: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    """fsspec's options, or None for a local file."""
    sample: str = ""
    """A hash of some of its bytes, where one was taken."""

    @property
    def remote(self) -> bool:
        return self.options is not None

    @property
    def name(self) -> str:
        return redact(self.location) if self.remote else self.location

    @property
    def key(self) -> str:
        """Unlike the name, it tells apart URLs that differ only in their query."""
        query = self.location.partition("?")[2] if self.remote else ""
        return f"{self.name}#{hashlib.sha256(query.encode()).hexdigest()[:16]}" if query else self.name

    def open(self) -> IO[bytes]:
        if self.remote:
            return io.BufferedReader(_RangeReader(self), REQUEST_BYTES)
        try:
            return open(self.location, "rb")
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror}.") from None

    def read(self, start: int, stop: int) -> bytes:
        """The bytes from `start` up to `stop` or the end of the file."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        if not self.remote:
            with self.open() as stream:
                stream.seek(start)
                data = stream.read(stop - start)
        else:
            data = request(self.location, self.options, lambda fs, path: fs.cat_file(path, start=start, end=stop))
            if len(data) == self.size:  # a server may ignore the range
                data = data[start:stop]
        if len(data) != stop - start:
            raise self._changed()
        return data

    def check_unchanged(self) -> None:
        now = stat(self.location, self.options, patient=True)
        if (now.size, now.stamp) != (self.size, self.stamp):
            raise self._changed()

    def _changed(self) -> DataError:
        return DataError(f"{self.name} changed while it was in use. Put it back, or start again once it is complete.")


def stat(location: str, options: Mapping[str, Any] | None = None, patient: bool = False) -> File:
    if is_url(location):
        info = request(location, options, lambda fs, path: fs.info(path), patient)
        return remote_file(location, info, options)
    try:
        found = os.stat(location)
    except OSError as error:
        raise DataError(f"{location} cannot be read: {error.strerror}.") from None
    if not S_ISREG(found.st_mode):
        raise DataError(f"{location} is a pipe, device or folder. Save the data to a file: it is read more than once.")
    # ctime comes first: Notes.digests reads it. Unlike mtime, no tool can set it back.
    return File(location, found.st_size, f"{found.st_ctime_ns}:{found.st_mtime_ns}:{found.st_ino}")


def exists(location: str, options: Mapping[str, Any] | None) -> bool:
    def look(filesystem: Any, path: str) -> bool:
        try:
            return bool(filesystem.info(path))
        except (FileNotFoundError, PermissionError) as error:  # fsspec's own exists() also says no to a passing fault
            if _may_pass(error):
                raise
            return False

    return request(location, options, look) if is_url(location) else os.path.exists(location)


def remote_file(url: str, info: Mapping[str, Any], options: Mapping[str, Any] | None) -> File:
    if info.get("size") is None:
        raise DataError(f"{redact(url)}: the server does not give its size. Download the file and name the copy.")
    stamp = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return File(url, int(info["size"]), stamp, options or {})


def request(url: str, options: Mapping[str, Any] | None, call: Callable[[Any, str], T], patient: bool = True) -> T:
    """`call(filesystem, path)`, tried again while the fault looks like a passing one."""
    seconds = float(os.environ.get("LM_DATAMODULE_RETRY_SECONDS", 300))
    deadline = time.monotonic() + (seconds if patient else min(seconds, _LISTING_SECONDS))
    pause = 0.1
    while True:
        filesystem, path = _filesystem(url, options or {})
        try:
            filesystem.invalidate_cache()
            return call(filesystem, path)
        except Exception as error:
            if not _may_pass(error) or time.monotonic() + pause > deadline:
                problem = _describe(error, url, options)
                break
        time.sleep(pause)
        pause = min(2 * pause, 5.0)
    # Raised out here, so that no traceback carries the library's own text, which may quote a signed URL.
    raise DataError(f"{redact(url)} cannot be read ({problem}). Check the URL, the network and storage_options.")


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map` for calls that wait for a server."""
    first = list(map(function, items[:1]))  # alone, so that the others share its connection and what it finds out
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return first + list(pool.map(function, items[1:]))


def _filesystem(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url, **options)  # type: ignore[no-any-return]
    except ImportError as error:
        extra = _EXTRAS.get(url.partition("://")[0])
        problem = f'run pip install "lm-datamodule[{extra}]"' if extra else str(error)
    except Exception as error:
        problem = _describe(error, url, options)
    raise ConfigError(f"{redact(url)} cannot be opened: {problem}")


def _may_pass(error: BaseException) -> bool:
    cause = error.__cause__ or error  # fsspec reports every failed HTTP look-up as FileNotFoundError
    status = getattr(cause, "status", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    if isinstance(error, FileNotFoundError):
        return isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
    lasting = isinstance(error, PermissionError | TypeError | ValueError | NotImplementedError)
    return not (lasting or "Credential" in type(error).__name__ or getattr(error, "errno", None) == errno.EINVAL)


def _describe(error: BaseException, url: str, options: Mapping[str, Any] | None) -> str:
    text = f"{type(error).__name__}: {error.__cause__ or error}".replace(url, redact(url))
    text = re.sub(r"\w+://\S+", lambda found: redact(found[0]), text)
    login = re.search(r"://([^@]*)@", url) if "@" not in redact(url) else None
    secrets = {*_strings(options or {}), url.partition("?")[2], *(login[1].split(":") if login else ())}
    secrets -= set(_strings(public_options(options or {})))
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


class _RangeReader(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._at, self._at + len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
