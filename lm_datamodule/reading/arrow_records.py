"""Records of Parquet and Arrow files, and of `datasets` objects."""

import contextlib
import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lm_datamodule.base.storage import File
from lm_datamodule.reading import text
from lm_datamodule.reading.columns import Table, path_to, reach
from lm_datamodule.reading.features import decoder_for, features_in
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.picker import Picker
from lm_datamodule.reading.text import FileError
from lm_datamodule.reading.values import ABSENT, with_label_numbers

_BATCH_RECORDS = 1024
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_INDEX_BYTES = 4  # the most that a value takes in a column that is wholly dictionary-encoded


def stored_values(batch: Any, key: str) -> list[Any]:
    array = batch.column(key)
    array = array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
    is_text = array.type in (pa.string(), pa.large_string())
    return array.to_numpy(zero_copy_only=False).tolist() if is_text else array.to_pylist()  # type: ignore[no-any-return]


@dataclass
class _Batch:
    """An Arrow batch as `Records`. A column becomes Python values only when it is asked for."""

    are_cells = False

    batch: Any
    features: Mapping[str, Any]
    picker: Picker

    def values(self, name: str) -> list[Any]:
        if (path := path_to(name, self.batch.schema.names)) is None:
            return [ABSENT] * len(self.batch)
        key, *steps = path
        columns = self.picker.columns
        if not (steps or columns.as_text or columns.reads_all) and _is_numbers(array := self.batch.column(key)):
            return array.to_numpy(zero_copy_only=False).tolist()  # type: ignore[no-any-return]
        values = stored_values(self.batch, key)
        if decode := decoder_for(self.batch.schema.field(key).type, self.features.get(key), columns.as_text):
            values = list(map(decode, values))
            self.picker.stats.counts["decoded"] += len(values)
        return reach(values, steps)

    def keys(self, number: int) -> list[str]:
        return list(self.batch.schema.names)

    def all_keys(self) -> list[str]:
        return self.keys(0)

    def dicts(self) -> list[dict[str, Any]]:
        names = self.batch.schema.names
        columns = (map(with_label_numbers, self.values(name)) for name in names)
        return [dict(zip(names, values)) for values in zip(*columns)]

    def take(self, numbers: list[int]) -> "_Batch":
        return replace(self, batch=self.batch.take(pa.array(numbers, pa.int32())))

    def ids(self, lines: Sequence[int]) -> Sequence[int]:
        return lines


def _is_numbers(array: Any) -> bool:
    """Whether each value is a list of integers. As NumPy arrays, those are ten times as quick to make."""
    import pyarrow.compute as pc

    is_list = pa.types.is_list(array.type) or pa.types.is_large_list(array.type)
    return bool(is_list and pa.types.is_integer(array.type.value_type) and not pc.list_flatten(array).null_count)


def needed_keys(keys: list[str], picker: Picker) -> list[str]:
    """Return the columns of a file that are to be read. Raise if it lacks one."""
    picker.check_columns(keys, 1)
    if picker.columns.reads_all:
        return keys
    read = (path[0] for name in picker.all_names if (path := path_to(name, keys)))
    return list(dict.fromkeys([*read, *picker.to_inspect(keys)]))


