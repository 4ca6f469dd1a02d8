"""The one way from records of any format to an encoder: filters, columns, empty fields and bad records."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import length_hint
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import orjson

from lm_datamodule.base.hashing import content_key
from lm_datamodule.reading import carried, unread
from lm_datamodule.reading.columns import Columns, NullHarm, Records, Table, no_column, path_to
from lm_datamodule.reading.filters import Filters
from lm_datamodule.reading.read_stats import LISTED, ReadStats
from lm_datamodule.reading.text import WORD_CHARS, LineError, has_no_gap, no_gap
from lm_datamodule.reading.values import ABSENT, Blank, as_text, is_null, without_surrogates

if TYPE_CHECKING:
    from lm_datamodule.reading.transform import Transform


@dataclass(frozen=True)
class RecordRules:
    """A source's options that decide which records are read."""

    filters: Filters | None = None
    on_error: Literal["error", "skip"] | None = None
    """None where the source has no such option."""
    is_streamed: bool = False
    split_by: str | None = None
    carry: tuple[str, ...] = ()
    ignored: tuple[str, ...] | None = None
    """The folded names of the fields that need not be read. None where any field may go unread."""
    transform: "Transform | None" = None
    subclass: str | None = None
    """A hash of the code of the source's class, where that is a user's."""

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    @property
    def hint(self) -> str:
        """How an error about a record or a file ends."""
        if self.on_error != "error":
            return ""
        hint = ' on_error="skip" leaves out bad rows and files.'
        if self.is_streamed:
            hint += " To resume a stream's checkpoint, set that and leave the file as it is."
        return hint

    @cached_property
    def key(self) -> str:
        filters, transform = self.filters.plain() if self.filters else None, self.transform and self.transform.key
        return content_key(filters, self.skips, self.split_by, self.carry, self.ignored, transform, self.subclass)

    def reject(self, error: LineError, stats: ReadStats) -> None:
        """Raise the error of a bad record, or count the record."""
        if not self.skips:
            raise error from None
        stats.counts["bad"] += 1
        if len(stats.bad_records) < LISTED:
            stats.bad_records.append((error.line, error.problem))


@dataclass
class _WithPartition:
    """`Records` with more columns, which are the same in every record."""

    records: Records
    partition: Mapping[str, Any]

    @property
    def are_cells(self) -> bool:
        return self.records.are_cells

    def values(self, name: str) -> list[Any]:
        values = self.records.values(name)
        return (
            [self.partition[name] if value is ABSENT else value for value in values]
            if name in self.partition
            else values
        )

    def keys(self, number: int) -> list[str]:
        return self.records.keys(number)

    def all_keys(self) -> Iterable[str]:
        return self.records.all_keys()

    def dicts(self) -> list[dict[str, Any]]:
        return [{**self.partition, **record} for record in self.records.dicts()]

    def take(self, numbers: list[int]) -> "_WithPartition":
        return _WithPartition(self.records.take(numbers), self.partition)

    def ids(self, lines: Sequence[int]) -> Sequence[int]:
        return self.records.ids(lines)


