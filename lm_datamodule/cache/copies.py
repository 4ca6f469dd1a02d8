"""Local copies of remote shards, shared by the processes of a node and bounded in size."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.background import start_thread
from lm_datamodule.base.errors import DataError
from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.memory import map_file
from lm_datamodule.base.storage import File, hash_file, stat
from lm_datamodule.cache.memo import read_json, write_json
from lm_datamodule.cache.store import COPY, Cache, key_of

_DOWNLOADS = 8


class Copies:
    """Fetches, checks and evicts the copies.

    A receipt beside each copy holds its checksum and stamp. The receipt's mtime is when some process last wanted the
    copy. The copy that was longest out of use is evicted first.
    """

    def __init__(self, cache: Cache, limit: int | None) -> None:
        self.cache, self.limit = cache, limit
        self._threads: dict[Path, threading.Thread] = {}
        """The downloads that were started. In a forked child, Python marks them all as ended."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Copies, (self.cache, self.limit)

    def want(self, files: Iterable[File]) -> None:
        """Keep the copies of these files from eviction, and start to fetch the missing ones."""
        self._threads = {path: thread for path, thread in list(self._threads.items()) if thread.is_alive()}
        for file in files:
            path = self._path(file)
            _mark_as_wanted(path)
            if not path.exists() and path not in self._threads and len(self._threads) < _DOWNLOADS:
                self._threads[path] = start_thread(self._fetch_quietly, file)

    def map(self, file: File, fetch: bool) -> tuple[File, Array] | None:
        """Return the local copy and its bytes. If there is none, wait for one, or without `fetch` return None."""
        if (copy := self._intact_copy(file)) is not None:
            with contextlib.suppress(DataError):  # another process may have evicted it since
                return copy, map_file(copy.location, copy.size, random=True)
        if not fetch:
            return None
        if (thread := self._threads.get(self._path(file))) is not None:
            thread.join()
        with self._locked(file):  # so nothing evicts it now, and a failure is for good
            copy = self._fetch(file)
            return copy, map_file(copy.location, copy.size, random=True)

    def _path(self, file: File) -> Path:
        return self.cache.copies / (content_key(file.key, file.size, file.stamp, file.sample) + COPY)

    def _intact_copy(self, file: File) -> File | None:
        """Return the copy, if it is there and still holds what was downloaded."""
        path = self._path(file)
        with contextlib.suppress(DataError, OSError):
            copy, receipt = stat(str(path)), read_json(_receipt(path))
            if isinstance(receipt, dict) and copy.size == file.size:
                has_same_stamp = copy.has_sure_stamp and copy.stamp == receipt.get("stamp")
                is_untouched = has_same_stamp and receipt.get("boot") == _boot_id()
                return copy if is_untouched or hash_file(copy) == receipt.get("checksum") else None
        return None

    @contextlib.contextmanager
    def _locked(self, file: File) -> Iterator[None]:
        with self.cache.writing(), self.cache.lock(key_of(self._path(file).name)):
            yield

    def _fetch_quietly(self, file: File) -> None:
        # The read that needs it tries again, and reports. The RuntimeError is that of a pool while Python exits.
        with contextlib.suppress(DataError, RuntimeError), self._locked(file):
            self._fetch(file)

    def _fetch(self, file: File) -> File:
        if (copy := self._intact_copy(file)) is not None:
            return copy
        path = self._path(file)
        draft, checksum = path.with_name(path.name + ".tmp"), xxhash.xxh3_128()
        path.unlink(missing_ok=True)
        try:
            self._reserve(draft, file.size)
            with draft.open("r+b") as out:
                for data in file.buffers():
                    out.write(data)
                    checksum.update(data)
                if _boot_id() is None:
                    out.flush()
                    os.fsync(out.fileno())
            file.checked()
            with self.cache.lock("shards"):  # or a count of the copies could miss it under both names
                os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        copy = stat(str(path))
        write_json(_receipt(path), {"checksum": checksum.hexdigest(), "stamp": copy.stamp, "boot": _boot_id()})
        _mark_as_wanted(path)
        return copy

    def _reserve(self, draft: Path, size: int) -> None:
        """Make room, and claim it with a file of the full size."""
        self.cache.copies.mkdir(exist_ok=True)
        with self.cache.lock("shards"):
            draft.unlink(missing_ok=True)
            if self.limit is not None:
                self._evict_down_to(self.limit - size)
            with draft.open("wb") as out:
                out.truncate(size)

    def _evict_down_to(self, size: int) -> None:
        copies = []
        for path in self.cache.copy_files():
            with contextlib.suppress(FileNotFoundError):
                wanted = _receipt(path) if _receipt(path).exists() else path
                copies.append((wanted.stat().st_mtime_ns, path.stat().st_size, path))
        excess = sum(copy_size for _, copy_size, _ in copies) - size
        for _, copy_size, path in sorted(copies):
            if excess <= 0:
                break
            # Skipped: a download in progress holds its lock, and Windows keeps a file that is mapped.
            with contextlib.suppress(OSError), self.cache.lock(key_of(path.name)).acquire(timeout=0):
                path.unlink()
                excess -= copy_size
                _receipt(path).unlink(missing_ok=True)


@functools.cache
def _boot_id() -> str | None:
    """Return what tells this start of the system from others, or None if the system does not say.

    With that, a copy needs no fsync: only a crash could leave it unwritten, and after a restart it is hashed again.
    """
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return None


def _receipt(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def _mark_as_wanted(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(_receipt(path), ns=(time.time_ns(),) * 2)
