"""Token files, read in place, as one collection."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from lm_datamodule.base import remote, storage
from lm_datamodule.base.storage import File
from lm_datamodule.cache.copies import Copies
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.cache.store import Cache
from lm_datamodule.corpus.collection import Place
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.token_file import TokenFile
from lm_datamodule.reading.shard_formats import Layout, document_starts, index_location, read_layout


class ShardSet:
    def __init__(self, files: Sequence[File], dtype: str | None, id_limit: int, cache: Cache, copies: Copies) -> None:
        is_remote = any(file.remote for file in files)

        @functools.cache
        def may_have_index(extension: str) -> bool:
            """Each look costs a request, so remote files of one extension are taken to be like the first of them."""
            return not is_remote or _index_of(next(f for f in files if f.name.endswith(extension))) is not None

        def examine(file: File) -> list[Any]:
            index = _index_of(file) if may_have_index(os.path.splitext(file.name)[1]) else None
            return [index is not None, *vars(read_layout(file, index, dtype)).values()]

        if is_remote:
            found = cache.notes.about(files, cache.key("shard", dtype), examine, remote.in_threads)
        else:
            found = list(map(examine, files))
        shards = [(file, Layout(*layout), indexed) for file, (indexed, *layout) in zip(files, found)]
        shards = [shard for shard in shards if shard[1].count]
        self.contents = [(file.name, layout.digest) for file, layout, _ in shards]
        self._has_index = bool(shards) and all(indexed for *_, indexed in shards)
        self._cache = cache
        token_files = [
            TokenFile(file.name, dataclasses.replace(file, sample=at.digest), at.offset, at.count, at.dtype)
            for file, at, _ in shards
        ]
        self.corpus = Corpus(token_files, id_limit, copies)

    @functools.cached_property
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


def _index_of(file: File) -> File | None:
    location = index_location(file.location)
    return storage.stat(location, file.options) if location and storage.exists(location, file.options) else None