def arrow_tables(batches: Iterable[Any], features: Mapping[str, Any], picker: Picker, line: int) -> Iterator[Table]:
    """`line` is the number of the first record."""
    for batch in map(_without_views, batches):
        size = sum(map(_decoded_bytes, batch.columns))
        if size > 4 * text.READ_BYTES and len(batch) > 1:
            halves = [batch.slice(0, len(batch) // 2), batch.slice(len(batch) // 2)]
            yield from arrow_tables(halves, features, picker, line)
        elif size > text.RECORD_BYTES:
            picker.reject(text.too_long(line))
        else:
            has_json = "arrow.json" in str(batch.schema.types)  # whose escapes may spell a lone surrogate
            yield picker.table(_Batch(batch, features, picker), range(line, line + len(batch)), has_json)
        line += len(batch)


def _without_views(batch: Any) -> Any:
    """Polars writes text as views, from which Arrow cannot take records."""
    if pa.string_view() not in batch.schema.types:
        return batch
    return batch.cast(
        pa.schema(
            field.with_type(pa.large_string()) if field.type == pa.string_view() else field for field in batch.schema
        )
    )


def _decoded_bytes(array: Any) -> int:
    """Return the bytes that the values take once each is spelt out. A dictionary holds a repeated value only once."""
    if isinstance(array, pa.ChunkedArray):
        return sum(map(_decoded_bytes, array.chunks))
    if isinstance(array, pa.StructArray):
        return sum(map(_decoded_bytes, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray) and not isinstance(array, pa.MapArray):
        return _decoded_bytes(array.flatten())
    if isinstance(array, pa.DictionaryArray) and array.type.value_type in _TEXT_TYPES:
        offsets = np.frombuffer(array.dictionary.cast(pa.large_binary()).buffers()[1], np.int64)
        return int(np.diff(offsets[array.dictionary.offset :])[array.indices.drop_null().to_numpy()].sum())
    return int(array.nbytes)


def parquet_tables(file: File, picker: Picker, part: InputPart, by_bytes: bool) -> Iterator[Table]:
    """The records of a part's run of row groups: its share of them, or those that start in its share of the bytes."""
    import pyarrow.parquet

    # Arrow buffers each column on its own. One buffer for the file would be dropped at each change of column.
    with file.open(request_bytes=1) as stream, _refusing_damage("Parquet"):
        buffer_size = part.request_bytes if file.remote else text.READ_BYTES
        open_parquet = partial(pyarrow.parquet.ParquetFile, stream, buffer_size=buffer_size, pre_buffer=False)
        parquet = open_parquet()
        groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
        low, high = (index * len(groups) // part.count for index in (part.index, part.index + 1))
        if by_bytes:
            starts = list(itertools.accumulate(map(_first_byte, groups), max))  # an empty group may say 0
            low, high = (bisect_left(starts, index * file.size // part.count) for index in (part.index, part.index + 1))
            part.parquet_bytes = [*starts, file.size][high] - [*starts, file.size][low]
        keys, features = needed_keys(parquet.schema_arrow.names, picker), features_in(parquet.schema_arrow)
        # Where its row groups take the room of several parts, it has their share of a sample.
        shares = max(1, part.parquet_bytes * part.count / file.size)
        line = 1 + sum(group.num_rows for group in groups[:low])
        for number, group in enumerate(groups[low:high], low):
            rows = max(1, min(_BATCH_RECORDS, 2 * text.READ_BYTES * group.num_rows // max(1, group.total_byte_size)))
            reader = open_parquet(metadata=parquet.metadata, read_dictionary=_dictionary_columns(group))
            batches = _counted(reader.iter_batches(rows, [number], keys, use_threads=False), part, shares)
            yield from arrow_tables(batches, features, picker, line)
            line += group.num_rows


def _counted(batches: Iterable[Any], part: InputPart, shares: float = 1) -> Iterator[Any]:
    for batch in batches:
        if part.limit is not None:
            part.bytes_read += sum(map(_decoded_bytes, batch.columns)) / shares
        yield batch


def _first_byte(group: Any) -> int:
    first = group.column(0)
    return int(first.dictionary_page_offset or first.data_page_offset)


def arrow_file_tables(file: File, picker: Picker, part: InputPart) -> Iterator[Table]:
    """The records of an Arrow stream, as `save_to_disk` writes, or of an Arrow file."""
    with file.open(part.request_bytes) as stream, _refusing_damage("Arrow"):
        if file.read(0, 6) == b"ARROW1":
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(stream)
        keys = needed_keys(reader.schema.names, picker)
        selected = _counted((batch.select(keys) for batch in batches), part)
        yield from arrow_tables(selected, features_in(reader.schema), picker, 1)


@contextlib.contextmanager
def _refusing_damage(format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # the machine's fault, and not the file's
            raise
        raise FileError(f"is not a whole {format} file ({error}). Fetch it again, or set format.") from None


def _dictionary_columns(group: Any) -> list[str]:
    """The text columns of a row group that are stored wholly as a dictionary. Spelt out, they can be of any size."""
    columns = (group.column(i) for i in range(group.num_columns))
    return [
        column.path_in_schema
        for column in columns
        if column.physical_type == "BYTE_ARRAY"
        and column.has_dictionary_page
        and column.dictionary_page_offset + column.total_compressed_size - column.data_page_offset
        < _INDEX_BYTES * column.num_values + (1 << 14)
    ]


def dataset_batches(dataset: Any, keys: list[str], start: int, stop: int) -> Iterator[Any]:
    rows = dataset.select_columns(keys).with_format("arrow")
    return (rows[at : min(at + _BATCH_RECORDS, stop)] for at in range(start, stop, _BATCH_RECORDS))
