"""Inputs to cache entries: only those that are missing, here or on Ray."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from lm_datamodule.base.errors import DataError
from lm_datamodule.base.retries import Unreachable
from lm_datamodule.cache.entry import Entry, Writer
from lm_datamodule.cache.store import Cache
from lm_datamodule.encoding.encoder import DocumentWriter, Encoder
from lm_datamodule.reading.inputs import Part, StartAgain
from lm_datamodule.reading.tally import Tally

T = TypeVar("T")
R = TypeVar("R")

_Found = tuple[Entry, int] | None
"""A bundle that already holds a part's tokens, and the part's place in it."""


class Runner(Protocol):
    """The built-in `map`, or one that runs the calls elsewhere."""

    def __call__(self, function: Callable[[T], R], items: Sequence[T], /) -> Iterator[R]: ...


def encode_missing(jobs: Sequence[list[Part]], encoder: Encoder, cache: Cache, runner: Runner) -> list[Entry]:
    options = encoder.options
    keys = [job_key(job, encoder, cache) for job in jobs]
    entries = {key: cache.find(key) for key in keys}
    missing = {key: job for key, job in zip(keys, jobs) if entries[key] is None}
    if missing:
        bundles = [entry for key in cache.memo.get(cache.key("bundles", options)) or [] if (entry := cache.find(key))]
        bundled = {part: (entry, i) for entry in bundles for i, part in enumerate(entry.manifest["parts"])}
        if added := [key for key, job in missing.items() if len(job) > 1]:
            cache.memo.put(cache.key("bundles", options), [entry.path.stem for entry in bundles] + added)
        work = [(key, job, [bundled.get(_part_key(part)) for part in job]) for key, job in missing.items()]
        sizes = [sum(part.input.size // part.count for part in job) for job in missing.values()]
        with progress_bar(sum(sizes)) as bar:
            for key, size, _ in zip(missing, sizes, runner(functools.partial(_build, encoder, cache), work)):
                bar.update(size)
                entries[key] = cache.find(key)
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
    """The entry of one job, which is made unless the cache has it."""
    return _built(encoder, cache, job_key(job, encoder, cache), job, [None] * len(job))


def _build(encoder: Encoder, cache: Cache, work: tuple[str, list[Part], list[_Found]]) -> None:
    _built(encoder, cache, *work)


def _built(encoder: Encoder, cache: Cache, key: str, job: list[Part], found: list[_Found]) -> Entry:
    def write(writer: Writer) -> dict[str, Any]:
        # Without a tokenizer, the files' hashes already say what the tokens are.
        out = DocumentWriter(writer, checks="tokenizer" in encoder.options)
        for is_new, run in itertools.groupby(zip(job, found), lambda pair: pair[1] is None):
            parts, places = zip(*run)
            if is_new:
                _encode(encoder, parts, out)
                out.first_origin += len(parts)
                continue
            for part, (entry, origin) in zip(parts, filter(None, places)):
                out.copy(entry, origin)
                out.first_origin += 1
                part.tally = Tally.from_stored(entry.manifest["tallies"].get(str(origin), {}))
        about: dict[str, Any] = {"inputs": [part.input.name for part in job], "parts": list(map(_part_key, job))}
        about["tallies"] = {str(origin): own for origin, part in enumerate(job) if (own := part.tally.stored())}
        about["checksums"] = {name: list(checksum) for name, checksum in out.checksums.items()}
        about |= {"start": job[0].start, "covered": sum(part.covered_bytes for part in job)}
        return encoder.options | about | {"part": [job[0].index + 1, job[0].count], "lines": job[0].lines}

    while True:
        try:
            return cache.build(key, write)
        except StartAgain:
            job = [dataclasses.replace(part, _tally=Tally(bad_file=part.tally.bad_file)) for part in job]


def _encode(encoder: Encoder, parts: Sequence[Part], out: DocumentWriter) -> None:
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
