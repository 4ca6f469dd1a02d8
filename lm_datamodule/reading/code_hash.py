"""A description of a user's function or class, which changes when what it would do changes."""

import dis
import functools
import inspect
import os
import re
from types import CodeType
from typing import Any

from lm_datamodule.base.hashing import content_key

_CONSTANTS = (str, bytes, int, float, type(None), os.PathLike, range)
_DEEPEST = 8


def code_hash(subject: Any, with_globals: bool = False) -> str:
    """Hash the compiled code, and the constants that are bound to it: closures, defaults and an object's attributes.

    A value that can be edited in place, or that the code itself assigns to, counts only by its type.
    """
    return content_key(_described(subject, with_globals, _DEEPEST))


def _described(value: Any, with_globals: bool, depth: int) -> Any:
    def inner(*items: Any) -> list[Any]:
        return [_described(item, with_globals, depth - 1) for item in items] if depth else []

    if isinstance(value, _CONSTANTS):
        return repr(value)
    if isinstance(value, tuple | frozenset):
        return inner(*value) if isinstance(value, tuple) else sorted(inner(*value), key=str)
    if isinstance(value, re.Pattern):
        return inner(value.pattern, value.flags)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), *value.co_names, *inner(*value.co_consts)]
    if isinstance(value, functools.partial):
        return inner(value.func, value.args, tuple(value.keywords.items()))
    if inspect.isfunction(value):
        return inner(
            value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values(), *_bound(value, with_globals)
        )
    if inspect.ismethod(value):
        return inner(value.__func__, *_attributes(value.__self__, value.__func__))
    if isinstance(value, property | staticmethod | classmethod):
        return inner(value.fget if isinstance(value, property) else value.__func__)
    if inspect.isclass(value):
        members = (member for name, member in vars(value).items() if not name.startswith("__") or name == "__call__")
        return [value.__qualname__, *(inner(*members) if depth == _DEEPEST else ())]
    if depth == _DEEPEST and inspect.isfunction(getattr(type(value), "__call__", None)):  # noqa: B004
        return inner(value.__call__)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _bound(function: Any, with_globals: bool) -> list[Any]:
    """Return the values that a function takes from around it."""
    assigned = _assigned_by(function.__code__)
    try:
        around = inspect.getclosurevars(function)
    except ValueError:  # a variable of the enclosing function has no value yet
        return []
    values = dict(around.nonlocals)
    if with_globals:  # but not the code of other modules, which would reach through whole libraries
        values |= {
            n: v
            for n, v in around.globals.items()
            if getattr(v, "__module__", function.__module__) == function.__module__
        }
    return [value for name, value in sorted(values.items()) if name not in assigned]


def _attributes(owner: Any, method: Any) -> list[Any]:
    assigned = _assigned_by(method.__code__) if inspect.isfunction(method) else set()
    return [value for name, value in sorted(getattr(owner, "__dict__", {}).items()) if name not in assigned]


def _assigned_by(code: CodeType) -> set[str]:
    stores = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")
    return {step.argval for step in dis.get_instructions(code) if step.opname in stores}
