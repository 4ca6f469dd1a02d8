"""The one owner of a corpus's mapped files. Addresses into them never leave this module."""

import os
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm_datamodule.base import memory
from lm_datamodule.base.after_fork import after_fork
from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.base.errors import DataError
from lm_datamodule.cache.copies import Copies
from lm_datamodule.corpus.pieces import Pieces
from lm_datamodule.corpus.remote_pages import RemotePages
from lm_datamodule.corpus.token_file import TokenFile

_MAX_MAPS = 25_000  # Linux allows a process 65,530
# Each 2 MiB of a map that is touched costs 4 KiB of page table until it is unmapped.
_LARGE_BYTES, _READS_PER_MAPPING = 64 << 30, 16_384
# Files are checked before and after a read, but only so often that the checks take this share of the time.
# A read from only a few files always checks them first.
_ALWAYS_CHECKED_FILES, _CHECKING_SHARE = 32, 0.02
_WANTED_AHEAD = 16  # while one download is waited for, so many of the next files may start theirs


class _Maps(NamedTuple):
    """The files that are mapped. None is ever removed, so a read that holds this object can trust its addresses."""

    arrays: dict[int, Array]
    addresses: Ints
    """The address of each file's first token, or 0 where the file is not mapped."""

    def add(self, number: int, data: Array, offset: int) -> None:
        self.arrays[number] = data  # first, so that an interrupt leaves no address without its map
        self.addresses[number] = memory.address_of(data) + offset

    def without(self, numbers: list[int]) -> "_Maps":
        kept = _Maps(dict(self.arrays), self.addresses.copy())
        for number in numbers:
            del kept.arrays[number]
            kept.addresses[number] = 0
        return kept