class Picker:
    """Makes tables of the wanted columns from the records of one part."""

    def __init__(
        self, columns: Columns, rules: RecordRules, stats: ReadStats, partition: Mapping[str, Any] | None = None
    ) -> None:
        """`partition` has the columns that a file's path gives, as "lang=en/" does."""
        self.columns, self._rules, self.stats, self._partition = columns, rules, stats, partition or {}
        filtered = rules.filters.columns if rules.filters else []
        self._required = [] if columns.reads_all else [*columns.required, *filter(None, [rules.split_by]), *rules.carry]
        wanted = [] if columns.reads_all else [*columns.fields, *self._required, *columns.named]
        self.needed = list(dict.fromkeys([*wanted, *filtered]))
        """The columns that a file must have."""
        self.unseen = [name for name in self.needed if name not in self._required]
        """The needed columns that a record may lack, and that no record has had so far."""
        self._first: tuple[int, list[str]] | None = None

    @property
    def all_names(self) -> list[str]:
        return list(dict.fromkeys([*self.needed, *self.columns.names]))

    def lacking(self, keys: Sequence[str]) -> str | None:
        """A column that a file with these columns would need."""
        keys = [*keys, *(name for name in self._partition if name not in keys)]
        has_any = self.columns.reads_all or len(self.columns.optional) < len(self.columns.names)
        if not has_any and not any(path_to(name, keys) for name in self.columns.optional):
            return self.columns.optional[0]
        return next((name for name in self.needed if path_to(name, keys) is None), None)

    def to_inspect(self, keys: Sequence[str]) -> list[str]:
        """Return the unread columns of a typed table whose values decide if a record is refused, and note the rest."""
        names = self._unread_among(keys)
        for name in (name for name in names if not unread.is_grave(name)):
            unread.note(name, "column", self.stats)
        return list(filter(unread.is_grave, names))

    def check_columns(self, keys: Sequence[str], line: int) -> None:
        """Raise if a column is missing, in a format that names its columns before its records."""
        if (name := self.lacking(keys)) is not None:
            raise LineError(line, no_column(name, keys))

    def check_all_were_seen(self) -> None:
        if self.unseen and self._first is not None:
            raise LineError(self._first[0], no_column(self.unseen[0], self._first[1]))

    def reject(self, error: LineError) -> None:
        """Raise for, or count, a record that cannot be parsed."""
        self.stats.counts["rows"] += 1
        self._rules.reject(error, self.stats)

    def table(self, records: Records, lines: Sequence[int], may_hold_surrogates: bool = False) -> Table:
        if not lines:
            return Table([], [[] for _ in self.columns.names], [])
        self.stats.counts["rows"] += len(lines)
        records = _WithPartition(records, self._partition) if self._partition else records
        self._first = self._first or (lines[0], records.keys(0))
        self.unseen = [name for name in self.unseen if all(value is ABSENT for value in records.values(name))]
        if self._rules.filters is not None:
            kept = self._passing(self._rules.filters, records, lines)
            records, lines = records.take(kept), [lines[number] for number in kept]
        if self.columns.reads_all:
            return Table(lines, [records.dicts()], records.ids(lines))
        problems: dict[int, LineError] = {}
        values = [_column(name, self.columns, records, lines, problems) for name in self.columns.names]
        table = Table(lines, values, records.ids(lines))
        if (name := self._rules.split_by) is not None:
            table = table._replace(split_by=_column(name, Columns([name]), records, lines, problems))
        if self._rules.carry:
            table = table._replace(carried=self._carried(records, lines, problems))
        self._check_unread(records, lines, problems)
        if self.columns.null_harm is not None:
            self._check_nulls(self.columns.null_harm, records, table, problems)
        if self.columns.fields:
            self._find_empty_records(table, problems)
        if self.columns.as_text:
            problems |= _texts_with_no_gap(table)
        for number in sorted(problems):
            self._rules.reject(problems[number], self.stats)
        table = table.take([i for i in range(len(lines)) if i not in problems]) if problems else table
        return self._mended(table) if may_hold_surrogates else table

    def _passing(self, filters: Filters, records: Records, lines: Sequence[int]) -> list[int]:
        verdicts = filters.verdicts({name: records.values(name) for name in filters.columns})
        self.stats.counts["filtered"] += verdicts.count(False)
        kept = []
        for number in itertools.compress(range(len(lines)), verdicts):
            if isinstance(problem := verdicts[number], str):
                self._rules.reject(LineError(lines[number], problem), self.stats)
            else:
                kept.append(number)
        return kept

    def _unread_among(self, keys: Iterable[str]) -> list[str]:
        if self._rules.ignored is None or self.columns.reads_all:
            return []
        keys = list(keys)
        read = {path[0] for name in self.all_names if (path := path_to(name, keys))}
        return [key for key in keys if key not in read and unread.folded(key) not in self._rules.ignored]

    def _check_unread(self, records: Records, lines: Sequence[int], problems: dict[int, LineError]) -> None:
        if self._rules.ignored is None:
            return
        for name in self._unread_among(records.all_keys()):
            for number, value in enumerate(records.values(name)):
                if problem := unread.problem_with(unread.Unread(name, value, "column"), (), self.stats):
                    problems.setdefault(number, LineError(lines[number], problem))
                elif unread.has_value(value):  # it is harmless, and one value is enough to name it
                    break

    def _check_nulls(self, rule: NullHarm, records: Records, table: Table, problems: dict[int, LineError]) -> None:
        columns = dict(zip(self.columns.names, table.values))
        lacking = [
            n for n, values in enumerate(zip(*(columns[name] for name in rule.names))) if all(v is None for v in values)
        ]
        if rule.only_if_text is not None:
            lacking = [number for number in lacking if isinstance(columns[rule.only_if_text][number], str)]
        for name in rule.names if lacking else ():
            values = [] if unread.folded(name) in (self._rules.ignored or ()) else records.values(name)
            for number in (number for number in lacking if values and values[number] is not ABSENT):
                problem = (
                    f'"{name}" is null, so {rule.harm}. Fill it in or drop the row with a transform, or if that is '
                    f'meant, set ignore=["{name}"].'
                )
                problems.setdefault(number, LineError(table.lines[number], problem))

    def _carried(self, records: Records, lines: Sequence[int], problems: dict[int, LineError]) -> list[bytes]:
        names = self._rules.carry
        columns = [_column(name, Columns([name], as_text=False), records, lines, problems) for name in names]
        stored = [b""] * len(lines)
        for number, values in enumerate(zip(*columns)):
            try:
                if records.are_cells and "" in values:
                    raise TypeError(f'the cell of "{names[values.index("")]}" is empty')
                stored[number] = b"" if number in problems else carried.stored(values)
            except (TypeError, ValueError) as error:
                problem = f"a value cannot be carried, since {error}. Give it another with a transform."
                problems.setdefault(number, LineError(lines[number], problem))
        if len(problems) < len(lines):
            kept = ([value for number, value in enumerate(values) if number not in problems] for values in columns)
            kinds = {name: carried.kind_of(values, records.are_cells) for name, values in zip(names, kept)}
            self.stats.kinds = carried.merged_kinds([self.stats.kinds, kinds])
        return stored

    def _find_empty_records(self, table: Table, problems: dict[int, LineError]) -> None:
        fields = table.values[: len(self.columns.fields)]
        if all(map(all, fields)):
            return
        for number, record in enumerate(zip(*fields)):
            if not any(record):
                names = ", ".join(f'"{name}"' for name in dict.fromkeys(self.columns.fields))
                problem = f"the template's fields ({names}) are all empty or absent. Check the names, or fix the row."
                problems.setdefault(number, LineError(table.lines[number], problem))
            elif not all(record) and number not in problems:
                self.stats.counts["empty fields"] += 1

    def _mended(self, table: Table) -> Table:
        try:
            # This is the quickest way to find a lone surrogate at any depth.
            orjson.dumps([table.values, table.split_by], option=orjson.OPT_SERIALIZE_NUMPY)
        except TypeError:
            mended = without_surrogates(table.values)
            self.stats.counts["surrogates"] += sum(map(tuple.__ne__, zip(*mended), zip(*table.values)))
            return table._replace(values=mended, split_by=without_surrogates(table.split_by))
        return table


