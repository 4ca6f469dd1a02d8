"""A user's function from a record to records. It runs after the filters, and before any column is read."""

import contextlib
import dataclasses
import functools
import itertools
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import xxhash

from lm_datamodule.base.errors import DataError, brief
from lm_datamodule.base.forked import forked_map
from lm_datamodule.base.hashing import content_key
from lm_datamodule.reading.code_hash import code_hash
from lm_datamodule.reading.columns import Columns, SplitKey, Table
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.json_records import Objects
from lm_datamodule.reading.picker import Picker
from lm_datamodule.reading.record_keys import split_by_values, split_keys
from lm_datamodule.reading.record_list import pickled
from lm_datamodule.reading.text import LineError

Record = dict[str, Any]

_BATCH_RECORDS = 256
_TRIAL_SECONDS, _WORTH_FORKING = 0.05, 2
"""After so long in the function, it moves to other processes if it has taken so many times as long as the reading."""
_SPOOLED_BYTES = 256 << 20  # of one chunk's output that stay in memory


class _Outputs(NamedTuple):
    """What the function made of a batch of records. The last two lists have a value for each record of the batch."""

    records: list[Record]
    counts: list[int]
    """How many of `records` each gave."""
    split_keys: list[SplitKey | None]
    split_by: list[str | None] | None


class _Failed(Exception):
    """The function failed. The arguments are the record's place in its batch, and the problem."""


@dataclass(frozen=True)
class Transform:
    """The function, and the version by which its user vouches for what it returns."""

    function: Callable[[Record], Any]
    version: str | None

    @functools.cached_property
    def key(self) -> str:
        """For the cache. Without a version, an entry is also keyed on all that the function returned."""
        return content_key(self.version, None if self.version is None else code_hash(self.function))

    def tables(self, chunk: Sequence[InputPart], columns: Columns) -> Iterator[tuple[int, Table]]:
        """Yield the wanted columns of the outputs. Each table comes with its part's place in the chunk."""
        rules = chunk[0].input.rules
        output_rules = dataclasses.replace(rules, filters=None, split_by=None, transform=None)
        picker = Picker(columns, output_rules, chunk[0].stats)
        for (origin, batch), outputs in self._results(chunk, columns):
            part = chunk[origin]
            picker.stats, are_cells = part.stats, isinstance(part.input, FileInput) and part.input.has_cells
            with part.blamed():
                if (table := _table_of(outputs, batch, picker, rules.split_by, are_cells)).lines:
                    yield origin, table
        if chunk[0].count == 1:  # otherwise another part may have those columns
            with chunk[0].blamed():
                picker.check_all_were_seen()

    def _results(self, chunk: Sequence[InputPart], columns: Columns) -> Iterator[tuple[tuple[int, Table], _Outputs]]:
        """Sending records to another process takes longer than a cheap function does, so this times the function."""
        run = functools.partial(self._run, columns, chunk[0].input.rules.split_by)

        def run_here(origin: int, batch: Table) -> _Outputs:
            try:
                return run(batch)
            except _Failed as failure:
                part, (number, problem) = chunk[origin], failure.args
                place = part.input.place(batch.lines[number], part.start)
                raise DataError(f"{place}: transform {problem}") from failure.__cause__

        def run_elsewhere(item: tuple[int, Table]) -> bytes | None:
            """None has the parent run it again: to fail with a traceback, or for outputs that cannot be sent."""
            with contextlib.suppress(Exception):
                return pickle.dumps(run(item[1]))
            return None

        batches, start, spent = _batches(chunk, columns), time.perf_counter(), 0.0
        may_fork = threading.current_thread() is threading.main_thread()
        for item in batches:
            before = time.perf_counter()
            outputs = run_here(*item)
            spent += time.perf_counter() - before
            yield item, outputs
            if may_fork and spent > max(_TRIAL_SECONDS, _WORTH_FORKING * (time.perf_counter() - start - spent)):
                break
        with forked_map(run_elsewhere, batches) as results:
            yield from ((item, pickle.loads(found) if found else run_here(*item)) for item, found in results)

    def _run(self, columns: Columns, split_by: str | None, batch: Table) -> _Outputs:
        # The function may edit a record in place, so the keys are taken first.
        (records,) = batch.values
        keys, groups = split_keys(records, columns, is_strict=True), split_by_values(records, split_by)
        outputs = list(itertools.starmap(self._call, enumerate(records)))
        if None in keys or None in (groups or ()):
            firsts = [made[0] if made else {} for made in outputs]
            keys = _first_known(keys, split_keys(firsts, columns, is_strict=False))
            groups = groups and _first_known(groups, split_by_values(firsts, split_by) or [])
        return _Outputs(list(itertools.chain.from_iterable(outputs)), list(map(len, outputs)), keys, groups)

    def _call(self, number: int, record: Record) -> list[Record]:
        try:
            result = self.function(record)
            several = () if result is None else result if isinstance(result, list | tuple | Iterator) else [result]
            # Each is copied as it comes, since the function may use the same dict for the next.
            made = [dict(output) if isinstance(output, Mapping) else None for output in several]
        except Exception as error:  # the user's code may raise anything
            raise _Failed(
                number, f"raised {type(error).__name__}: {error}. Fix the function, or the record."
            ) from error
        if None in made:
            raise _Failed(number, f"returned {brief(result)}. Return a dict, a list of dicts, or None to drop it.")
        return made  # type: ignore[return-value]


