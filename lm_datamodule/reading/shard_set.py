"""Token files, read in place, as one collection."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from lm_datamodule import storage
from lm_datamodule.cache.copies import Copies
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.cache.store import Cache
from lm_datamodule.corpus.collection import Place
from lm_datamodule.corpus.corpus import Corpus, TokenFile
from lm_datamodule.reading.shard_formats import Layout, document_starts, index_location, read_layout, sample_digest
from lm_datamodule.storage import File

_REQUESTS_AT_ONCE = 16


class ShardSet:
    def __init__(self, files: Sequence[File], dtype: str | None, id_limit: int, cache: Cache, copies: Copies) -> None:
        def examine(file: File) -> list[Any]:
            index = _index_of(file)
            layout = read_layout(file, index, dtype)
            return [*dataclasses.astuple(layout), sample_digest(file, layout), index is not None]

        if any(file.remote for file in files):
            found = cache.notes.about(files, cache.key("shard", dtype), examine, _in_threads)
        else:
            found = list(map(examine, files))
        shards = [(file, Layout(*facts[:3]), facts[3], facts[4]) for file, facts in zip(files, found) if facts[2]]
        self.contents = [(file.name, digest) for file, _, digest, _ in shards]
        self._has_index = bool(shards) and all(has_index for *_, has_index in shards)
        self._cache = cache
        token_files = [TokenFile(file.name, file, at.offset, at.count, at.dtype) for file, at, *_ in shards]
        self.corpus = Corpus(token_files, id_limit, copies)

    @cached_property
    def index(self) -> Arrays | None:
        if not self._has_index:
            return None
        files = self.corpus.files
        indices = [storage.stat(str(index_location(shard.file.location)), shard.file.options) for shard in files]

        def chunks() -> Iterator[Arrays]:
            for index, shard, first in zip(indices, files, self.corpus.edges):
                yield {"starts": document_starts(index, Layout(shard.dtype, shard.offset, shard.count)) + first}

        return self._cache.derive("index", [self._cache.notes.digests(indices), self.corpus.edges.tolist()], chunks)

    def places(self, start: int, stop: int) -> list[Place]:
        edges = self.corpus.edges
        marks = edges if self.index is None else self.index["starts"]
        places = []
        for mark in range(int(marks.searchsorted(start, "right")) - 1, marks.searchsorted(stop)):
            at = max(start, int(marks[mark]))
            shard = int(edges.searchsorted(at, "right")) - 1
            document = None if self.index is None else mark - int(marks.searchsorted(edges[shard])) + 1
            places.append(Place(self.corpus.files[shard].name, document, token=at - int(edges[shard]) + 1))
        return places


def _in_threads(function: Callable[[File], Any], files: Sequence[File]) -> list[Any]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, files))


def _index_of(file: File) -> File | None:
    location = index_location(file.location)
    return storage.stat(location, file.options) if location and storage.exists(location, file.options) else None
