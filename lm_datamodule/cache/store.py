"""Entries by content key: built once under a lock, published atomically, and checked before use."""

import collections
import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from lm_datamodule.base.errors import DataError, printable
from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.storage import stat
from lm_datamodule.cache.entry import Arrays, Entry, Writer
from lm_datamodule.cache.memo import DRAFT, Memo, read_json, write_json

LAYOUT = 8
"""Part of every key. Raise it when an entry's bytes would change, so that old entries are rebuilt and not misread."""
_SILENT_SECONDS = 2
COPY = ".lm-datamodule.shard"
"""How the name of a remote shard's copy ends."""


class CannotWrite(DataError):
    """The cache folder is read-only or full."""


class _Lock(FileLock):
    """A lock that says in the log when it has to be waited for."""

    def __enter__(self) -> Self:
        try:
            self.acquire(timeout=_SILENT_SECONDS)
        except Timeout:
            logging.getLogger("lm_datamodule").warning(
                "Waiting for another process to finish its work on the cache. It holds %s.", printable(self.lock_file)
            )
            self.acquire()
        return self


class Cache:
    """The cache folder. Any number of processes may use one at once."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        chosen = folder or os.environ.get("LM_DATAMODULE_CACHE") or user_cache_dir("lm_datamodule")
        self.root = Path(chosen).expanduser().absolute()
        self.memo = Memo(self.root / "notes")
        self.copies = self.root / "remote-copies"
        self.chunks = self.root / "lm-datamodule-streams"
        self.downloads = self.chunks / "downloads"

    def key(self, *parts: Any) -> str:
        return content_key(LAYOUT, parts)

    def find(self, key: str) -> Entry | None:
        """Return the entry, if it is there and whole."""
        path = self._path(key, ".bin")
        if (manifest := self._manifest(key)) is None:
            return None
        try:
            found = path.stat()
        except OSError:
            return None
        if found.st_size != manifest["bytes"]:
            return None
        touched = found.st_mtime_ns != manifest["written"]  # by a copy of the cache, or by damage
        if touched and self.memo.digests([stat(str(path))]) != [manifest["checksum"]]:
            return None
        return Entry(path, manifest)

    def build(self, key: str, write: Callable[[Writer], dict[str, Any]]) -> Entry:
        """Return the entry. If it is missing, `write` fills it and returns what its manifest should say about it."""
        if (entry := self.find(key)) is not None:
            return entry
        with self.writing(), self.lock(key):
            if (entry := self.find(key)) is not None:
                return entry
            path, draft = self._path(key, ".bin"), self._path(key, DRAFT)
            path.parent.mkdir(exist_ok=True)
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(draft.unlink, missing_ok=True)
                with self._open_draft(draft) as file:
                    writer = Writer(file, path.parent, cleanup, functools.partial(self._claim_temporary_bytes, file))
                    manifest = write(writer) | writer.finish()
                    file.truncate()  # which also flushes it
                    os.fsync(file.fileno())
                # The manifest comes first, so that a kill leaves no file that cannot be shown to be ours.
                manifest["written"] = draft.stat().st_mtime_ns
                write_json(self._path(key, ".json"), manifest | {"seal": content_key(key, manifest)}, indent=True)
                self._publish(draft, path)
            return Entry(path, manifest)

    def derive(self, kind: str, key: Any, compute: Callable[[], Iterable[Arrays]], keep: bool = True) -> Arrays:
        """Return arrays that follow from other entries, computed in one or more steps.

        They stay in memory if they are not worth keeping, or if the cache is read-only.
        """

        def write(writer: Writer) -> dict[str, Any]:
            for arrays in compute():
                writer.append(**arrays)
            return {"kind": kind}

        if keep:
            with contextlib.suppress(CannotWrite):
                return self.build(self.key(kind, key), write)
        arrays_by_name = collections.defaultdict(list)
        for arrays in compute():
            for name, array in arrays.items():
                arrays_by_name[name].append(array)
        return {name: np.concatenate(arrays) for name, arrays in arrays_by_name.items()}

    def lock(self, name: str) -> FileLock:
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return _Lock(self.root / "locks" / f"{name}.lock", poll_interval=0.005)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an OSError into an error that says what to do about the cache."""
        try:
            yield
        except OSError as error:
            raise CannotWrite(
                f"Cannot write to the cache at {self.root}: {error.strerror or error}. Free some space, or set "
                "cache_dir to a writable folder. The entries that were finished are kept."
            ) from error

    def manifests(self) -> dict[str, dict[str, Any]]:
        """Return what the cache holds, by key. What a killed run left behind has the kind "unfinished"."""
        found: dict[str, dict[str, Any]] = {}
        for key in sorted({key_of(path.name) for path in (self.root / "entries").glob("*.*")}):
            if paths := self._entry_files(key):
                found[key] = (self._manifest(key) or {"kind": "unfinished"}) | {"bytes": _total_size(paths)}
        if copies := self.copied_bytes():
            found["shards"] = {"kind": "remote shards", "bytes": copies}
        if chunks := _total_size(self._stream_files()):
            found["streams"] = {"kind": "streamed text", "bytes": chunks}
        return found

    def copy_files(self) -> list[Path]:
        """Return the local copies of remote shards, finished or not."""
        return [*self.copies.glob(f"*{COPY}"), *self.copies.glob(f"*{COPY}.tmp")]

    def copied_bytes(self) -> int:
        return _total_size(self.copy_files())

    def remove(self, key: str) -> None:
        with self.writing(), self.lock(key):
            folders = {"shards": list(self.copies.glob(f"*{COPY}*")), "streams": self._stream_files()}
            for path in folders[key] if key in folders else self._entry_files(key):
                path.unlink(missing_ok=True)

    def _open_draft(self, draft: Path) -> IO[bytes]:
        return draft.open("wb")

    def _claim_temporary_bytes(self, draft: IO[bytes], size: int) -> None:
        """A cache with a limit has to make room for the temporary files of a draft."""

    def _publish(self, draft: Path, path: Path) -> None:
        os.replace(draft, path)

    def _stream_files(self) -> list[Path]:
        """Return the files of streams, and the downloads that a killed run left behind."""
        return [*self.chunks.glob("entries/*"), *self.downloads.glob("*/*")]

    def _entry_files(self, key: str) -> list[Path]:
        """Return the key's files that a seal or a draft's name shows to be ours. The folder may hold a user's too."""
        sealed = [self._path(key, ".bin"), self._path(key, ".json")] if self._manifest(key) else []
        return [path for path in (self._path(key, DRAFT), *sealed) if path.exists()]

    def _manifest(self, key: str) -> dict[str, Any] | None:
        manifest = read_json(self._path(key, ".json"))
        is_sealed = isinstance(manifest, dict) and manifest.pop("seal", None) == content_key(key, manifest)
        return manifest if is_sealed else None

    def _path(self, key: str, suffix: str) -> Path:
        return self.root / "entries" / (key + suffix)


def key_of(file_name: str) -> str:
    """Return the key that a file in the cache belongs to."""
    return file_name.partition(".")[0]


def _total_size(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # another process may remove it at any moment
            total += path.stat().st_size
    return total