@contextlib.contextmanager
def transformed_ahead(chunk: Sequence[InputPart], columns: Columns) -> Iterator[str]:
    """Run the chunk's transform, and give a hash of what it returned. Inside the block, the parts give those tables."""
    transform, digest = chunk[0].input.rules.transform, xxhash.xxh3_128()
    assert transform is not None
    offsets: list[list[int]] = [[] for _ in chunk]
    with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as spool:
        for origin, table in transform.tables(chunk, columns):
            offsets[origin].append(spool.tell())
            digest.update(data := pickled((origin, table)))
            spool.write(data)
        try:
            for part, starts in zip(chunk, offsets):
                part.replay = functools.partial(_replay, spool, starts)
            yield content_key(digest.hexdigest(), [part.stats.stored() for part in chunk])
        finally:
            for part in chunk:
                part.replay = None


def _replay(spool: IO[bytes], offsets: list[int]) -> Iterator[Table]:
    for offset in offsets:
        spool.seek(offset)
        yield pickle.load(spool)[1]


def _batches(chunk: Sequence[InputPart], columns: Columns) -> Iterator[tuple[int, Table]]:
    """Yield whole records, few enough at a time that even a small file gives every core some."""
    for origin, part in enumerate(chunk):
        for table in part.untransformed(dataclasses.replace(columns, reads_all=True)):
            for start in range(0, count := len(table.lines), _BATCH_RECORDS):
                yield origin, table.take(range(start, min(count, start + _BATCH_RECORDS)))


def _first_known(values: list[Any], fallbacks: list[Any]) -> list[Any]:
    return [fallback if value is None else value for value, fallback in zip(values, fallbacks)]


def _table_of(outputs: _Outputs, batch: Table, picker: Picker, split_by: str | None, are_cells: bool) -> Table:
    """Each output keeps the line, the id and the split of the record that it was made from."""
    counts = picker.stats.counts
    counts["dropped by transform"] += (dropped := outputs.counts.count(0))
    counts["added by transform"] += len(outputs.records) - (len(outputs.counts) - dropped)
    counts["rows"] -= len(outputs.counts) - dropped  # the picker counts the outputs in their place
    owners = [number for number, count in enumerate(outputs.counts) for _ in range(count)]
    # The picker is given each output's record in place of an id, so that its table says which are left.
    records = Objects(outputs.records, ordinals=owners, are_cells=are_cells)
    table = picker.table(records, [batch.lines[owner] for owner in owners], may_hold_surrogates=True)
    if outputs.split_by is not None:
        for line, owner in zip(table.lines, table.record_ids):
            if outputs.split_by[owner] is None:
                picker.reject(LineError(line, f'"{split_by}" is missing or null, also after transform. Fix the row.'))
        table = table.take([n for n, owner in enumerate(table.record_ids) if outputs.split_by[owner] is not None])
    origins = Table(batch.lines, [], batch.record_ids, outputs.split_by, outputs.split_keys).take(table.record_ids)  # type: ignore[arg-type]
    keys = list(origins.split_keys or ())
    for number, (before, owner) in enumerate(itertools.pairwise(table.record_ids), 1):
        if owner == before and (key := keys[number]) is not None:
            keys[number] = key._replace(is_repeated=True)
    return table._replace(record_ids=origins.record_ids, split_by=origins.split_by, split_keys=keys)
