"""Repairing objects in a forked child, which has none of its parent's threads and may inherit a lock that is held."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_repairs: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def after_fork(owner: T, repair: Callable[[T], None]) -> None:
    """Have every forked child call `repair(owner)` as it starts, for as long as `owner` lives.

    `repair` must not hold a reference to `owner`, as a bound method would, or `owner` lives for ever.
    """
    _repairs[owner] = repair


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_repair_all)
