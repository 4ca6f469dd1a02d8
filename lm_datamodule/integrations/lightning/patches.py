"""Changes to a Trainer and its parts that last for one run, and are then undone."""

import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

_UNDO = "_lm_datamodule_undo"


def on_end(trainer: Trainer, undo: Callable[[], Any]) -> None:
    """Have `undo_all` call this. The Trainer itself keeps the list, so that its copies have their own."""
    vars(trainer).setdefault(_UNDO, []).append(undo)


def undo_all(trainer: Trainer) -> None:
    for undo in reversed(vars(trainer).pop(_UNDO, [])):
        undo()


def wrap(trainer: Trainer, target: Any, method: str, wrapper: Callable[..., Any], *arguments: Any) -> None:
    """Send calls of one object's method to `wrapper(*arguments, the method, ...)`. A user's patch stays under it."""
    earlier = vars(target).get(method)
    if isinstance(earlier, _Wrapped):  # `setup` was called twice
        earlier = earlier.earlier
    vars(target)[method] = wrapped = _Wrapped(target, method, earlier, functools.partial(wrapper, *arguments))
    on_end(trainer, wrapped.undo)


class _Wrapped:
    """Stands in for a method. Unlike a closure, it can be pickled with the Trainer."""

    def __init__(self, target: Any, method: str, earlier: Any, wrapper: Callable[..., Any]) -> None:
        self._target, self._method, self.earlier = target, method, earlier
        self._wrapper: Callable[..., Any] | None = wrapper

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        method = self.earlier or functools.partial(getattr(type(self._target), self._method), self._target)
        if self._wrapper is None:
            return method(*arguments, **options)
        return self._wrapper(method, *arguments, **options)

    def undo(self) -> None:
        """Put the method back. If the user has since patched over this one, theirs stays and this one does nothing."""
        self._wrapper, attributes = None, vars(self._target)
        if attributes.get(self._method) is self:
            del attributes[self._method]
            if self.earlier is not None:
                attributes[self._method] = self.earlier
