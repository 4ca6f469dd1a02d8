"""Keeping Python's garbage collector out of work that makes no garbage."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Collect rarely while millions of lasting objects are made. Python would search them for cycles many times."""
    thresholds = gc.get_threshold()
    if thresholds[0]:  # 0 means that the user has turned collections off
        gc.set_threshold(max(thresholds[0], 3_000_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
