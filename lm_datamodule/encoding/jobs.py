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
from lm_datamodule.reading.inputs import Part, StartAgain
from lm_datamodule.reading.tally import Tally
from lm_datamodule.reading.transform import transformed_ahead

T = TypeVar("T")
R = TypeVar("R")


class Runner(Protocol):
    """The built-in `map`, or one that runs the calls elsewhere."""

    def __call__(self, function: Callable[[T], R], items: Sequence[T], /) -> Iterator[R]: ...


def get_or_build_entries(jobs: Sequence[list[Part]], encoder: Encoder, cache: Cache, runner: Runner) -> list[Entry]:
    keys = [job_key(job, encoder, cache) for job in jobs]
    entries = {key: cache.find(key) for key in keys}
    if missing := {key: job for key, job in zip(keys, jobs) if entries[key] is None}:
        sizes = [sum(part.input.size // part.count for part in job) for job in missing.values()]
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


def _part_key(part: Part) -> str:
    return f"{part.input.digest} {part.input.reading} {part.index + 1}/{part.count} {part.limit or ''}"


def job_key(job: Sequence[Part], encoder: Encoder, cache: Cache) -> str:
    return cache.key(encoder.options, list(map(_part_key, job)))


def encode_job(job: list[Part], encoder: Encoder, cache: Cache) -> Entry:
    """Return the entry of one job, which is built unless the cache has it."""
    while True:
        try:
            return _get_or_build(job, encoder, cache)
        except StartAgain:
            job = [dataclasses.replace(part, _tally=Tally(bad_file=part.tally.bad_file)) for part in job]


def _get_or_build(job: list[Part], encoder: Encoder, cache: Cache) -> Entry:
    key, transform = job_key(job, encoder, cache), job[0].input.rules.transform
    write = functools.partial(_write_entry, job, encoder)
    if transform is None:
        return cache.build(key, write)
    assert isinstance(encoder, RecordEncoder)
    # The transform ends before the encoder begins, so that it forks while no thread of the encoder's is at work.
    transformed = functools.partial(transformed_ahead, job, encoder.columns)
    if transform.version is None:
        with transformed() as outputs:
            return cache.build(cache.key(key, outputs), write)

    def transform_and_write(writer: Writer) -> dict[str, Any]:
        with transformed():
            return write(writer)

    return cache.build(key, transform_and_write)


def _build_on_worker(encoder: Encoder, cache: Cache, job: list[Part]) -> str:
    """Return the entry's key, since an entry cannot travel between nodes."""
    return encode_job(job, encoder, cache).path.stem


def _write_entry(job: list[Part], encoder: Encoder, writer: Writer) -> dict[str, Any]:
    """Return what the entry's manifest says of it."""
    # Without a tokenizer or a transform, the files' hashes already say what the tokens are.
    out = DocumentWriter(writer, checks="tokenizer" in encoder.options or job[0].input.rules.transform is not None)
    _run_encoder(encoder, job, out)
    return encoder.options | {
        "inputs": [part.input.name for part in job],
        "tallies": {str(origin): stored for origin, part in enumerate(job) if (stored := part.tally.stored())},
        "checksums": {name: list(checksum) for name, checksum in out.checksums.items()},
        "start": job[0].start,
        "covered": sum(part.covered_bytes for part in job),
        "part": [job[0].index + 1, job[0].count],
        "lines": job[0].lines,
    }


def _run_encoder(encoder: Encoder, parts: Sequence[Part], out: DocumentWriter) -> None:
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
