"""Values out of records, by column name. A name with dots reaches into nested values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from lm_datamodule.base.errors import brief
from lm_datamodule.reading.unread import folded
from lm_datamodule.reading.values import ABSENT


class NullHarm(NamedTuple):
    """Optional columns that stand in for each other. A record in which one is null and none has a value is refused."""

    names: Sequence[str]
    harm: str
    """What would happen otherwise."""
    only_if_text: str | None = None
    """A column that must hold text for that to happen."""


@dataclass(frozen=True)
class Columns:
    """The columns that an encoder wants of each record."""

    required: Sequence[str] = ()
    fields: Sequence[str] = ()
    """The columns of a template. One that is null or absent is empty, but a file must have each."""
    optional: Sequence[str] = ()
    """None where they are null or absent. If these are all there is, a file must have one of them."""
    named: Sequence[str] = ()
    """The optional columns that a file must have, since the user named them."""
    as_text: bool = True
    """False leaves the values as they are."""
    split_keys: Callable[["Table"], list[Any]] | None = None
    """Gives each record's split key as text or bytes, or None where it has none. The default is the longest field, or
    else the first required column. Only a transform calls this, on records that may lack any column."""
    null_harm: NullHarm | None = None
    reads_all: bool = False
    """For a transform: a table's one list of values has each record as a dict, and the names above are only hints."""

    @property
    def names(self) -> list[str]:
        """All the columns, in the order of a table's values."""
        return [*self.fields, *self.required, *self.optional]


class SplitKey(NamedTuple):
    """The split key of the record that a transform was given."""

    hash: int
    length: int
    is_repeated: bool = False
    """An earlier output of the same record has it too."""


class Table(NamedTuple):
    """Some records: the line of each, and one list of values per column."""

    lines: Sequence[int]
    values: list[list[Any]]
    record_ids: Sequence[int]
    """What each record is known by in its file, whichever columns are read and however the file is divided.

    Plain text has 0 here, and is known by its text.
    """
    split_by: list[str] | None = None
    """Each record's value in the column that the option of this name gives."""
    split_keys: list[SplitKey | None] | None = None
    """After a transform: the key that takes the place of each record's own."""
    carried: list[bytes] | None = None
    """Each record's values in the columns of `carry`. See `reading.carried`."""

    @property
    def size(self) -> int:
        """About the bytes that a table of text takes, of which a short string has more than characters."""
        return sum(sum(map(len, column)) + 64 * len(column) for column in self.values)

    def take(self, numbers: Sequence[int]) -> "Table":
        def taken(column: Any) -> Any:
            return None if column is None else [column[number] for number in numbers]

        lines, values, *others = self
        return Table(taken(lines), list(map(taken, values)), *map(taken, others))


class Records(Protocol):
    """Some records as a format's reader has parsed them."""

    @property
    def are_cells(self) -> bool:
        """Whether the format has no types, so that a number is spelt as text."""

    def values(self, name: str) -> list[Any]:
        """The column's value in each record, or ABSENT."""

    def keys(self, number: int) -> list[str]:
        """The columns of one record."""

    def all_keys(self) -> Iterable[str]:
        """The columns that any of the records has."""

    def dicts(self) -> list[dict[str, Any]]:
        """Each record with all its columns."""

    def take(self, numbers: list[int]) -> Self: ...

    def ids(self, lines: Sequence[int]) -> Sequence[int]:
        """See `Table.record_ids`. `lines` are those of these records."""


def match(name: str, keys: Iterable[str]) -> str | None:
    """The key that `name` means: itself, or else the only one that differs just in case and outer spaces."""
    keys, wanted = list(keys), folded(name)
    near = [key for key in keys if key == name] or [key for key in keys if folded(key) == wanted]
    return near[0] if len(near) == 1 else None


def path_to(name: str, keys: Iterable[str]) -> list[str] | None:
    """The one of `keys` that holds the column, and the steps from there into nested values."""
    keys = list(keys)
    if (key := match(name, keys)) is not None:
        return [key]
    first, *steps = name.split(".")
    return [key, *steps] if steps and (key := match(first, keys)) is not None else None


def reach(values: list[Any], steps: Sequence[str]) -> list[Any]:
    """What these steps lead to in each value, or ABSENT."""
    for step in steps:
        values = [_inside(value, step) for value in values]
    return values


def no_column(name: str, keys: Sequence[str]) -> str:
    if sum(folded(key) == folded(name) for key in keys) > 1:
        return f'several columns are called "{name}". Rename all but one.'
    if path := path_to(name, keys):
        return f'"{name}" is missing: "{path[0]}" holds no such thing. Fix or remove the row.'
    found = ", ".join(brief(key) for key in keys[:30]) or "none"
    return f'there is no column "{name}". The columns are: {found}. Name one of those, or fix the row.'


def _inside(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        key = step if step in value else match(step, value)
        return ABSENT if key is None else value[key]
    return value[int(step)] if isinstance(value, list) and step.isdecimal() and int(step) < len(value) else ABSENT
