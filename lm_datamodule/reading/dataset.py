"""`datasets` objects, saved folders and Hub names as inputs."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import orjson
import xxhash

from lm_datamodule.base import storage, urls
from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.base.errors import ConfigError, DataError, suggest
from lm_datamodule.base.hashing import byte_hashes, content_key
from lm_datamodule.base.retries import login_advice
from lm_datamodule.cache.memo import Memo
from lm_datamodule.corpus.splits import Split
from lm_datamodule.reading.arrow_records import arrow_tables, dataset_batches, needed_keys, stored_values
from lm_datamodule.reading.columns import Columns, Table, path_to, reach
from lm_datamodule.reading.dataset_folders import is_saved
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.picker import Picker, RecordRules
from lm_datamodule.reading.read_stats import ReadStats
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.values import ABSENT, as_text

_PART_RECORDS = 200_000
_VALIDATION_NAMES = ("validation", "valid", "val", "dev")


@dataclass(frozen=True)
class DatasetInput:
    """One split of a data set, as an `Input`."""

    dataset: Any
    name: str
    rules: RecordRules
    digest: str = ""
    """A hash of the columns that hold the text, as they are stored. Checkpoints hold it."""
    size: int = 0
    reading: str = ""
    """For the cache, this covers the other columns that are read, too."""
    columns_read: tuple[str, ...] = ()

    @property
    def partition(self) -> dict[str, str | None]:
        return {}

    def parts(self) -> int:
        return max(1, -(-len(self.dataset) // _PART_RECORDS))

    def tables(self, picker: Picker, part: InputPart) -> Iterator[Table]:
        start, stop = (len(self.dataset) * index // part.count for index in (part.index, part.index + 1))
        batches = dataset_batches(self.dataset, needed_keys(self.dataset.column_names, picker), start, stop)
        return arrow_tables(batches, self.dataset.features.to_dict(), picker, start + 1)

    def may_hide_records_of(self, other: "DatasetInput") -> bool:
        """Whether the two may have equal records that do not give equal documents, since they are read differently."""
        is_read_alike = self.columns_read == other.columns_read and not (self.rules.transform or other.rules.transform)
        return not is_read_alike and set(self.dataset.column_names) == set(other.dataset.column_names)

    def record_hashes(self, rows: Ints) -> Array:
        """Return a hash of all the columns of each of these records, which count from 0."""
        keys, hashes = sorted(self.dataset.column_names), list[int]()
        for batch in dataset_batches(self.dataset.select(rows), keys, 0, len(rows)):
            records = zip(*(stored_values(batch, key) for key in keys))
            hashes += byte_hashes(orjson.dumps(record, default=str) for record in records)
        return np.array(hashes, np.uint64)

    def place(self, line: int, start: int = 0) -> str:
        return f"{self.name}, row {line}"

    def check_unchanged(self) -> None:
        """A data set does not change."""


class DatasetSplits:
    """What the `dataset` option names, loaded."""

    def __init__(self, dataset: Any, subset: str | None, revision: str | None, split: str) -> None:
        import datasets

        self.label = urls.redact(dataset) if isinstance(dataset, str) else "dataset"
        loaded = _load(dataset, subset, revision) if isinstance(dataset, str) else dataset
        self._splits = {split: loaded} if isinstance(loaded, datasets.Dataset) else loaded
        if not isinstance(self._splits, dict) or not all(
            isinstance(s, datasets.Dataset) for s in self._splits.values()
        ):
            raise ConfigError(
                "dataset must be a Hub name, a saved folder, a Dataset, a DatasetDict or a list of dicts, "
                f'not {type(dataset).__name__.removeprefix("Frozen")}. Of a DataFrame, take to_dict("records"). '
                "A streaming data set has no row numbers to resume from: load it without streaming=True."
            )

    @property
    def names(self) -> list[str]:
        return list(map(str, self._splits))

    def input(self, split: str, columns: Columns, rules: RecordRules, memo: Memo) -> DatasetInput:
        dataset, name = self._splits[split], f"{self.label}[{split}]"
        if dataset.format["type"] == "custom":
            raise ConfigError(f"{name} has a transform, which would not be applied. Use .map() in its place.")

        if rules.transform is not None:  # it is given every column
            columns = Columns(dataset.column_names, as_text=False)
        picker = Picker(columns, rules if rules.transform is None else RecordRules(rules.filters), ReadStats())
        with InputPart(DatasetInput(dataset, name, rules)).blamed():
            keys = needed_keys(dataset.column_names, picker)
        main = [*columns.fields, *columns.required]
        names = main + [name for name in picker.all_names if name not in main and path_to(name, keys)]
        names += picker.to_inspect(dataset.column_names)
        measure = partial(_hash_columns, dataset, keys, names, columns.as_text)
        # A fingerprint covers a function's code and not what it reads, so it says nothing of records held in memory.
        if storage.HAS_CHANGE_TIME and all(map(_is_on_disk, (dataset._data, dataset._indices))):
            # It follows the operations applied, but not edits to the files under them.
            stamps = [storage.stat(file["filename"]).stamp for file in dataset.cache_files]
            digests, size = memo.recall(["columns", dataset._fingerprint, stamps, names, columns.as_text], measure)
        else:
            digests, size = measure()
        first = names.index(next(name for name in columns.names if name in names))
        digest = xxhash.xxh3_128_hexdigest(bytes.fromhex("".join(digests[: len(main)] or [digests[first]])))
        reading = content_key(names, digests, dataset.features.to_dict(), rules.key)
        return DatasetInput(dataset, name, rules, digest, size, reading, tuple(names))


def chosen_splits(label: str, names: list[str], train: str, val: str | None, test: str | None) -> dict[Split, str]:
    """Which of a data set's splits is for what. Its own validation split is used unless another is named."""
    usual_val = next((name for name in _VALIDATION_NAMES if name in names), None)
    val = val or (None if usual_val in (train, test) else usual_val)
    given: dict[Split, str | None] = {"train": train, "val": val, "test": test}
    for name in given.values():
        if name is not None and name not in names:
            raise ConfigError(f'{label} has no split "{name}". {suggest(name, names)}')
    return {split: name for split, name in given.items() if name is not None}


