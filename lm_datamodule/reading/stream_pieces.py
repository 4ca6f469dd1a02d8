"""A stream's files as pieces, which are known from the listing alone. Checkpoints imply them."""

import uuid
from collections.abc import Sequence

import numpy as np

from lm_datamodule.base.arrays import edges_of
from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.storage import File
from lm_datamodule.reading import file_input
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.inputs import Part

_MANY_FILES = 1000
"""Past so many files, small ones share a piece, and no piece has more."""
_THIS_PROCESS = uuid.uuid4().hex


class StreamPieces:
    """A piece is a range of one file's bytes, or several small files. Each is one job of encoding."""

    def __init__(self, inputs: Sequence[FileInput]) -> None:
        self.inputs = inputs = [input for input in inputs if input.size]
        self._bundles = _bundled(inputs) if len(inputs) > _MANY_FILES else [[input] for input in inputs]
        counts = np.array([bundle[0].parts() for bundle in self._bundles], np.int64)
        self._edges = edges_of(counts)
        self.sizes = (np.array([sum(input.size for input in bundle) for bundle in self._bundles]) // counts).repeat(
            counts
        )
        """The stored bytes of each."""

    def job(self, piece: int) -> list[Part]:
        number = int(self._edges.searchsorted(piece, "right")) - 1
        first, stop = self._edges[number : number + 2].tolist()
        return [Part(input, piece - first, stop - first) for input in self._bundles[number]]


def listed_key(file: File) -> str:
    """What stands in for the hash of its content. A file with no stamp to go by is encoded anew by each process."""
    return content_key(file.key, file.size, file.stamp or _THIS_PROCESS)


def _bundled(inputs: Sequence[FileInput]) -> list[list[FileInput]]:
    bundles: list[list[FileInput]] = []
    room = 0
    for input in inputs:
        if input.size > room or len(bundles[-1]) == _MANY_FILES:
            bundles.append([])
            room = file_input.PIECE_BYTES
        bundles[-1].append(input)
        room -= input.size
    return bundles
