"""Remote text that is encoded whole. Its hash is needed before its tokens, and yet each byte is downloaded once."""

import contextlib
import dataclasses
import math
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import xxhash

from lm_datamodule.base.background import Threads
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.storage import File, hash_file
from lm_datamodule.base.urls import StorageOptions
from lm_datamodule.cache.memo import Memo
from lm_datamodule.encoding.chunks import get_or_build_entry, progress_bar
from lm_datamodule.encoding.encoder import Encoder
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.hub_files import hub_bytes
from lm_datamodule.reading.inputs import SMALL_BYTES, chunks_of
from lm_datamodule.sources.context import OpenContext, run_here

LARGE_BYTES = 10**9
"""From here on, a download is announced."""


class Downloads:
    """A remote file whose hash is not known is copied to the cache's folder, and hashed on the way.

    A large one is then encoded, and its copy removed. Small ones share entries, so theirs stay until this is closed.
    """

    def __init__(
        self,
        context: OpenContext,
        as_input: Callable[[File, str], FileInput],
        encoder: Encoder | None,
        suggests_streaming: bool,
    ) -> None:
        self._context, self._as_input, self._encoder, self._suggests = context, as_input, encoder, suggests_streaming
        self._copies: dict[str, str] = {}
        self._room, self._lock = context.options.cache_bytes or math.inf, threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._cleanup.close()

    def inputs(self, files: Sequence[File]) -> list[FileInput]:
        memo = self._context.cache.memo
        if self._context.runner is not run_here or self._encoder is None or not any(file.remote for file in files):
            return list(map(self._as_input, files, memo.digests(files, self._context.runner)))
        digests = memo.digests(files, self._map, self._hash)
        copied = (dataclasses.replace(file, download=self._copies.get(file.key, "")) for file in files)
        return list(map(self._as_input, copied, digests))

    def _map(self, function: Callable[[File], Any], files: Sequence[File]) -> Iterator[Any]:
        """Map over the files whose hashes are not known. One is downloaded while another is encoded."""
        size, cache = sum(file.size for file in files if file.remote), self._context.cache
        if not size:
            yield from map(function, files)
            return
        if self._suggests:
            others = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
            _announce(files[0].name + others, size)
        with cache.writing():
            cache.downloads.mkdir(parents=True, exist_ok=True)
            self._folder = self._cleanup.enter_context(
                tempfile.TemporaryDirectory(dir=cache.downloads, ignore_cleanup_errors=True)
            )
        pool = self._cleanup.enter_context(Threads(2 if size > len(files) * SMALL_BYTES else 16))
        with progress_bar(size) as bar:
            for file, result in zip(files, pool.map(function, files)):
                bar.update(file.size if file.remote else 0)
                yield result

    def _hash(self, file: File) -> str:
        if not file.remote or not self._take_room(file.size):  # then it is read twice
            return hash_file(file)
        digest = xxhash.xxh3_128()
        with self._context.cache.writing(), tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as copy:
            for data in file.buffers():
                copy.write(data)
                digest.update(data)
        if file.size < SMALL_BYTES:
            self._copies[file.key] = copy.name
        elif self._encoder is not None:
            for chunk in chunks_of([self._as_input(dataclasses.replace(file, download=copy.name), digest.hexdigest())]):
                get_or_build_entry(chunk, self._encoder, self._context.cache)
            os.unlink(copy.name)
            self._take_room(-file.size)
        return digest.hexdigest()

    def _take_room(self, size: int) -> bool:
        """Whether a copy of this size fits the disk and `cache_limit`. If so, it counts against the limit."""
        with self._lock:
            if fits := size <= self._room and 4 * size <= shutil.disk_usage(self._folder).free:
                self._room -= size
        return fits


def announce_data_set(name: str, subset: str | None, revision: str | None, options: StorageOptions, memo: Memo) -> None:
    """Warn before the first download of a large data set. If the Hub cannot say, loading will give the reason."""

    def announce() -> bool:
        with contextlib.suppress(ConfigError, DataError):
            _announce(f"dataset={name!r}", hub_bytes(name, subset, revision, options))
        return True

    memo.recall(["announced", name, subset], announce)


def _announce(subject: str, size: int) -> None:
    if size >= LARGE_BYTES:
        warnings.warn(
            f"{subject}: {size / 1e9:,.1f} GB will be downloaded and encoded before the first batch. "
            "With stream=True, training starts in seconds and reads only what it needs.",
            stacklevel=2,
        )
