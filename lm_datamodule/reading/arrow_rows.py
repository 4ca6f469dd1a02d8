"""Rows of Parquet files and of `datasets` objects."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from lm_datamodule.base.errors import DataError
from lm_datamodule.base.storage import File
from lm_datamodule.reading import text
from lm_datamodule.reading.columns import Columns, Table, plain_table, table_of, top_level

_BATCH_ROWS = 1024


def needed_fields(names: list[str], columns: Columns) -> list[str]:
    return list(dict.fromkeys(top_level(name, names, 1) for name in columns.among(names).names))


def arrow_tables(batches: Iterable[Any], columns: Columns, line: int) -> Iterator[Table]:
    """`line` is the number of the first row."""
    for batch in batches:
        if batch.nbytes > 4 * text.CHUNK_BYTES and len(batch) > 1:
            yield from arrow_tables([batch.slice(0, len(batch) // 2), batch.slice(len(batch) // 2)], columns, line)
        elif batch.nbytes > text.ROW_BYTES:
            raise text.too_long(line)
        else:
            yield _table(batch, range(line, line + len(batch)), columns)
        line += len(batch)


def _table(batch: Any, lines: range, columns: Columns) -> Table:
    arrays = [batch.column(name) for name in columns.names if name in batch.schema.names]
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
        with file.open() as stream:
            parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=text.CHUNK_BYTES, pre_buffer=False)
            groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
            low, high = part * len(groups) // parts, (part + 1) * len(groups) // parts
            fields = needed_fields(parquet.schema_arrow.names, columns)
            line = 1 + sum(group.num_rows for group in groups[:low])
            for number, group in enumerate(groups[low:high], low):
                rows = max(
                    1, min(_BATCH_ROWS * 8, 2 * text.CHUNK_BYTES * group.num_rows // max(1, group.total_byte_size))
                )
                yield from arrow_tables(parquet.iter_batches(rows, [number], fields, use_threads=False), columns, line)
                line += group.num_rows
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{file.name} is not a whole Parquet file ({error}). Fetch it again, or set format.") from None


def dataset_tables(dataset: Any, columns: Columns, start: int, stop: int) -> Iterator[Table]:
    rows = dataset.select_columns(needed_fields(dataset.column_names, columns)).with_format("arrow")
    batches = (rows[at : min(at + _BATCH_ROWS, stop)] for at in range(start, stop, _BATCH_ROWS))
    return arrow_tables(batches, columns, start + 1)
