"""Requests to blocks in worker processes."""

import contextlib
import os
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lm_datamodule.base.after_fork import after_fork
from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.loading.blocks import BlockRequest, Gatherer
from lm_datamodule.rows.block import Block, Rows

BLOCKS_AHEAD = 2
_BUFFERS = BLOCKS_AHEAD + 1  # the blocks that a worker may have under way, and the one that is being handed out
_SHARED_MEMORY, _SPARE_BYTES = "/dev/shm", 32 << 20  # queues and NCCL need some of it too


class _Worker(Dataset[Any]):
    """Writes blocks into a few shared buffers in turn. A new buffer for each would cost more than the gathering."""

    def __init__(self, rows: Mapping[int, Rows]) -> None:
        self._gatherer = Gatherer(rows)
        self._buffers = deque(torch.empty(0, dtype=torch.uint8) for _ in range(_BUFFERS))

    def __getitem__(self, request: BlockRequest) -> Any:
        try:
            block = self._gatherer.block(request)
        except (ConfigError, DataError) as error:
            return error  # as a value, so that its message is not buried in the worker's traceback
        arrays = block.arrays()
        layout, size = _layout_of(arrays)
        self._buffers.rotate(-1)
        if len(self._buffers[-1]) < size:
            if (larger := _shared_buffer(size)) is None:
                return block  # through a pipe, which is slower
            self._buffers[-1] = larger
        buffer = self._buffers[-1]
        for name, view in _views(buffer, layout).items():
            view[...] = arrays[name]
        return buffer, layout


def _layout_of(arrays: Mapping[str, Array]) -> tuple[dict[str, Any], int]:
    """Return the shape, dtype and offset of each of the block's arrays in a buffer, and the buffer's size."""
    layout, size = {}, 0
    for name, array in arrays.items():
        layout[name] = array.shape, array.dtype.str, size
        size += (array.nbytes + 63) // 64 * 64  # each starts on a cache line
    return layout, size


def _shared_buffer(size: int) -> torch.Tensor | None:
    """Return a new buffer, or None where shared memory is short, as in a container's default 64 MB."""
    if not os.path.isdir(_SHARED_MEMORY) or shutil.disk_usage(_SHARED_MEMORY).free >= size + _SPARE_BYTES:
        with contextlib.suppress(RuntimeError):  # another worker may have been quicker
            return torch.empty(size, dtype=torch.uint8).share_memory_()  # type: ignore[no-any-return]
    return None


def _views(buffer: torch.Tensor, layout: dict[str, Any]) -> dict[str, Array]:
    return {name: np.ndarray(shape, dtype, buffer.numpy(), offset) for name, (shape, dtype, offset) in layout.items()}


class _Requests:
    """A sampler that is pointed at new requests for each epoch, and remembers those that are under way."""

    def __init__(self) -> None:
        self.requests: Iterator[BlockRequest] = iter(())
        self.sent: deque[BlockRequest] = deque()

    def __iter__(self) -> Iterator[BlockRequest]:
        self.sent.clear()
        for request in self.requests:
            self.sent.append(request)
            yield request


def _unchanged(value: Any) -> Any:
    return value


class Workers:
    """Processes that stay from one epoch to the next, and end when this is closed or dropped."""

    def __init__(self, rows: Mapping[int, Rows], count: int) -> None:
        after_fork(self, _inherited.add)
        self._requests = _Requests()
        self._mapped: deque[torch.Tensor] = deque(maxlen=count * _BUFFERS)  # torch maps a buffer once while it lives
        self._loader = DataLoader(
            _Worker(rows),
            batch_size=None,
            sampler=self._requests,
            num_workers=count,
            prefetch_factor=BLOCKS_AHEAD,
            collate_fn=_unchanged,
            persistent_workers=True,
            generator=torch.Generator(),  # or iter() would draw from the global generator
        )

    def blocks(self, requests: Iterator[BlockRequest]) -> Iterator[tuple[BlockRequest, Block]]:
        self._requests.requests = requests
        for sent in self._loader:
            if isinstance(sent, Exception):
                raise sent
            if not isinstance(sent, Block):
                buffer, layout = sent
                self._mapped.append(buffer)
                sent = Block.of(_views(buffer, layout))
            yield self._requests.sent.popleft(), sent
        if self._requests.sent:
            raise RuntimeError("The loader's workers were ended, by teardown(), in the middle of a loop over it.")

    def close(self) -> None:
        if (iterator := self._loader._iterator) is not None and not self.is_inherited:
            iterator._shutdown_workers()  # type: ignore[attr-defined]

    @property
    def is_inherited(self) -> bool:
        """Whether these are the workers of the process that this one was forked from."""
        return self in _inherited


# A forked child keeps these for good, since dropping them would end its parent's workers.
_inherited: set[Workers] = set()
