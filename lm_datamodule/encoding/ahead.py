"""Reading on a thread. Tokenizers release the GIL, so parsing goes on while they load and encode."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_UNITS, _UNIT_CHARS = 64, 1 << 20  # how much text may wait


@contextmanager
def read_ahead(items: Iterator[T], chars: Callable[[T], int]) -> Iterator[Iterator[T]]:
    ready: queue.SimpleQueue[tuple[T, int] | BaseException | None] = queue.SimpleQueue()
    room, stop = threading.Semaphore(_UNITS), threading.Event()

    def produce() -> None:
        try:
            for item in items:
                units = min(_UNITS, max(1, round(chars(item) / _UNIT_CHARS)))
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
            room.release(waiting[1])
            yield waiting[0]

    threading.Thread(target=produce, daemon=True).start()
    try:
        yield consume()
    finally:
        stop.set()
        room.release(_UNITS)
        ready.put(None)  # for a later stage's thread, if one is waiting here
