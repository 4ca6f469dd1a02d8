"""Local copies of remote shards, shared by the processes of a node and bounded in size."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import DataError
from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.memory import map_file
from lm_datamodule.base.storage import REQUEST_BYTES, File
from lm_datamodule.cache.store import Cache

_DOWNLOADS = 8


class Copies:
    """A copy's mtime is when some process last wanted it. The longest unwanted goes first."""

    def __init__(self, cache: Cache, limit: int | None) -> None:
        self.cache, self.limit = cache, limit
        self._folder = cache.copies
        self._process = os.getpid()
        self._threads: dict[Path, threading.Thread] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Copies, (self.cache, self.limit)

    def want(self, files: Iterable[File]) -> None:
        """Keep these from eviction, and start to fetch the missing ones."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._process, self._threads = os.getpid(), {}
        self._threads = {path: thread for path, thread in list(self._threads.items()) if thread.is_alive()}
        for file in files:
            path = self._path(file)
            if not self._touch(path, file) and path not in self._threads and len(self._threads) < _DOWNLOADS:
                thread = self._threads[path] = threading.Thread(target=self._fetch_quietly, args=(file,), daemon=True)
                thread.start()

    def map(self, file: File, fetch: bool) -> Array | None:
        """The bytes of the local copy. If there is none, wait for one, or without `fetch` return None."""
        path = self._path(file)
        while True:
            with contextlib.suppress(DataError):  # another process may evict it at any moment
                if self._is_whole(path, file):
                    return map_file(str(path), file.size, random=True)
            if not fetch:
                return None
            self._fetch(file)

    def _path(self, file: File) -> Path:
        return self._folder / content_key(file.key, file.size, file.stamp, file.sample)

    def _is_whole(self, path: Path, file: File) -> bool:
        try:
            return path.stat().st_size == file.size
        except OSError:
            return False

    def _touch(self, path: Path, file: File) -> bool:
        with contextlib.suppress(OSError):
            os.utime(path, ns=(time.time_ns(),) * 2)
        return self._is_whole(path, file)

    def _fetch_quietly(self, file: File) -> None:
        with contextlib.suppress(DataError):  # the read that needs this shard tries again, and reports
            self._fetch(file)

    def _fetch(self, file: File) -> None:
        path = self._path(file)
        draft = path.with_suffix(".tmp")
        with self.cache.writing(), self.cache.lock(path.name):
            if self._is_whole(path, file):
                return
            try:
                self._reserve(draft, file.size)
                with draft.open("r+b") as out:
                    for start in range(0, file.size, REQUEST_BYTES):
                        out.write(file.read(start, start + REQUEST_BYTES))
                    out.flush()
                    os.fsync(out.fileno())
                file.checked()
                os.replace(draft, path)
                self._touch(path, file)
            finally:
                draft.unlink(missing_ok=True)

    def _reserve(self, draft: Path, size: int) -> None:
        """Make room, and claim it with a file of the full size."""
        self._folder.mkdir(exist_ok=True)
        with self.cache.lock("shards"):
            draft.unlink(missing_ok=True)
            held = []
            for path in self._folder.iterdir() if self.limit is not None else ():
                with contextlib.suppress(FileNotFoundError):
                    found = path.stat()
                    held.append((found.st_mtime_ns, found.st_size, path))
            excess = sum(size for _, size, _ in held) + size - (self.limit or size)
            for _, freed, path in sorted(held):
                if excess <= 0:
                    break
                # Skipped: a download in progress holds its lock, and Windows keeps a file that is mapped.
                with contextlib.suppress(OSError), self.cache.lock(path.stem).acquire(timeout=0):
                    path.unlink()
                    excess -= freed
            with draft.open("wb") as out:
                out.truncate(size)