def _hash_columns(dataset: Any, keys: list[str], names: list[str], is_text: bool) -> list[Any]:
    """A hash of each column, and their bytes in all. Checkpoints hold these, so the way never changes."""

    def spelt(value: Any) -> Any:
        with contextlib.suppress(LineError):
            return as_text(value, "", 0) if is_text and value is not ABSENT else value
        return value

    digests, size = [xxhash.xxh3_128() for _ in names], 0
    paths = [path_to(name, keys) or [] for name in names]
    for batch in dataset_batches(dataset, keys, 0, len(dataset)):
        for digest, (key, *steps) in zip(digests, paths):
            values = reach(stored_values(batch, key), steps)
            values = values if set(map(type, values)) <= {str, list} else list(map(spelt, values))
            # Each value and a comma, however the records fall into batches.
            digest.update(data := orjson.dumps(values, default=str)[1:-1] + b",")
            size += len(data)
    return [[digest.hexdigest() for digest in digests], size]


def _is_on_disk(table: Any) -> bool:
    from datasets.table import ConcatenationTable, MemoryMappedTable

    if isinstance(table, ConcatenationTable):
        return all(_is_on_disk(block) for row in table.blocks for block in row)
    return table is None or isinstance(table, MemoryMappedTable)


def _load(name: str, subset: str | None, revision: str | None) -> Any:
    import datasets

    folder = os.path.expanduser(name)
    if os.path.isfile(folder):
        raise ConfigError(f"dataset={name!r} is a file. Write path={name!r}.")
    try:
        return (
            datasets.load_from_disk(folder)
            if is_saved(name)
            else datasets.load_dataset(name, subset, revision=revision)
        )
    except Exception as error:
        problem = f"dataset={name!r} cannot be loaded: {error}".replace(name, urls.redact(name))
        fix = login_advice(error) or "Check the name, subset and revision."
    raise DataError(f"{problem} {fix}")
