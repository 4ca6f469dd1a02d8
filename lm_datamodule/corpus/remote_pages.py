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
    """Reads shards in pages and keeps the latest, so rows that lie near each other cost one request in any order."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self._files = files
        # Pages are numbered through all files, with a gap after each file so that no request spans two.
        self._first_pages = edges_of([file.file.size // _PAGE_BYTES + 1 + _GAP_PAGES for file in files])
        self._pages: OrderedDict[int, bytes] = OrderedDict()

    def read(self, owners: Ints, offsets: Ints, sizes: Ints) -> tuple[Array, Ints]:
        """Return a buffer that holds these ranges of bytes of the files' tokens, and where in it each range starts."""
        pages_in_file, offsets_in_page = np.divmod(offsets, _PAGE_BYTES)
        first_pages = self._first_pages[owners] + pages_in_file
        page_counts = (offsets_in_page + sizes - 1) // _PAGE_BYTES + 1
        needed = np.unique(ragged(first_pages, page_counts))
        if missing := [page for page in needed.tolist() if page not in self._pages]:
            self._fetch(np.array(missing))
        for page in needed.tolist():
            self._pages.move_to_end(page)
        data = b"".join(self._pages[page].ljust(_PAGE_BYTES) for page in needed.tolist())
        while len(self._pages) > _KEPT_PAGES:
            self._pages.popitem(last=False)
        return np.frombuffer(data, np.uint8), needed.searchsorted(first_pages) * _PAGE_BYTES + offsets_in_page

    def _fetch(self, pages: Ints) -> None:
        after_gaps = np.flatnonzero(np.diff(pages) > _GAP_PAGES) + 1
        runs = [(int(run[0]), int(run[-1])) for run in np.split(pages, after_gaps)]
        fetched = remote.in_threads(self._request, runs)
        owners = np.unique(self._first_pages.searchsorted(pages, "right") - 1)
        remote.in_threads(storage.File.checked, [self._files[owner].file for owner in owners])
        for (first, _), data in zip(runs, fetched):
            for page, at in enumerate(range(0, len(data), _PAGE_BYTES), first):
                self._pages[page] = data[at : at + _PAGE_BYTES]

    def _request(self, run: tuple[int, int]) -> bytes:
        """Read the pages from the run's first to its last."""
        owner = int(self._first_pages.searchsorted(run[0], "right")) - 1
        shard = self._files[owner]
        first, last = (shard.offset + int(page - self._first_pages[owner]) * _PAGE_BYTES for page in run)
        return shard.file.read(first, last + _PAGE_BYTES)
