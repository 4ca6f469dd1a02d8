"""`datasets` objects, saved folders and Hub names as inputs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson
import xxhash

from lm_datamodule.base import storage, urls
from lm_datamodule.base.errors import ConfigError, DataError, suggest
from lm_datamodule.cache.memo import Memo
from lm_datamodule.reading.arrow_rows import dataset_tables
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.inputs import Part

_PART_ROWS = 200_000
_VALIDATION_NAMES = ("validation", "valid", "val", "dev")


@dataclass(frozen=True)
class DatasetInput:
    """One split of a data set, as an `Input`."""

    dataset: Any
    name: str
    digest: str = ""
    size: int = 0
    reading: str = "dataset"

    def parts(self) -> int:
        return max(1, -(-len(self.dataset) // _PART_ROWS))

    def tables(self, columns: Columns, part: Part) -> Iterator[Table]:
        rows = len(self.dataset)
        return dataset_tables(
            self.dataset, columns, rows * part.index // part.count, rows * (part.index + 1) // part.count
        )

    def place(self, line: int) -> str:
        return f"{self.name}, row {line}"

    def check_unchanged(self) -> None:
        """A data set does not change."""


class DatasetSplits:
    """What the `dataset` option names, loaded."""

    def __init__(self, dataset: Any, subset: str | None, revision: str | None, split: str) -> None:
        import datasets

        self._label = urls.redact(dataset) if isinstance(dataset, str) else "dataset"
        loaded = _load(dataset, subset, revision) if isinstance(dataset, str) else dataset
        self._splits = {split: loaded} if isinstance(loaded, datasets.Dataset) else loaded
        if not isinstance(self._splits, dict) or not all(
            isinstance(s, datasets.Dataset) for s in self._splits.values()
        ):
            raise ConfigError(
                f"dataset must be a Hub name, a saved folder, a Dataset or a DatasetDict, "
                f"not {type(dataset).__name__}. "
                "A streaming data set has no row numbers to resume from: load it without streaming=True."
            )

    def validation_name(self) -> str | None:
        return next((name for name in _VALIDATION_NAMES if name in self._splits), None)

    def input(self, split: str, columns: Columns, memo: Memo) -> DatasetInput:
        if split not in self._splits:
            raise ConfigError(f'{self._label} has no split "{split}". {suggest(split, map(str, self._splits))}')
        dataset, name = self._splits[split], f"{self._label}[{split}]"
        if dataset.format["type"] == "custom":
            raise ConfigError(f"{name} has a transform, which would not be applied. Use .map() in its place.")

        def measure() -> list[Any]:
            digests, size = [xxhash.xxh3_128() for _ in columns.names], 0
            for table in Part(DatasetInput(dataset, name)).tables(columns):
                for digest, values in zip(digests, table.values):
                    # Each value and a comma, however the rows fall into tables.
                    digest.update(data := orjson.dumps(values, default=str)[1:-1] + b",")
                    size += len(data)
            return [xxhash.xxh3_128_hexdigest(b"".join(digest.digest() for digest in digests)), size]

        # A fingerprint covers a function's code and not what it reads, so it says nothing of rows held in memory.
        if not (storage.HAS_CHANGE_TIME and all(map(_is_on_disk, (dataset._data, dataset._indices)))):
            return DatasetInput(dataset, name, *measure())
        # The fingerprint follows the operations applied, but not edits to the files under them.
        stamps = [storage.stat(file["filename"]).stamp for file in dataset.cache_files]
        return DatasetInput(
            dataset, name, *memo.recall(["data set", dataset._fingerprint, stamps, columns.names], measure)
        )


def _is_on_disk(table: Any) -> bool:
    from datasets.table import ConcatenationTable, MemoryMappedTable

    if isinstance(table, ConcatenationTable):
        return all(_is_on_disk(block) for row in table.blocks for block in row)
    return table is None or isinstance(table, MemoryMappedTable)


def _load(name: str, subset: str | None, revision: str | None) -> Any:
    import datasets

    folder = os.path.expanduser(name)
    is_saved = any(os.path.exists(os.path.join(folder, file)) for file in ("state.json", "dataset_dict.json"))
    if os.path.exists(folder) and not is_saved:
        raise ConfigError(f"dataset={name!r} is not a folder written by save_to_disk. For files, use path={name!r}.")
    try:
        return datasets.load_from_disk(folder) if is_saved else datasets.load_dataset(name, subset, revision=revision)
    except Exception as error:
        problem = f"dataset={name!r} cannot be loaded: {error}".replace(name, urls.redact(name))
    raise DataError(f"{problem} Check the name, subset and revision.")
