"""A stream's files as chunks, which are known from the listing alone. Checkpoints imply them."""

import uuid
from collections.abc import Sequence

import numpy as np

from lm_datamodule.base.arrays import edges_of
from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.storage import File
from lm_datamodule.reading import file_input
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.inputs import InputPart

_MANY_FILES = 1000
"""Past so many files, small ones share a chunk, and no chunk has more."""
_THIS_PROCESS = uuid.uuid4().hex


class StreamChunks:
    """A chunk is a range of one file's bytes, or several small files."""

    def __init__(self, inputs: Sequence[FileInput]) -> None:
        self.inputs = inputs = [input for input in inputs if input.size]
        self._file_lists = _small_files_together(inputs) if len(inputs) > _MANY_FILES else [[input] for input in inputs]
        counts = np.array([files[0].parts() for files in self._file_lists], np.int64)
        self._edges = edges_of(counts)
        totals = np.array([sum(input.size for input in files) for files in self._file_lists])
        self.sizes = (totals // counts).repeat(counts)
        """The stored bytes of each chunk."""

    def __getitem__(self, number: int) -> list[InputPart]:
        place = int(self._edges.searchsorted(number, "right")) - 1
        first, stop = self._edges[place : place + 2].tolist()
        return [InputPart(input, number - first, stop - first) for input in self._file_lists[place]]


def listed_key(file: File) -> str:
    """What stands in for the hash of its content. A file with no stamp to go by is encoded anew by each process."""
    return content_key(file.key, file.size, file.stamp or _THIS_PROCESS)


def _small_files_together(inputs: Sequence[FileInput]) -> list[list[FileInput]]:
    file_lists: list[list[FileInput]] = []
    room = 0
    for input in inputs:
        if input.size > room or len(file_lists[-1]) == _MANY_FILES:
            file_lists.append([])
            room = file_input.CHUNK_BYTES
        file_lists[-1].append(input)
        room -= input.size
    return file_lists
