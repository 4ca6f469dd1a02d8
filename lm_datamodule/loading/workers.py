"""Jobs to blocks in worker processes."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lm_datamodule.errors import ConfigError, DataError
from lm_datamodule.loading.blocks import Job, gather
from lm_datamodule.memory import disk_reads
from lm_datamodule.rows.block import Block, Rows


class _Gatherer(Dataset[Any]):
    def __init__(self, rows: Rows) -> None:
        self._rows, self._is_cold = rows, True

    def __getitem__(self, job: Job) -> Any:
        reads = disk_reads()
        try:
            if self._is_cold:
                self._rows.read_soon(job.rows)
            block = gather(self._rows, job)
        except (ConfigError, DataError) as error:
            return error  # as a value, so that its message is not buried in the worker's traceback
        self._is_cold = disk_reads() != reads
        # Tensors travel through shared memory, and small arrays are quicker through the pipe.
        return {
            name: (torch.from_numpy(array.view(np.uint8)), array.dtype.str) if array.ndim == 2 else array
            for name, array in vars(block).items()
            if array is not None
        }


class _Jobs:
    """A sampler that is pointed at new jobs for each epoch, and remembers those that are under way."""

    def __init__(self) -> None:
        self.jobs: Iterator[Job] = iter(())
        self.sent: deque[Job] = deque()

    def __iter__(self) -> Iterator[Job]:
        self.sent.clear()
        for job in self.jobs:
            self.sent.append(job)
            yield job


def _unchanged(value: Any) -> Any:
    return value


class Workers:
    """Processes that stay from one epoch to the next, and end when this is closed or dropped."""

    def __init__(self, rows: Rows, count: int) -> None:
        self._jobs = _Jobs()
        self._loader = DataLoader(
            _Gatherer(rows),
            batch_size=None,
            sampler=self._jobs,
            num_workers=count,
            collate_fn=_unchanged,
            persistent_workers=True,
            generator=torch.Generator(),  # or iter() would draw from the global generator
        )

    def blocks(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Block]]:
        self._jobs.jobs = jobs
        for sent in self._loader:
            if isinstance(sent, Exception):
                raise sent
            arrays = {
                key: item[0].numpy().view(item[1]) if isinstance(item, tuple) else item for key, item in sent.items()
            }
            yield self._jobs.sent.popleft(), Block(**arrays)

    def close(self) -> None:
        if (iterator := self._loader._iterator) is not None:
            iterator._shutdown_workers()  # type: ignore[attr-defined]
