"""Encoding a stream's chunks on threads, ahead of training. A node's processes share the work through the cache."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from filelock import Timeout

from lm_datamodule.base.after_fork import after_fork
from lm_datamodule.base.background import Threads
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.cache.bounded import TooLarge
from lm_datamodule.cache.entry import Entry
from lm_datamodule.cache.store import Cache
from lm_datamodule.encoding.chunks import chunk_key, get_or_build_entry
from lm_datamodule.encoding.encoder import Encoder
from lm_datamodule.reading.stream_chunks import StreamChunks

# Some wait for the network while one has the tokenizer. With few cores, more than one would only get in the way.
_THREADS = min(4, max(1, (os.cpu_count() or 1) // 2))


class ChunkEncoder:
    """Encodes a stream's chunks on threads.

    A thread skips a chunk that another process is encoding. If that process dies, its lock goes with it.
    """

    def __init__(self, chunks: StreamChunks, encoder: Encoder, cache: Cache) -> None:
        self.chunks, self.encoder, self.cache = chunks, encoder, cache
        self._reset_threads()
        after_fork(self, ChunkEncoder._reset_threads)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkEncoder, (self.chunks, self.encoder, self.cache)

    def start(self, numbers: Sequence[int]) -> list[Future[None]]:
        """Have these chunks encoded, after those that were asked for before."""
        with self._lock:
            for number in numbers:
                if number not in self._futures:
                    self._futures[number] = self._threads.submit(self._encode_unless_taken, number)
            return [self._futures[number] for number in numbers]

    def entries(self, numbers: Sequence[int]) -> list[Entry]:
        """Wait for the chunks' entries. A thread's fault is raised here, and the next call tries that chunk again."""
        try:
            for future in self.start(numbers):
                future.result()
            return list(map(self._find_or_encode, numbers))
        finally:
            for number in numbers:
                self._futures.pop(number, None)

    def _reset_threads(self) -> None:
        self._lock, self._threads = threading.Lock(), Threads(_THREADS)
        self._futures: dict[int, Future[None]] = {}

    def _encode_unless_taken(self, number: int) -> None:
        if not self._is_taken(number):
            self._find_or_encode(number)

    def _is_taken(self, number: int) -> bool:
        with self.cache.writing():
            try:
                with self.cache.lock(chunk_key(self.chunks[number], self.encoder, self.cache)).acquire(timeout=0):
                    return False
            except Timeout:
                return True

    def _find_or_encode(self, number: int) -> Entry:
        chunk = self.chunks[number]
        try:
            return get_or_build_entry(chunk, self.encoder, self.cache)
        except TooLarge as error:
            raise ConfigError(f"{chunk[0].input.name}: {error}") from None