def _column(
    name: str, columns: Columns, records: Records, lines: Sequence[int], problems: dict[int, LineError]
) -> list[Any]:
    """The values as the encoder takes them. Each record's first problem goes into `problems`."""
    values = records.values(name)
    usual = {str} if columns.as_text else {str, list, dict, np.ndarray}
    if (kinds := set(map(type, values))) <= usual:
        return values
    if name in columns.optional and kinds <= {type(ABSENT), type(None)}:
        return [None] * len(values)
    values = list(values)
    for number, value in enumerate(values):
        try:
            if type(value) in usual:
                continue
            if isinstance(value, Blank):
                values[number] = None if name in columns.optional else ""
            elif not is_null(value):
                values[number] = as_text(value, name, lines[number]) if columns.as_text else value
            elif name in columns.required:
                null = f'"{name}" is null. Fix or remove the row.'
                raise LineError(lines[number], no_column(name, records.keys(number)) if value is ABSENT else null)
            else:
                values[number] = "" if name in columns.fields else None
        except LineError as error:
            problems.setdefault(number, error)
    return values


def _texts_with_no_gap(table: Table) -> dict[int, LineError]:
    return {
        number: no_gap(table.lines[number])
        for values in table.values
        if max(map(length_hint, values), default=0) > WORD_CHARS
        for number, value in enumerate(values)
        if isinstance(value, str) and has_no_gap(value)
    }
