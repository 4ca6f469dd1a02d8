"""Producing items on a thread. Tokenizers, NumPy and torch release the GIL, so the two sides overlap."""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_UNITS, _UNIT_CHARS = 64, 1 << 20  # room for waiting text is counted in units


@contextmanager
def prefetch(items: Iterator[T], chars: Callable[[T], int] | None = None) -> Iterator[Iterator[T]]:
    """Give the same items, made on a thread while the earlier ones are in use.

    The thread stays one item ahead. With `chars`, which gives an item's size, it stays up to 64 MiB of text ahead.
    """
    ready: queue.SimpleQueue[tuple[T, int] | BaseException | None] = queue.SimpleQueue()
    room, stop = threading.Semaphore(_UNITS if chars else 1), threading.Event()

    def produce() -> None:
        try:
            for item in items:
                units = min(_UNITS, max(1, round(chars(item) / _UNIT_CHARS))) if chars else 1
                for _ in range(units):
                    room.acquire()
                if stop.is_set():
                    return
                ready.put((item, units))
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    def consume() -> Iterator[T]:
        while (waiting := ready.get()) is not None:
            if isinstance(waiting, BaseException):
                raise waiting
            item, units = waiting
            room.release(units)
            yield item

    is_finalizing = sys.is_finalizing  # at exit, `sys` may be gone before this ends
    producer = threading.Thread(target=produce, name=threading.current_thread().name, daemon=True)
    producer.start()
    try:
        yield consume()
    finally:
        # At exit and in a forked child the producer is gone, and it may have left these locked.
        if not is_finalizing() and producer.is_alive():
            stop.set()
            room.release(_UNITS)
            ready.put(None)  # for a later stage's thread, if one is waiting here
