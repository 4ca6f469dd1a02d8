"""Keeping Python's garbage collector out of work that makes no garbage."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """For making millions of objects that all stay. Python would search them for cycles again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 3_000_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
