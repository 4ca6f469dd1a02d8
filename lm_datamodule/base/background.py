"""Threads that work ahead of training, and that are given a moment to finish when Python exits."""

import atexit
import threading
import time
from collections.abc import Callable
from typing import Any

_NAME, _EXIT_SECONDS = "lm_datamodule background", 10
is_exiting = threading.Event()


def start_thread(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name=_NAME, daemon=True)
    thread.start()
    return thread


@atexit.register
def _let_them_finish() -> None:
    """Python aborts if it shuts down while a thread is inside Arrow, obstore or a tokenizer.

    The threads that `prefetch` starts have their parent's name, and so are waited for too, however late they start.
    """
    is_exiting.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        if not (running := [thread for thread in threading.enumerate() if thread.name == _NAME and thread.is_alive()]):
            return
        running[0].join(left)
