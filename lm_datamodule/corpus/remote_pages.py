"""Parts of remote shards that have no local copy, read by range and kept in memory."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from lm_datamodule.base import remote, storage
from lm_datamodule.base.arrays import Array, Ints, edges_of, ragged
from lm_datamodule.corpus.token_file import TokenFile

_PAGE_BYTES, _KEPT_PAGES = 1 << 16, 1024
_GAP_PAGES = 4  # missing pages that are this close share a request


class RemotePages:
    """The pages that were used last stay, so rows that lie near each other cost one request in any order."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self._files = files
        # Pages are numbered through all files, with a gap after each file so that no request spans two.
        self._first_pages = edges_of([file.file.size // _PAGE_BYTES + 1 + _GAP_PAGES for file in files])
        self._pages: OrderedDict[int, bytes] = OrderedDict()

    def read(self, owners: Ints, offsets: Ints, sizes: Ints) -> tuple[Array, Ints]:
        """A buffer that holds these ranges of bytes of the files' tokens, and where in it each range starts."""
        firsts = self._first_pages[owners] + offsets // _PAGE_BYTES
        needed = np.unique(ragged(firsts, (offsets % _PAGE_BYTES + sizes - 1) // _PAGE_BYTES + 1))
        self._fetch(np.array([page for page in needed.tolist() if page not in self._pages], np.int64))
        for page in needed.tolist():
            self._pages.move_to_end(page)
        data = b"".join(self._pages[page].ljust(_PAGE_BYTES) for page in needed.tolist())
        while len(self._pages) > _KEPT_PAGES:
            self._pages.popitem(last=False)
        return np.frombuffer(data, np.uint8), needed.searchsorted(firsts) * _PAGE_BYTES + offsets % _PAGE_BYTES

    def _fetch(self, pages: Ints) -> None:
        if not len(pages):
            return
        runs = [(int(run[0]), int(run[-1])) for run in np.split(pages, np.flatnonzero(np.diff(pages) > _GAP_PAGES) + 1)]
        fetched = remote.in_threads(self._request, runs)
        owners = np.unique(self._first_pages.searchsorted(pages, "right") - 1)
        remote.in_threads(storage.File.checked, [self._files[owner].file for owner in owners])
        for (first, _), data in zip(runs, fetched):
            for page, at in enumerate(range(0, len(data), _PAGE_BYTES), first):
                self._pages[page] = data[at : at + _PAGE_BYTES]

    def _request(self, run: tuple[int, int]) -> bytes:
        owner = int(self._first_pages.searchsorted(run[0], "right")) - 1
        shard = self._files[owner]
        first, last = (shard.offset + int(page - self._first_pages[owner]) * _PAGE_BYTES for page in run)
        return shard.file.read(first, last + _PAGE_BYTES)
