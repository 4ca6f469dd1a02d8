"""Threads that work ahead of training, and that are given a moment to finish when Python exits."""

import atexit
import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")

_NAME, _EXIT_SECONDS = "lm_datamodule background", 10
is_exiting = threading.Event()


def start_thread(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name=_NAME, daemon=True)
    thread.start()
    return thread


class Threads(Executor):
    """A pool of background threads. Unlike a ThreadPoolExecutor, it holds up neither an exception nor the exit."""

    def __init__(self, count: int) -> None:
        self._idle, self._lock = count, threading.Lock()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((future, functools.partial(function, *arguments, **options)))
            if self._idle:
                self._idle -= 1
                start_thread(self._work)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Drop the calls that have not begun, and wait for none."""
        with self._lock:
            for future, _ in self._waiting:
                future.cancel()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._idle += 1
                    return
                future, call = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    if is_exiting.is_set():
                        raise SystemExit  # which ends whichever thread waits for the result
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)


@atexit.register
def _wait_for_background_threads() -> None:
    """Wait for the threads, as Python aborts if it shuts down while one is inside Arrow, obstore or a tokenizer.

    The threads that `prefetch` starts have their parent's name, and so are waited for too, however late they start.
    """
    is_exiting.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        running = [thread for thread in threading.enumerate() if thread.name == _NAME and thread.is_alive()]
        if not running:
            return
        running[0].join(left)
