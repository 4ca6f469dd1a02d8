"""Decides which records to keep, in pyarrow's notation and with its rule for nulls, but for every format."""

import datetime
import decimal
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from lm_datamodule.base.errors import ConfigError, brief, quoted_option, suggest
from lm_datamodule.reading.values import Blank, Label, is_null

_COMPARISONS = {"==": operator.eq, "=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_COMPARISONS |= {">": operator.gt, ">=": operator.ge}
_NULLS = ("", "na", "n/a", "nan", "none", "null")  # as CSV files spell a missing number
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_EXAMPLE = '[["score", ">=", 3], ["lang", "in", ["en", "de"]]]'

Verdict = bool | str
"""Whether a record passes, or the reason why that cannot be decided."""


class Condition(NamedTuple):
    """One column against one value, or against a list of them."""

    column: str
    operator: str
    value: Any

    def test(self, cells: list[Any]) -> list[Verdict]:
        """Return a verdict for each cell. Columns of only text or only numbers take a faster path."""
        kinds, wanted = set(map(type, cells)), set(map(type, self._values))
        if kinds == wanted == {str}:
            return list(map(self._passes, cells))
        if kinds | wanted <= {int, float}:
            passes = self._passes
            return [passes(cell) if cell == cell else self._null_passes for cell in cells]  # NaN is null
        return list(map(self._test_cell, cells))

    @property
    def _values(self) -> list[Any]:
        return self.value if isinstance(self.value, list) else [self.value]

    @property
    def _passes(self) -> Callable[[Any], bool]:
        if self.operator in _COMPARISONS:
            compare, value = _COMPARISONS[self.operator], self.value
            return lambda cell: compare(cell, value)
        values = frozenset(self.value)
        return values.__contains__ if self.operator == "in" else lambda cell: cell not in values

    @property
    def _null_passes(self) -> bool:
        return self.operator not in _COMPARISONS and self._passes(None)

    def _test_cell(self, cell: Any) -> Verdict:
        like = next((value for value in self._values if value is not None), None)
        spells_null = isinstance(cell, Blank) or (
            not isinstance(like, str | None) and isinstance(cell, str) and cell.strip().lower() in _NULLS
        )
        if is_null(cell) or (spells_null and cell not in self._values):
            return self._null_passes
        try:
            if isinstance(cell, datetime.date):
                return self._with_dates_parsed(cell)._passes(cell)
            if like is None:  # the list has no value that this cell could equal
                return self.operator == "not in"
            return self._passes(_as_kind_of(like, cell))
        except (ValueError, TypeError, KeyError):
            return (
                f'"{self.column}" is {brief(cell)}, which a filter cannot compare with {brief(self.value)}. '
                "Give the filter a value of the column's type, or fix the row."
            )

    def _with_dates_parsed(self, cell: datetime.date) -> "Condition":
        def parsed(text: str | None) -> datetime.date | None:
            found = None if text is None else datetime.datetime.fromisoformat(text)
            if isinstance(cell, datetime.datetime):
                return found and found.replace(tzinfo=found.tzinfo or cell.tzinfo)
            return found and found.date()

        value = parsed(self.value) if self.operator in _COMPARISONS else list(map(parsed, self.value))
        return self._replace(value=value)


def _as_kind_of(like: Any, cell: Any) -> Any:
    """Convert the cell to text, a number or a truth value, whichever `like` is. In CSV files all cells are text."""
    if isinstance(like, str):
        return operator.add(cell, "")  # which raises unless it is text
    if isinstance(cell, Label):
        return cell.number
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, decimal.Decimal) else cell + 0  # which raises unless it is a number
    word = cell.strip().lower()
    if word in _TRUTHS:
        return _TRUTHS[word]
    return int(word) if word.lstrip("-").isdecimal() else float(word)


class Filters:
    """A record is kept if it passes every condition of any one group."""

    def __init__(self, filters: Sequence[Any]) -> None:
        is_nested = all(isinstance(item, list) and item and isinstance(item[0], list) for item in filters)
        self.groups = [list(map(_parse_condition, group)) for group in (filters if is_nested else [filters])]
        self.columns = list(dict.fromkeys(condition.column for group in self.groups for condition in group))

    def plain(self) -> list[list[list[Any]]]:
        return [list(map(list, group)) for group in self.groups]

    def verdicts(self, cells: dict[str, list[Any]]) -> list[Verdict]:
        """Return a verdict for each record. `cells` has the values of each column."""
        return _any_of(_all_of(condition.test(cells[condition.column]) for condition in group) for group in self.groups)


def _all_of(tests: Iterable[list[Verdict]]) -> list[Verdict]:
    """Combine tests record by record. A failure settles a record, even if another test could not decide it."""
    combined, *others = tests
    for verdicts in others:
        combined = [old if old is False or new is True else new for old, new in zip(combined, verdicts)]
    return combined


def _any_of(tests: Iterable[list[Verdict]]) -> list[Verdict]:
    """Combine tests record by record. A pass settles a record, even if another test could not decide it."""
    combined, *others = tests
    for verdicts in others:
        combined = [old if old is True or new is False else new for old, new in zip(combined, verdicts)]
    return combined


def _parse_condition(item: Any) -> Condition:
    if not (isinstance(item, list) and len(item) == 3 and isinstance(item[0], str) and isinstance(item[1], str)):
        raise ConfigError(f"filters must be a list like {_EXAMPLE}, and {quoted_option(item)} is no such item.")
    column, name, value = item
    if name not in (names := [*_COMPARISONS, "in", "not in"]):
        raise ConfigError(f'filters: there is no operator "{name}". {suggest(name, names)}')
    if value is None and name in ("==", "=", "!="):
        name, value = "not in" if name == "!=" else "in", [None]
    values = value if isinstance(value, list) else [value]
    is_plain = all(isinstance(one, str | int | float | None) for one in values) and value is not None
    if isinstance(value, list) == (name in _COMPARISONS) or not is_plain:
        wanted = "text, a number, a date, true or false" if name in _COMPARISONS else "a list of values"
        raise ConfigError(f'filters: "{name}" takes {wanted}, not {quoted_option(value)}.')
    return Condition(column, "==" if name == "=" else name, value)
