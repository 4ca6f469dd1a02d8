"""The part of the cache that holds the encoded pieces of streams, and stays under a size."""

import contextlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from lm_datamodule.base.background import is_exiting
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.cache.entry import Arrays, Entry, Writer
from lm_datamodule.cache.memo import DRAFT
from lm_datamodule.cache.store import Cache

_LARGEST_CLAIM, _MANIFEST_BYTES = 16 << 20, 4096


class TooLarge(ConfigError):
    """One entry is larger than the whole cache may be."""


class BoundedCache(Cache):
    """The entry that was longest out of use makes room for a new one. Those that it gives out are held, so stay sound.

    A manifest's mtime is when some process last wanted its entry.
    """

    def __init__(self, cache: Cache, limit: int) -> None:
        super().__init__(cache.pieces)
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
        while not (entry := super().build(key, write)).is_held:
            pass  # it was only just written, and the next round finds it
        return entry

    def derive(self, kind: str, key: Any, compute: Callable[[], Iterable[Arrays]], keep: bool = True) -> Arrays:
        return super().derive(kind, key, compute, keep=False)

    def lock(self, name: str) -> FileLock:
        """Keys share a few thousand locks, or their files would pile up."""
        return super().lock(name[:3])

    def lock_room(self) -> FileLock:
        """While this is held, no draft grows and nothing is evicted."""
        return super().lock("room")

    def _open_draft(self, draft: Path) -> IO[bytes]:
        return _Draft(draft, self)

    def _claim_beside(self, draft: IO[bytes], size: int) -> None:
        assert isinstance(draft, _Draft)
        draft.beside = size
        draft.write(b"")

    def _publish(self, draft: Path, path: Path) -> None:
        with self.lock_room():  # or a count of the files could miss it under both names
            super()._publish(draft, path)

    def claim(self, draft: IO[bytes], needed: int) -> int:
        """Make room for a draft of at least so many bytes, and lengthen it. Returns its new size."""
        if needed > self.limit:
            raise TooLarge(
                f"cache_limit leaves {self.limit:,} bytes for streams, and this piece's tokens take more. Raise it."
            )
        size = min(self.limit, needed + max(needed // 4, _MANIFEST_BYTES, min(_LARGEST_CLAIM, self.limit // 256)))
        with self.lock_room():
            self._evict(size - os.fstat(draft.fileno()).st_size)
            draft.truncate(size)
        return size

    def _evict(self, wanted: int) -> None:
        files: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
        for file in os.scandir(self.root / "entries"):
            with contextlib.suppress(FileNotFoundError):
                found = file.stat()
                files[file.name.partition(".")[0]].append((found.st_mtime_ns, found.st_size, file.path))
        excess = sum(size for own in files.values() for _, size, _ in own) + wanted - self.limit
        for key, own in sorted(files.items(), key=lambda item: max(item[1])):
            if excess <= 0:
                break
            # Skipped: a draft whose writer is alive holds its lock, and Windows keeps a file that is mapped.
            with contextlib.suppress(OSError), contextlib.ExitStack() as locked:
                if any(path.endswith(DRAFT) for *_, path in own):
                    locked.enter_context(self.lock(key).acquire(timeout=0))
                for _, size, path in own:
                    os.unlink(path)
                    excess -= size


class _Draft(io.BufferedWriter):
    """Claims its room before it writes there."""

    def __init__(self, path: Path, cache: BoundedCache) -> None:
        super().__init__(io.FileIO(path, "wb"))
        self._cache, self._claimed = cache, 0
        self.beside = 0
        """The bytes of its temporary files, whose room it claims too."""

    def write(self, data: Any) -> int:
        if is_exiting.is_set():
            raise SystemExit  # which ends only the thread that encodes this piece
        if (needed := self.tell() + self.beside + memoryview(data).nbytes) > self._claimed:
            self._claimed = self._cache.claim(self, needed)
        return super().write(data)
