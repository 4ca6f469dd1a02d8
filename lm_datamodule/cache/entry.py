"""One cache entry: named arrays in `KEY.bin`, described by `KEY.json`."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.memory import map_file

Arrays = Mapping[str, Array]
_SPOOLED_BYTES = 8 << 20  # so much of each waiting array stays in memory


class Entry(Arrays):
    """The named arrays of one entry. It maps its file on first use, and pickles as a path."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path, self.manifest = path, manifest
        self._arrays: dict[str, Array] = {}
        self.is_held = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.path, self.manifest)

    def __getitem__(self, name: str) -> Array:
        if not self._arrays:
            size = self.manifest["bytes"]
            data = map_file(str(self.path), size) if size else np.empty(0, np.uint8)
            for key, layout in self.manifest["arrays"].items():
                self._arrays[key] = np.frombuffer(data.data, layout["dtype"], layout["count"], layout["offset"])
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        yield from self.manifest["arrays"]

    def __len__(self) -> int:
        return len(self.manifest["arrays"])

    def hold(self) -> None:
        """Map the file now, so that the entry can be read even after the file is removed."""
        for name in self:
            self[name]
        self.is_held = True

    def count(self, name: str) -> int:
        return int(self.manifest["arrays"][name]["count"]) if name in self.manifest["arrays"] else 0

    def load(self, name: str) -> Array:
        """Return a copy of one array. Unlike a map, it does not count against the system's limit on maps."""
        if self.is_held:
            return self[name]
        layout = self.manifest["arrays"][name]
        return np.fromfile(self.path, layout["dtype"], layout["count"], offset=layout["offset"])


class Writer:
    """Appends to named arrays in bounded memory. The first array goes straight to the file; the rest follow it."""

    def __init__(self, file: IO[bytes], folder: Path, cleanup: ExitStack, claim: Callable[[int], None]) -> None:
        """`claim` is told the bytes that wait in temporary files, before they are written."""
        self._claim = claim
        self._file, self._folder, self._cleanup = file, folder, cleanup
        self._digest = xxhash.xxh3_128()
        self._arrays: dict[str, dict[str, Any]] = {}
        self._waiting: dict[str, IO[bytes]] = {}
        """The temporary file of each array but the first."""

    def append(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            if name not in self._arrays:
                self._start_array(name, array.dtype.str)
            self._arrays[name]["count"] += len(array)
            array = np.ascontiguousarray(array, self._arrays[name]["dtype"])
            if name not in self._waiting:
                self.write(array.data)
                continue
            if self._waiting[name].tell() + array.nbytes > _SPOOLED_BYTES:
                self._claim(array.nbytes + sum(spool.tell() for spool in self._waiting.values()))
            self._waiting[name].write(array.data)

    def _start_array(self, name: str, dtype: str) -> None:
        if self._arrays:
            spool = tempfile.SpooledTemporaryFile(_SPOOLED_BYTES, dir=str(self._folder))  # noqa: SIM115
            self._waiting[name] = self._cleanup.enter_context(spool)
        self._arrays[name] = {"dtype": dtype, "count": 0, "offset": 0}

    def write(self, data: Any) -> None:
        self._digest.update(data)
        self._file.write(data)

    def finish(self) -> dict[str, Any]:
        """Write the waiting arrays, each at a multiple of 8 bytes. Return what the manifest needs to read them."""
        for name, spool in self._waiting.items():
            self.write(bytes(-self._file.tell() % 8))
            self._arrays[name]["offset"] = self._file.tell()
            spool.seek(0)
            shutil.copyfileobj(spool, self, 1 << 20)
            spool.close()
        return {"bytes": self._file.tell(), "checksum": self._digest.hexdigest(), "arrays": self._arrays}
