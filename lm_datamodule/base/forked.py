"""`map` on forked processes, for work in pure Python, which threads cannot share."""

import collections
import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from lm_datamodule.base.errors import DataError

T = TypeVar("T")
R = TypeVar("R")

_FEW = 2
_MOST = 8  # with more, they would wait for the process that feeds them
_function: Callable[[Any], Any]


def spare_processes() -> int:
    """How many are worth forking. None where that is unsafe: off Linux, in a daemon and in a Ray task."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon or "RAY_RAYLET_PID" in os.environ:
        return 0
    cores = len(os.sched_getaffinity(0))
    return min(cores, _MOST) if cores > 1 else 0


@contextlib.contextmanager
def forked_map(function: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[tuple[T, R]]]:
    """Each item with its result, in order. A few items are not worth forking for, and are done here.

    `function` is inherited and not pickled. It may not use a library that has threads, such as a tokenizer.
    """
    rest, processes = iter(items), spare_processes()
    first = list(itertools.islice(rest, _FEW + 1))
    items = itertools.chain(first, rest)
    if not processes or len(first) <= _FEW:
        yield ((item, function(item)) for item in items)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (function,))

    def results() -> Iterator[tuple[T, R]]:
        submitted = ((item, pool.submit(_call, item)) for item in items)
        waiting: collections.deque[tuple[T, Future[R]]] = collections.deque(itertools.islice(submitted, 3 * processes))
        while waiting:
            item, future = waiting.popleft()
            waiting.extend(itertools.islice(submitted, 1))
            yield item, future.result()

    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()  # or each full collection, here and in every child, would go through all that has been imported
    try:
        yield results()
    except BrokenProcessPool:
        raise DataError(
            "A process that was rendering rows was killed, most likely for lack of memory. What was finished is in the "
            "cache, so start again with more memory or on fewer cores, or leave out rows of a huge size."
        ) from None
    finally:
        if not was_frozen:
            gc.unfreeze()
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """An orphan would keep the parent's locks on the cache for ever."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
