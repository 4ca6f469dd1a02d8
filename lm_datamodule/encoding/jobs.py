"""Inputs to cache entries: only those that are missing, here or on Ray."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

from lm_datamodule.cache.entry import Entry, Writer
from lm_datamodule.cache.store import Cache
from lm_datamodule.encoding.encoder import Documents, Encoder
from lm_datamodule.errors import DataError
from lm_datamodule.reading.inputs import Part

T = TypeVar("T")
R = TypeVar("R")


class Runner(Protocol):
    """The built-in `map`, or one that runs the calls elsewhere."""

    def __call__(self, function: Callable[[T], R], items: Sequence[T], /) -> Iterator[R]: ...


def encode_missing(jobs: Sequence[list[Part]], encoder: Encoder, cache: Cache, runner: Runner) -> list[Entry]:
    keys = [_key(job, encoder, cache) for job in jobs]
    entries = {key: cache.find(key) for key in keys}
    missing = {key: job for key, job in zip(keys, jobs) if entries[key] is None}
    if missing:
        sizes = [sum(part.input.size // part.count for part in job) for job in missing.values()]
        is_first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
        # disable=None hides the bar where stderr is no terminal.
        with tqdm(desc="Encoding", total=sum(sizes), unit="B", unit_scale=True, disable=not is_first or None) as bar:
            done = runner(functools.partial(_encode, encoder, cache), list(missing.values()))
            for key, size, _ in zip(missing, sizes, done):
                bar.update(size)
                entries[key] = cache.find(key)
    found = [entry for key in keys if (entry := entries[key]) is not None]
    if len(found) < len(keys):
        raise DataError(f"What was encoded is not in {cache.root}. With Ray, cache_dir must be shared by all nodes.")
    return found


def _key(job: list[Part], encoder: Encoder, cache: Cache) -> str:
    return cache.key(encoder.options, [(p.input.digest, p.input.reading, p.index, p.count) for p in job])


def _encode(encoder: Encoder, cache: Cache, job: list[Part]) -> None:
    def write(writer: Writer) -> dict[str, Any]:
        encoder.encode(job, Documents(writer))
        for part in job:
            part.input.check_unchanged()  # or these tokens would be filed under the old content's hash
        first = job[0]
        about = {"inputs": [part.input.name for part in job], "part": [first.index + 1, first.count]}
        return encoder.options | about | {"lines": first.lines}

    cache.build(_key(job, encoder, cache), write)
