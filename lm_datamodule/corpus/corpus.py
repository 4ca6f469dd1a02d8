"""Token files as one run of tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.base.errors import DataError
from lm_datamodule.cache.copies import Copies
from lm_datamodule.corpus.mapped_files import MappedFiles
from lm_datamodule.corpus.pieces import Pieces, cut
from lm_datamodule.corpus.token_file import TokenFile

MAX_IDS = 2**31


class Corpus:
    """The tokens of these files, one file after the other. It pickles as their paths."""

    def __init__(self, files: Sequence[TokenFile], id_limit: int, copies: Copies | None = None) -> None:
        """Ids are checked against `id_limit` as they are read."""
        self.files = [file for file in files if file.count]
        self.edges = edges_of([file.count for file in self.files])
        self.size = int(self.edges[-1])
        self.remote = np.array([file.file.remote for file in self.files], bool)
        self.id_limit, self._copies = id_limit, copies if self.remote.any() else None
        self._mapped = MappedFiles(self.files, self._copies)
        self.dtype = self._mapped.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.files, self.id_limit, self._copies)

    def read(
        self, pieces: Pieces, shape: tuple[int, int], fill: int | None = None, pieces_to_download: int = 0
    ) -> Array:
        """Return a block with the pieces in it and `fill` elsewhere.

        With no `fill`, piece i must start row i, and the rows must be full. The remote shards of the first
        `pieces_to_download` pieces are downloaded whole. Others are read by range.
        """
        owners, pieces = self._cut_by_file(pieces)
        block = self._mapped.read(owners, pieces, shape, fill, pieces_to_download)
        self._check_ids(block, owners, pieces)
        return block

    def read_range(self, start: int, stop: int) -> Array:
        whole = Pieces(np.array([start]), np.array([stop - start]), np.array([0]))
        return self.read(whole, (1, stop - start), fill=0)[0]  # type: ignore[no-any-return]

    def read_soon(self, pieces: Pieces) -> None:
        """Start the disk reads that these pieces will need."""
        self._mapped.read_soon(*self._cut_by_file(pieces))

    def start_downloads(self, tokens: Ints) -> None:
        """Start to download the remote shards that hold these tokens."""
        if self._copies is not None:
            owners = self.edges.searchsorted(tokens, "right") - 1
            self._copies.want(self.files[owner].file for owner in owners[self.remote[owners]].tolist())

    def _cut_by_file(self, pieces: Pieces) -> tuple[Ints, Pieces]:
        """Cut the pieces at the files' edges. Return each result's file, and the results with starts in that file."""
        owners, pieces = cut(pieces, self.edges)
        return owners, pieces._replace(starts=pieces.starts - self.edges[owners])

    def _check_ids(self, block: Array, owners: Ints, pieces: Pieces) -> None:
        possible, limit = np.iinfo(block.dtype), self.id_limit
        has_large_id = possible.max >= limit and block.max() >= limit
        has_negative_id = possible.min < 0 and block.min() < 0
        if not has_large_id and not has_negative_id:
            return
        ids = block.reshape(-1)
        at = int(np.flatnonzero((ids < 0) | (ids >= limit))[0])
        into_piece = at - pieces.destinations
        piece = np.flatnonzero((into_piece >= 0) & (into_piece < pieces.lengths))[0]
        file, token = self.files[owners[piece]], pieces.starts[piece] + into_piece[piece]
        fix = "Check dtype and vocab_size, and which tokenizer wrote the file."
        if file.cache_key is not None:
            fix = f"Its cache entry is damaged: run lm-datamodule cache --remove {file.cache_key[:12]}"
        raise DataError(
            f"{file.name}, token {token + 1:,}: id {ids[at]} is outside the vocabulary (0 to {limit - 1:,}). {fix}"
        )
