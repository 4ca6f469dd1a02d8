"""A local file or a remote object, and whether it is still the one that was first seen."""

import dataclasses
import functools
import hashlib
import io
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from stat import S_ISREG
from typing import IO, Any

import xxhash

from lm_datamodule.base import remote
from lm_datamodule.base.background import Threads
from lm_datamodule.base.errors import DataError
from lm_datamodule.base.urls import StorageOptions, is_url, redact

REQUEST_BYTES = 16 << 20
HAS_CHANGE_TIME = sys.platform != "win32"
"""Unlike mtime, no tool can set ctime back. But on Windows it is the time of creation."""

_VERSION_KEYS = ("ETag", "etag", "blob_id", "md5Hash", "Content-MD5", "Last-Modified", "mtime", "created")
_DOWNLOAD_BYTES, _REQUESTS_AT_ONCE = 4 << 20, 4
_WHOLE_FILES, _WHOLE_BYTES = 64, 1 << 30


class _WholeBody:
    """Holds all of an object whose server ignores ranges, so that each read does not download it again.

    Only the latest few bodies are kept, in memory, and none is pickled.
    """

    _latest: "deque[_WholeBody]" = deque()  # noqa: RUF012

    def __init__(self) -> None:
        self.data = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return _WholeBody, ()

    def keep(self, data: bytes) -> None:
        latest = self._latest
        while latest:
            kept_bytes = sum(len(body.data) for body in list(latest))
            if len(latest) < _WHOLE_FILES and kept_bytes + len(data) <= _WHOLE_BYTES:
                break
            latest.popleft().data = b""
        self.data = data
        latest.append(self)


_NO_BODY = _WholeBody()
"""All local files share this body, which stays empty."""


@dataclass(slots=True, unsafe_hash=True)  # it is never changed, but a frozen one takes four times as long to make
class File:
    """A local file or a remote object, as it was when it was listed."""

    location: str = field(repr=False)
    size: int
    stamp: str
    """Changes whenever the content does: an ETag, or "ctime:mtime:inode". Empty if a server gives nothing like it."""
    options: StorageOptions = field(default=None, repr=False, compare=False)
    """fsspec's options, or None for a local file."""
    sample: str = ""
    """A hash of some of its bytes, where one was taken."""
    digest: str = ""
    """The hash of all its bytes, where that is known."""
    download: str = field(default="", repr=False, compare=False)
    """The path of a local copy that is read in place of the remote object."""
    _whole: _WholeBody = field(default=_NO_BODY, repr=False, compare=False)
    name: str = field(init=False, repr=False, compare=False)
    """The location without credentials."""

    def __post_init__(self) -> None:
        self.name = self.location if self.options is None else redact(self.location)

    @property
    def remote(self) -> bool:
        return self.options is not None

    @property
    def key(self) -> str:
        """The name in a form that tells apart URLs which differ only in their query."""
        query = "" if self.options is None else self.location.partition("?")[2]
        return f"{self.name}#{hashlib.sha256(query.encode()).hexdigest()[:16]}" if query else self.name

    @property
    def has_sure_stamp(self) -> bool:
        """Whether an unchanged stamp proves that the content is unchanged."""
        return bool(self.stamp) and (self.remote or HAS_CHANGE_TIME)

    def open(self, request_bytes: int = REQUEST_BYTES, stop: int | None = None) -> IO[bytes]:
        """Open it for reading. Each request to a server asks for at least `request_bytes`, and none past `stop`."""
        if self.remote and not self.download:
            return io.BufferedReader(_RangeReader(self, stop or self.size), request_bytes)
        try:  # with a size for its buffer, it makes fewer system calls
            return open(self.download or self.location, "rb", buffering=io.DEFAULT_BUFFER_SIZE)
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror}.") from None

    def read(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` up to `stop` or the end of the file."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        if self.download or not self.remote:
            with self.open() as stream:
                stream.seek(start)
                data = stream.read(stop - start)
        else:
            data = self._whole.data[start:stop] or self._request(start, stop)
        if len(data) != stop - start:
            raise self.changed()
        return data

    def _request(self, start: int, stop: int) -> bytes:
        data = remote.read_range(self.location, self.options, start, stop)
        if len(data) == self.size and stop - start < self.size:  # the server ignores ranges
            self._whole.keep(data)
            return data[start:stop]
        return data

    def buffers(self) -> Iterator[bytes]:
        """Yield all of a remote object, in order, with a few requests under way at once."""
        starts = iter(range(0, self.size, _DOWNLOAD_BYTES))
        with Threads(_REQUESTS_AT_ONCE) as pool:
            asked = (pool.submit(self.read, start, start + _DOWNLOAD_BYTES) for start in starts)
            waiting = deque(itertools.islice(asked, 1))  # alone, in case the server ignores ranges
            while waiting:
                data = waiting.popleft().result()
                waiting.extend(itertools.islice(asked, _REQUESTS_AT_ONCE - len(waiting)))
                yield data

    def now(self) -> "File":
        """Return the file as it is now."""
        return stat(self.location, self.options, patient=True)

    def checked(self, digest: str = "") -> "File":
        """Return this file with the stamp that it has now. Raise unless it still holds the same bytes.

        A local file may have another stamp after `chmod`, or as another node's copy. It is then compared with `digest`,
        or with the digest that it has. With neither, it passes if only its ctime moved.
        """
        now = self.now()
        if (now.size, now.stamp) == (self.size, self.stamp):
            return self
        if self.remote or now.size != self.size:
            raise self.changed()
        digest = digest or self.digest
        only_ctime_moved = now.stamp.partition(":")[2] == self.stamp.partition(":")[2]
        is_same = _hash_once(now) == digest if digest else only_ctime_moved
        if not is_same:
            raise self.changed()
        return dataclasses.replace(self, stamp=now.stamp)

    def changed(self) -> DataError:
        return DataError(f"{self.name} changed while it was in use. Put it back, or start again once it is complete.")


def hash_file(file: File) -> str:
    digest = xxhash.xxh3_128()
    with file.open() as stream:
        while buffer := stream.read(1 << 20):
            digest.update(buffer)
    return digest.hexdigest()


_hash_once = functools.lru_cache(maxsize=1024)(hash_file)  # a file in many parts is checked for each


def stat(location: str, options: StorageOptions = None, patient: bool = False) -> File:
    if is_url(location):
        return remote_file(location, remote.info(location, options, patient), options)
    return local_file(location)


def local_file(location: str) -> File:
    try:
        found = os.stat(location)
    except OSError as error:
        raise DataError(f"{location} cannot be read: {error.strerror}.") from None
    if not S_ISREG(found.st_mode):
        raise DataError(f"{location} is a pipe, device or folder. Save the data to a file: it is read more than once.")
    return File(location, found.st_size, _stamp(found))


def _stamp(found: os.stat_result) -> str:
    return f"{found.st_ctime_ns}:{found.st_mtime_ns}:{found.st_ino}"


def exists(location: str, options: StorageOptions) -> bool:
    return remote.exists(location, options) if is_url(location) else os.path.exists(location)


def remote_file(url: str, info: Mapping[str, Any], options: StorageOptions) -> File:
    if info.get("size") is None:
        raise DataError(f"{redact(url)}: the server does not give its size. Download the file and name the copy.")
    stamp = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return File(url, int(info["size"]), stamp, options or {}, _whole=_WholeBody())


class _RangeReader(io.RawIOBase):
    """A remote object as a stream."""

    def __init__(self, file: File, stop: int) -> None:
        self._file, self._at, self._stop = file, 0, stop

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._at, min(self._at + len(buffer), self._stop))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