class MappedFiles:
    """Copies tokens out of files, which it maps as they are first read. Any thread or forked process may call it.

    `owners` says which file each piece is in, and the pieces' starts count from that file's first token.
    """

    def __init__(self, files: Sequence[TokenFile], copies: Copies | None) -> None:
        self._files, self._copies = files, copies
        self._counts = np.array([file.count for file in files], np.int64)
        self._is_remote = np.array([file.file.remote for file in files], bool)
        self._dtypes = sorted({np.dtype(file.dtype) for file in files}, key=str) or [np.dtype(np.uint16)]
        self._dtype_numbers = np.array([self._dtypes.index(np.dtype(file.dtype)) for file in files], np.int64)
        self._itemsizes = np.array([dtype.itemsize for dtype in self._dtypes])[self._dtype_numbers]
        common = np.result_type(*self._dtypes)
        self.dtype = common if common.kind in "iu" else np.dtype(np.int64)
        self._is_large = sum(file.file.size for file in files) > _LARGE_BYTES
        self._pages = RemotePages(files)
        self._on_disk = [file.file for file in files]
        """The file behind each map: a local file itself, or the copy of a remote one."""
        self._next_check = np.zeros(len(files))
        self._unmap()
        self._lock = threading.Lock()  # each loader reads on a thread of its own
        after_fork(self, MappedFiles._replace_lock)

    def read(
        self, owners: Ints, pieces: Pieces, shape: tuple[int, int], fill: int | None, pieces_to_download: int
    ) -> Array:
        """See `Corpus.read`."""
        self._check_bounds(owners, pieces)
        used = np.flatnonzero(np.bincount(owners))
        itemsizes = self._itemsizes[owners]
        offsets = pieces.starts * itemsizes
        with self._lock:
            self._unmap_if_many(len(owners))
            due = used[self._next_check[used] <= time.monotonic()]
            self._check_unchanged(used if len(used) <= _ALWAYS_CHECKED_FILES else due)
            self._map_local(used)
            if self._copies is not None:
                self._map_copies(self._copies, used, owners[:pieces_to_download])
            maps = self._maps  # this and `pages` keep the memory alive until the copy is made
            addresses = maps.addresses[owners] + offsets
            if not maps.addresses[used].all():
                is_unmapped, sizes = maps.addresses[owners] == 0, pieces.lengths * itemsizes
                pages, places = self._pages.read(owners[is_unmapped], offsets[is_unmapped], sizes[is_unmapped])
                addresses[is_unmapped] = memory.address_of(pages) + places
        block = self._copy(addresses, owners, pieces, shape, fill)
        if len(due):
            self._check_after_read(due, len(used))
        return block

    def read_soon(self, owners: Ints, pieces: Pieces) -> None:
        """Start the disk reads that these pieces will need. This is only advice, which cannot fault."""
        with self._lock:
            self._map_local(np.unique(owners))
            file_addresses, itemsizes = self._maps.addresses[owners], self._itemsizes[owners]
        addresses, sizes = file_addresses + pieces.starts * itemsizes, pieces.lengths * itemsizes
        is_mapped = file_addresses != 0
        memory.read_soon(addresses[is_mapped], sizes[is_mapped])

    def _replace_lock(self) -> None:
        """A fork may catch another thread holding the lock. The maps stay, as they are valid at every line."""
        self._lock = threading.Lock()

    def _unmap(self) -> None:
        self._maps, self._reads = _Maps({}, np.zeros(len(self._files), np.int64)), 0

    def _check_bounds(self, owners: Ints, pieces: Pieces) -> None:
        starts, lengths, _ = pieces
        if starts.min() < 0 or lengths.min() < 1 or (starts + lengths > self._counts[owners]).any():
            raise IndexError("A range of tokens lies outside its file.")

    def _check_unchanged(self, used: Ints) -> None:
        """Raise if a mapped local file has changed, and unmap a copy that has, so that it is to_download again.

        A map shows what is written to its file, and reading past a file's new end kills the process.
        """
        for number in used[self._maps.addresses[used] != 0].tolist():
            try:
                if self._files[number].held is None:
                    self._on_disk[number] = self._on_disk[number].checked()
            except DataError:
                if not self._is_remote[number]:
                    raise
                if os.path.exists(self._on_disk[number].location):  # an evicted copy stays valid while it is mapped
                    self._maps = self._maps.without([number])

    def _check_after_read(self, due: Ints, files_read: int) -> None:
        """Check the files that are due, and put off their next check by a time that follows from this one's cost."""
        with self._lock:
            started = time.monotonic()
            self._check_unchanged(due)
            seconds_per_file = 2 * (time.monotonic() - started) / len(due)  # before the read, and after it
            self._next_check[due] = started + seconds_per_file * files_read / _CHECKING_SHARE

    def _unmap_if_many(self, reads: int) -> None:
        if len(self._maps.arrays) > _MAX_MAPS or (self._is_large and self._reads > _READS_PER_MAPPING):
            self._unmap()
        self._reads += reads

    def _map_local(self, used: Ints) -> None:
        for number in used[(self._maps.addresses[used] == 0) & ~self._is_remote[used]].tolist():
            if (data := self._files[number].held) is None:
                file = self._on_disk[number]
                data = memory.map_file(file.location, file.size, random=True)
                self._on_disk[number] = file.checked()
            self._maps.add(number, data, self._files[number].offset)

    def _map_copies(self, copies: Copies, used: Ints, to_download: Ints) -> None:
        """Map the copies that exist of the `used` files. Wait for the downloads of the files in `to_download`."""
        remote, needed = used[self._is_remote[used]].tolist(), set(to_download.tolist())
        if copies.limit is not None:  # an evicted copy takes up the disk for as long as it is mapped
            unused = [number for number in self._maps.arrays.keys() - remote if self._is_remote[number]]
            self._maps = self._maps.without(unused)
        missing = [number for number in remote if not self._maps.addresses[number]]
        for i, number in enumerate(missing):
            if number in needed:
                copies.want(self._files[later].file for later in missing[i : i + _WANTED_AHEAD] if later in needed)
            if (found := copies.map(self._files[number].file, number in needed)) is not None:
                self._on_disk[number], data = found
                self._maps.add(number, data, self._files[number].offset)

    def _copy(self, addresses: Ints, owners: Ints, pieces: Pieces, shape: tuple[int, int], fill: int | None) -> Array:
        if fill is None and self._dtypes == [self.dtype] and pieces.lengths.max() == shape[1]:
            return self._copy_full_rows(addresses, pieces, shape)
        block = np.full(shape, fill or 0, np.promote_types(self.dtype, np.min_scalar_type(fill or 0)))
        _, lengths, destinations = pieces
        for number, dtype in enumerate(self._dtypes):
            here = self._dtype_numbers[owners] == number if len(self._dtypes) > 1 else slice(None)
            memory.copy_pieces(block.reshape(-1), destinations[here], addresses[here], lengths[here], dtype)
        return block

    def _copy_full_rows(self, addresses: Ints, pieces: Pieces, shape: tuple[int, int]) -> Array:
        """Gather all rows with one index, which loads windows up to 1.7 times as fast as copying pieces does.

        A row that is in several pieces is first filled from some whole row, and then overwritten.
        """
        rows, width = shape
        is_whole = pieces.lengths == width
        some_whole_row = addresses[is_whole.argmax()]
        block = memory.gather(np.where(is_whole[:rows], addresses[:rows], some_whole_row), width, self.dtype)
        rest = np.flatnonzero(~is_whole)
        flat = block.reshape(-1)
        memory.copy_pieces(flat, pieces.destinations[rest], addresses[rest], pieces.lengths[rest], self.dtype)
        return block
