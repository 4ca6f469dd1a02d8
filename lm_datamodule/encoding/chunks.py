"""Inputs to cache entries: only those that are missing, here or on Ray."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from lm_datamodule.base.errors import DataError
from lm_datamodule.base.retries import Unreachable
from lm_datamodule.cache.entry import Entry, Writer
from lm_datamodule.cache.store import Cache
from lm_datamodule.encoding.encoder import DocumentWriter, Encoder, RecordEncoder
from lm_datamodule.reading.inputs import InputPart, StartAgain
from lm_datamodule.reading.read_stats import ReadStats
from lm_datamodule.reading.transform import transformed_ahead

T = TypeVar("T")
R = TypeVar("R")


class Runner(Protocol):
    """The built-in `map`, or one that runs the calls elsewhere."""

    def __call__(self, function: Callable[[T], R], items: Sequence[T], /) -> Iterator[R]: ...


def get_or_build_entries(
    chunks: Sequence[list[InputPart]], encoder: Encoder, cache: Cache, runner: Runner
) -> list[Entry]:
    keys = [chunk_key(chunk, encoder, cache) for chunk in chunks]
    entries = {key: cache.find(key) for key in keys}
    if missing := {key: chunk for key, chunk in zip(keys, chunks) if entries[key] is None}:
        sizes = [sum(part.input.size // part.count for part in chunk) for chunk in missing.values()]
        built = runner(functools.partial(_build_on_worker, encoder, cache), list(missing.values()))
        with progress_bar(sum(sizes)) as bar:
            for key, size, built_key in zip(missing, sizes, built):
                bar.update(size)
                entries[key] = cache.find(built_key)
    found = [entry for key in keys if (entry := entries[key]) is not None]
    if len(found) < len(keys):
        raise DataError(f"What was encoded is not in {cache.root}. With Ray, cache_dir must be shared by all nodes.")
    return found


def progress_bar(size: int) -> Any:
    from tqdm import tqdm

    is_first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    # disable=None hides the bar where stderr is no terminal.
    return tqdm(desc="Encoding", total=size, unit="B", unit_scale=True, disable=not is_first or None)


def _part_key(part: InputPart) -> str:
    return f"{part.input.digest} {part.input.reading} {part.index + 1}/{part.count} {part.limit or ''}"


def chunk_key(chunk: Sequence[InputPart], encoder: Encoder, cache: Cache) -> str:
    return cache.key(encoder.options, list(map(_part_key, chunk)))


def get_or_build_entry(chunk: list[InputPart], encoder: Encoder, cache: Cache) -> Entry:
    """Return the entry of one chunk, which is built unless the cache has it."""
    while True:
        try:
            return _get_or_build(chunk, encoder, cache)
        except StartAgain:
            chunk = [dataclasses.replace(part, _stats=ReadStats(bad_file=part.stats.bad_file)) for part in chunk]


def _get_or_build(chunk: list[InputPart], encoder: Encoder, cache: Cache) -> Entry:
    key, transform = chunk_key(chunk, encoder, cache), chunk[0].input.rules.transform
    write = functools.partial(_write_entry, chunk, encoder)
    if transform is None:
        return cache.build(key, write)
    assert isinstance(encoder, RecordEncoder)
    # The transform ends before the encoder begins, so that it forks while no thread of the encoder's is at work.
    transformed = functools.partial(transformed_ahead, chunk, encoder.columns)
    if transform.version is None:
        with transformed() as outputs:
            return cache.build(cache.key(key, outputs), write)

    def transform_and_write(writer: Writer) -> dict[str, Any]:
        with transformed():
            return write(writer)

    return cache.build(key, transform_and_write)


def _build_on_worker(encoder: Encoder, cache: Cache, chunk: list[InputPart]) -> str:
    """Return the entry's key, since an entry cannot travel between nodes."""
    return get_or_build_entry(chunk, encoder, cache).path.stem


def _write_entry(chunk: list[InputPart], encoder: Encoder, writer: Writer) -> dict[str, Any]:
    """Return what the entry's manifest says of it."""
    # Without a tokenizer or a transform, the files' hashes already say what the tokens are.
    out = DocumentWriter(writer, checks="tokenizer" in encoder.options or chunk[0].input.rules.transform is not None)
    _run_encoder(encoder, chunk, out)
    return encoder.options | {
        "inputs": [part.input.name for part in chunk],
        "tallies": {str(origin): stored for origin, part in enumerate(chunk) if (stored := part.stats.stored())},
        "checksums": {name: list(checksum) for name, checksum in out.checksums.items()},
        "start": chunk[0].start,
        "covered": sum(part.covered_bytes for part in chunk),
        "part": [chunk[0].index + 1, chunk[0].count],
        "lines": chunk[0].lines,
    }


def _run_encoder(encoder: Encoder, parts: Sequence[InputPart], out: DocumentWriter) -> None:
    def check() -> None:
        for part in parts:
            part.input.check_unchanged()

    try:
        encoder.encode(parts, out)
    except DataError as error:
        if not isinstance(error, Unreachable):
            check()  # a file that changes under its reader looks damaged
        raise
    check()  # or these tokens would be filed under the old content's hash
