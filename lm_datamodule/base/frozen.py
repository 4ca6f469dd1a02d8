"""Lists and mappings that refuse to be edited. An option is read when the data opens, so a later edit would be lost."""

from typing import Any, NoReturn

from lm_datamodule.base.errors import ConfigError

CANNOT_CHANGE = "Make a new LMDataModule with the value that you want, and resume the run with that."


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ConfigError(f"The options of a source or a DataModule cannot be edited once it is made. {CANNOT_CHANGE}")


class FrozenDict(dict[Any, Any]):
    """A dict that refuses edits. `dict(...)` gives a copy that takes them."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[Any]):
    """A list that refuses edits. `list(...)` gives a copy that takes them."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


def frozen(value: Any) -> Any:
    """Return the value with every plain dict and list in it frozen."""
    if type(value) is dict:
        return FrozenDict({key: frozen(item) for key, item in value.items()})
    return FrozenList(map(frozen, value)) if type(value) is list else value
