"""Token files as one stream."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.base.errors import DataError
from lm_datamodule.base.memory import address_of, copy_pieces, gather, map_file, read_soon
from lm_datamodule.cache.copies import Copies
from lm_datamodule.corpus.pieces import Pieces, cut
from lm_datamodule.corpus.remote_pages import RemotePages
from lm_datamodule.corpus.token_file import TokenFile

MAX_IDS = 2**31
_MAX_MAPS = 25_000  # Linux allows a process 65,530
# Each 2 MiB of a map that is touched costs 4 KiB of page table until it is unmapped.
_LARGE_BYTES, _READS_PER_MAPPING = 64 << 30, 16_384


class Corpus:
    """Maps files as they are first read, and pickles as their paths."""

    def __init__(self, files: Sequence[TokenFile], id_limit: int | None = None, copies: Copies | None = None) -> None:
        """`id_limit` is the bound that ids are checked against as they are read. Cached tokens need none."""
        self.files = [file for file in files if file.count]
        self.edges = edges_of([file.count for file in self.files])
        self.size = int(self.edges[-1])
        self.remote = np.array([file.file.remote for file in self.files], bool)
        self._id_limit, self._copies = id_limit, copies if self.remote.any() else None
        self._dtypes = sorted({np.dtype(file.dtype) for file in self.files}, key=str) or [np.dtype(np.uint16)]
        self._kinds = np.array([self._dtypes.index(np.dtype(file.dtype)) for file in self.files], np.int64)
        self._itemsizes = np.array([dtype.itemsize for dtype in self._dtypes])[self._kinds]
        common = np.result_type(*self._dtypes)
        self.dtype = common if common.kind in "iu" else np.dtype(np.int64)
        self._is_large = sum(file.file.size for file in self.files) > _LARGE_BYTES
        self._pages = RemotePages(self.files)
        self._lock = threading.Lock()  # each loader reads on a thread of its own
        self._unmap()

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.files, self._id_limit, self._copies)

    def read(self, pieces: Pieces, shape: tuple[int, int], fill: int | None = None, fetch: int = 0) -> Array:
        """A block with the pieces in it and `fill` elsewhere. With no `fill`, piece i starts row i and rows are full.

        Remote shards that hold one of the first `fetch` pieces are downloaded whole; others are read by range.
        """
        owners, pieces = cut(pieces, self.edges)
        with self._lock:
            addresses, _alive = self._addresses(owners, pieces, fetch)
        _, lengths, targets = pieces
        rows, width = shape
        if fill is None and self._dtypes == [self.dtype] and lengths.max() == width:
            if len(lengths) == rows:
                block = gather(addresses, width, self.dtype)
            else:  # a row in several pieces is first filled from a whole row, then overwritten
                whole = lengths == width
                block = gather(np.where(whole[:rows], addresses[:rows], addresses[whole.argmax()]), width, self.dtype)
                copy_pieces(block.reshape(-1), targets[~whole], addresses[~whole], lengths[~whole], self.dtype)
        else:
            block = np.full(shape, fill or 0, np.promote_types(self.dtype, np.min_scalar_type(fill or 0)))
            for kind, dtype in enumerate(self._dtypes):
                here = self._kinds[owners] == kind if len(self._dtypes) > 1 else slice(None)
                copy_pieces(block.reshape(-1), targets[here], addresses[here], lengths[here], dtype)
        if self._id_limit is not None:
            self._check_ids(block, owners, pieces, self._id_limit)
        return block

    def read_soon(self, pieces: Pieces) -> None:
        """Start the disk reads that these pieces will need."""
        owners, pieces = cut(pieces, self.edges)
        with self._lock:
            self._map(owners)
            bases, sizes = self._bases[owners], self._itemsizes[owners]
        addresses = bases + (pieces.starts - self.edges[owners]) * sizes
        read_soon(addresses[bases != 0], (pieces.lengths * sizes)[bases != 0])

    def want(self, positions: Ints) -> None:
        """Start to download the remote shards that hold these positions."""
        if self._copies is not None:
            owners = self.edges.searchsorted(positions, "right") - 1
            self._copies.want(self.files[owner].file for owner in owners[self.remote[owners]].tolist())

    def _unmap(self) -> None:
        self._maps: dict[int, Array] = {}
        self._bases = np.zeros(len(self.files), np.int64)
        self._reads = 0

    def _map(self, owners: Ints) -> None:
        if len(self._maps) < len(self.files):
            for owner in np.unique(owners[(self._bases[owners] == 0) & ~self.remote[owners]]).tolist():
                file = self.files[owner].file
                self._hold(owner, map_file(file.location, file.size, random=True))

    def _hold(self, owner: int, data: Array) -> None:
        self._maps[owner] = data
        self._bases[owner] = address_of(data) + self.files[owner].offset

    def _addresses(self, owners: Ints, pieces: Pieces, fetch: int) -> tuple[Ints, list[Any]]:
        """Where each piece is in memory, and the objects that must live for as long as those addresses are used."""
        if len(self._maps) > _MAX_MAPS or (self._is_large and self._reads > _READS_PER_MAPPING):
            self._unmap()
        self._reads += len(owners)
        self._map(owners)
        unmapped = self._map_copies(self._copies, owners, fetch) if self._copies is not None else []
        offsets = (pieces.starts - self.edges[owners]) * self._itemsizes[owners]
        addresses = self._bases[owners] + offsets
        alive: list[Any] = [self._maps]
        if unmapped:
            here = np.isin(owners, unmapped)
            sizes = pieces.lengths * self._itemsizes[owners]
            buffer, places = self._pages.read(owners[here], offsets[here], sizes[here])
            alive.append(buffer)
            addresses[here] = address_of(buffer) + places
        return addresses, alive

    def _map_copies(self, copies: Copies, owners: Ints, fetch: int) -> list[int]:
        """Map the copies that this read uses, and return the remote shards that have none."""
        used = np.unique(owners[self.remote[owners]]).tolist()
        needed = set(np.unique(owners[:fetch]).tolist()) & set(used)
        if copies.limit is not None:  # an evicted copy takes up the disk for as long as it is mapped
            unused = [owner for owner in self._maps if self.remote[owner] and owner not in used]
            # A new dict, since a read on another thread may be keeping the old one alive.
            self._maps = {owner: data for owner, data in self._maps.items() if owner not in unused}
            self._bases[unused] = 0
        missing = [owner for owner in used if owner not in self._maps]
        for i, owner in enumerate(missing):
            if owner in needed:
                copies.want(self.files[later].file for later in missing[i : i + 16] if later in needed)
            if (data := copies.map(self.files[owner].file, owner in needed)) is not None:
                self._hold(owner, data)
        return [owner for owner in missing if owner not in self._maps]

    def _check_ids(self, block: Array, owners: Ints, pieces: Pieces, limit: int) -> None:
        kind = np.iinfo(block.dtype)
        if (kind.max < limit or block.max() < limit) and (kind.min == 0 or block.min() >= 0):
            return
        values = block.reshape(-1)
        at = int(np.flatnonzero((values < 0) | (values >= limit))[0])
        piece = np.flatnonzero((pieces.targets <= at) & (at < pieces.targets + pieces.lengths))[0]
        token = pieces.starts[piece] + at - pieces.targets[piece] - self.edges[owners[piece]]
        raise DataError(
            f"{self.files[owners[piece]].name}, token {token + 1:,}: id {values[at]} is outside the vocabulary "
            f"(0 to {limit - 1:,}). Check dtype and vocab_size, and which tokenizer wrote the file."
        )
