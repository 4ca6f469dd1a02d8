"""Rows of Parquet files and of `datasets` objects."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lm_datamodule.base.errors import DataError
from lm_datamodule.base.storage import REQUEST_BYTES, File
from lm_datamodule.reading import text
from lm_datamodule.reading.columns import Columns, Table, plain_table, table_of, top_level

_BATCH_ROWS = 1024
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_INDEX_BYTES = 4  # the most that a value takes in a column that is wholly dictionary-encoded


def needed_fields(names: list[str], columns: Columns) -> list[str]:
    return list(dict.fromkeys(top_level(name, names, 1) for name in columns.among(names).names))


def arrow_tables(batches: Iterable[Any], columns: Columns, line: int) -> Iterator[Table]:
    """`line` is the number of the first row."""
    for batch in batches:
        size = sum(map(_decoded_bytes, batch.columns))
        if size > 4 * text.CHUNK_BYTES and len(batch) > 1:
            yield from arrow_tables([batch.slice(0, len(batch) // 2), batch.slice(len(batch) // 2)], columns, line)
        elif size > text.ROW_BYTES:
            raise text.too_long(line)
        else:
            yield _table(batch, range(line, line + len(batch)), columns)
        line += len(batch)


def _decoded_bytes(array: Any) -> int:
    """What the values take once each is spelt out. A dictionary holds a repeated value only once."""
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


def _table(batch: Any, lines: range, columns: Columns) -> Table:
    arrays = [batch.column(name) for name in columns.names if name in batch.schema.names]
    arrays = [array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array for array in arrays]
    is_text = [array.type in (pa.string(), pa.large_string()) and not array.null_count for array in arrays]
    if len(arrays) == len(columns.names) and all(is_text):
        return Table(lines, [array.to_numpy(zero_copy_only=False).tolist() for array in arrays])
    rows = batch.to_pylist()
    return plain_table(rows, lines, columns) or table_of(rows, lines, columns)


def parquet_tables(file: File, columns: Columns, part: int, parts: int) -> Iterator[Table]:
    """The rows of one of `parts` runs of row groups."""
    import pyarrow.parquet

    if not file.size:
        return
    try:
        # Arrow buffers each column on its own. One buffer for the file would be dropped at each change of column.
        with file.open(read_ahead=False) as stream:
            buffer_size = REQUEST_BYTES if file.remote else text.CHUNK_BYTES
            open_parquet = partial(pyarrow.parquet.ParquetFile, stream, buffer_size=buffer_size, pre_buffer=False)
            parquet = open_parquet()
            groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
            low, high = part * len(groups) // parts, (part + 1) * len(groups) // parts
            fields = needed_fields(parquet.schema_arrow.names, columns)
            line = 1 + sum(group.num_rows for group in groups[:low])
            for number, group in enumerate(groups[low:high], low):
                rows = max(1, min(_BATCH_ROWS, 2 * text.CHUNK_BYTES * group.num_rows // max(1, group.total_byte_size)))
                reader = open_parquet(metadata=parquet.metadata, read_dictionary=_dictionary_columns(group))
                yield from arrow_tables(reader.iter_batches(rows, [number], fields, use_threads=False), columns, line)
                line += group.num_rows
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{file.name} is not a whole Parquet file ({error}). Fetch it again, or set format.") from None


def _dictionary_columns(group: Any) -> list[str]:
    """The text columns of a row group that are stored wholly as a dictionary. Spelt out, they can be of any size."""
    chunks = (group.column(i) for i in range(group.num_columns))
    return [
        chunk.path_in_schema
        for chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and chunk.dictionary_page_offset + chunk.total_compressed_size - chunk.data_page_offset
        < _INDEX_BYTES * chunk.num_values + (1 << 14)
    ]


def dataset_tables(dataset: Any, columns: Columns, start: int, stop: int) -> Iterator[Table]:
    rows = dataset.select_columns(needed_fields(dataset.column_names, columns)).with_format("arrow")
    batches = (rows[at : min(at + _BATCH_ROWS, stop)] for at in range(start, stop, _BATCH_ROWS))
    return arrow_tables(batches, columns, start + 1)
