"""Token files, read in place, as one corpus."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lm_datamodule.base import remote, storage
from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.storage import File
from lm_datamodule.base.urls import redact
from lm_datamodule.cache.copies import Copies
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.cache.store import Cache
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.indexed_corpus import FileFingerprints, Place
from lm_datamodule.corpus.token_file import TokenFile
from lm_datamodule.reading.shard_formats import (
    ShardLayout,
    document_starts,
    index_location,
    read_layout,
)
from lm_datamodule.reading.shard_masks import mask_error, masks_beside, usual_mask_location
from lm_datamodule.reading.text import byte_buffers

_SCANNED_MASK_BYTES = 4 << 30


class _Shard(NamedTuple):
    """A token file, and what was found in and beside it."""

    file: File
    layout: ShardLayout
    has_index: bool


class ShardSet:
    """Token files in any of the known formats, with the index of their documents if each has one."""

    def __init__(
        self,
        files: Sequence[File],
        dtype: str | None,
        id_limit: int,
        cache: Cache,
        copies: Copies,
        may_hash: Callable[[int], bool],
        unchecked: bool = False,
    ) -> None:
        """`may_hash(size)` says whether the local files, of that many bytes, are to be hashed whole."""
        self._cache = cache
        index_of = _companion_finder(files, index_location)

        def examine(file: File) -> list[Any]:
            index = index_of(file)
            return [index is not None, *vars(read_layout(file, index, dtype, unchecked)).values()]

        if any(file.remote for file in files):
            found = cache.memo.about(files, cache.key("shard", dtype, unchecked), examine, remote.in_threads)
        else:
            found = list(map(examine, files))
        shards = [_Shard(file, ShardLayout(*layout), has_index) for file, (has_index, *layout) in zip(files, found)]
        shards = [shard for shard in shards if shard.layout.count]
        self.contents = [(shard.file.name, shard.layout.digest) for shard in shards]
        self._has_index = bool(shards) and all(shard.has_index for shard in shards)

        local = [shard.file for shard in shards if not shard.file.remote]
        indexes = list(filter(None, map(index_of, local))) if self._has_index else []
        hashed = local + indexes if may_hash(sum(file.size for file in local + indexes)) else []
        self._digests = dict(zip((file.name for file in hashed), cache.memo.digests(hashed)))

        token_files = []
        for file, layout, _ in shards:
            file = replace(file, sample=layout.digest, digest=self._digests.get(file.name, ""))
            token_files.append(TokenFile(file.name, file, layout.offset, layout.count, layout.dtype))
        self.corpus = Corpus(token_files, id_limit, copies)

    def file_fingerprints(self) -> dict[str, FileFingerprints]:
        """Return the hashes and ETags of whole files, where `contents` has only samples.

        The hashes of remote or large indexes are among them only once `index` has been read.
        """
        files = [shard.file for shard in self.corpus.files]
        indexes = [redact(location) for file in files if (location := index_location(file.location))]

        def hashes(names: list[str]) -> FileFingerprints:
            numbers = [number for number, name in enumerate(names) if name in self._digests]
            return FileFingerprints(numbers, [(names[number], self._digests[names[number]]) for number in numbers])

        found = {"shards": hashes([file.name for file in files]), "indexes": hashes(indexes)}
        found["etags"] = FileFingerprints.of_etags(files)
        return {kind: file_fingerprints for kind, file_fingerprints in found.items() if file_fingerprints.contents}

    def refuse_masks(self) -> None:
        """Raise if a mask beside the files takes the loss from any token. Often datatrove's take it from none."""
        files = [shard.file for shard in self.corpus.files]
        usual = filter(None, map(_companion_finder(files, usual_mask_location), files))
        others = masks_beside(files, [shard.count for shard in self.corpus.files])
        masks = list(dict.fromkeys([*usual, *others]))
        if sum(mask.size for mask in masks) <= _SCANNED_MASK_BYTES:
            masks = list(itertools.compress(masks, self._cache.memo.about(masks, "has a zero", _has_a_zero)))
        if masks:
            raise mask_error(masks[0])

    @property
    def key(self) -> str:
        indexes = self._indexes
        return content_key([self._digests[index.name] for index in indexes], self.corpus.edges.tolist())

    @functools.cached_property
    def index(self) -> Arrays | None:
        def buffers() -> Iterator[Arrays]:
            for index, shard, first in zip(self._indexes, self.corpus.files, self.corpus.edges):
                yield {"starts": document_starts(index, ShardLayout(shard.dtype, shard.offset, shard.count)) + first}

        return self._cache.derive("index", self.key, buffers) if self._has_index else None

    @functools.cached_property
    def _indexes(self) -> list[File]:
        """The index file of each shard. The first use adds their hashes to `_digests`."""
        files = [shard.file for shard in self.corpus.files] if self._has_index else []
        indexes = [storage.stat(str(index_location(file.location)), file.options) for file in files]
        self._digests |= zip((index.name for index in indexes), self._cache.memo.digests(indexes))
        return indexes

    def places(self, start: int, stop: int) -> list[Place]:
        """Return a place for each document in a range of tokens. With no index, return one for each file."""
        edges = self.corpus.edges
        starts = edges if self.index is None else self.index["starts"]
        places = []
        for number in range(int(starts.searchsorted(start, "right")) - 1, starts.searchsorted(stop)):
            token = max(start, int(starts[number]))
            shard = int(edges.searchsorted(token, "right")) - 1
            document = None if self.index is None else number - int(starts.searchsorted(edges[shard])) + 1
            places.append(Place(self.corpus.files[shard].name, document, token=token - int(edges[shard]) + 1))
        return places


def _companion_finder(files: Sequence[File], locate: Callable[[str], str | None]) -> Callable[[File], File | None]:
    """Return a function from a shard to the file that `locate` says may stand beside it.

    Each look at a server costs a request, so remote files of one extension are taken to be like the first of them.
    """

    def find(file: File) -> File | None:
        location = locate(file.location)
        return storage.stat(location, file.options) if location and storage.exists(location, file.options) else None

    @functools.cache
    def may_have_one(extension: str) -> bool:
        return find(next(file for file in files if file.name.endswith(extension))) is not None

    return lambda file: find(file) if not file.remote or may_have_one(os.path.splitext(file.name)[1]) else None


def _has_a_zero(file: File) -> bool:
    return any(0 in buffer for buffer in byte_buffers(file, ""))
