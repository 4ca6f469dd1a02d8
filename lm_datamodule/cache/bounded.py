"""The part of the cache that holds the encoded chunks of streams, and stays under a size."""

import contextlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

from filelock import FileLock

from lm_datamodule.base.background import is_exiting
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.cache.entry import Arrays, Entry, Writer
from lm_datamodule.cache.memo import DRAFT
from lm_datamodule.cache.store import Cache, key_of

_LARGEST_CLAIM, _MANIFEST_BYTES = 16 << 20, 4096


class _StoredFile(NamedTuple):
    """A file in the cache. The one that was longest out of use sorts first."""

    used_at: int
    size: int
    path: str


class TooLarge(ConfigError):
    """One entry is larger than the whole cache may be."""


class BoundedCache(Cache):
    """A cache in which the entry that was longest out of use makes room for a new one.

    Entries are mapped before they are returned, so eviction cannot invalidate them. A manifest's mtime is when some
    process last wanted its entry.
    """

    def __init__(self, cache: Cache, limit: int) -> None:
        super().__init__(cache.chunks)
        self.limit = limit

    def find(self, key: str) -> Entry | None:
        if (entry := super().find(key)) is None:
            return None
        try:
            entry.hold()
        except DataError:  # another process has evicted it since
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key, ".json"))
        return entry

    def build(self, key: str, write: Callable[[Writer], dict[str, Any]]) -> Entry:
        while True:  # an entry that was just written is not mapped yet, and the next round finds and maps it
            entry = super().build(key, write)
            if entry.is_held:
                return entry

    def derive(self, kind: str, key: Any, compute: Callable[[], Iterable[Arrays]], keep: bool = True) -> Arrays:
        return super().derive(kind, key, compute, keep=False)

    def lock(self, name: str) -> FileLock:
        """Return one of a few thousand locks that all keys share, since a lock file for each key would pile up."""
        return super().lock(name[:3])

    def lock_room(self) -> FileLock:
        """Return the lock under which no other draft grows and no other process evicts."""
        return super().lock("room")

    def _open_draft(self, draft: Path) -> IO[bytes]:
        return _Draft(draft, self)

    def _claim_temporary_bytes(self, draft: IO[bytes], size: int) -> None:
        assert isinstance(draft, _Draft)
        draft.temporary_bytes = size
        draft.write(b"")

    def _publish(self, draft: Path, path: Path) -> None:
        with self.lock_room():  # or a count of the files could miss it under both names
            super()._publish(draft, path)

    def claim(self, draft: IO[bytes], needed: int) -> int:
        """Make room for a draft of at least so many bytes, and lengthen it. Return its new size."""
        if needed > self.limit:
            raise TooLarge(
                f"cache_limit leaves {self.limit:,} bytes for streams, and this chunk's tokens take more. Raise it."
            )
        # Each claim lists the whole folder, so it takes some room to spare.
        spare = max(needed // 4, _MANIFEST_BYTES, min(_LARGEST_CLAIM, self.limit // 256))
        size = min(self.limit, needed + spare)
        with self.lock_room():
            self._evict(size - os.fstat(draft.fileno()).st_size)
            draft.truncate(size)
        return size

    def _evict(self, wanted: int) -> None:
        """Remove the entries that were longest out of use, until `wanted` more bytes fit."""
        files_by_key: dict[str, list[_StoredFile]] = defaultdict(list)
        for path in os.scandir(self.root / "entries"):
            with contextlib.suppress(FileNotFoundError):
                found = path.stat()
                files_by_key[key_of(path.name)].append(_StoredFile(found.st_mtime_ns, found.st_size, path.path))
        excess = sum(file.size for files in files_by_key.values() for file in files) + wanted - self.limit
        for key, files in sorted(files_by_key.items(), key=lambda item: max(item[1])):
            if excess <= 0:
                break
            # Skipped: a draft whose writer is alive holds its lock, and Windows keeps a file that is mapped.
            with contextlib.suppress(OSError), contextlib.ExitStack() as locked:
                if any(file.path.endswith(DRAFT) for file in files):
                    locked.enter_context(self.lock(key).acquire(timeout=0))
                for file in files:
                    os.unlink(file.path)
                    excess -= file.size


class _Draft(io.BufferedWriter):
    """The file of an unfinished entry. It claims its room in the cache before it writes there."""

    def __init__(self, path: Path, cache: BoundedCache) -> None:
        super().__init__(io.FileIO(path, "wb"))
        self._cache, self._claimed = cache, 0
        self.temporary_bytes = 0
        """The size of the entry's temporary files, whose room the draft claims too."""

    def write(self, data: Any) -> int:
        if is_exiting.is_set():
            raise SystemExit  # which ends only the thread that encodes this chunk
        if (needed := self.tell() + self.temporary_bytes + memoryview(data).nbytes) > self._claimed:
            self._claimed = self._cache.claim(self, needed)
        return super().write(data)
