"""Where a stream's validation is read from: all of a small stream, or the starts of places spread over a large one."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.inputs import InputPart

SAMPLE_BYTES, PLACES = 64 << 20, 32
LEAST_BYTES = 64 << 10
"""A file counts as at least this large, which bounds the files that are opened."""
_PACKED = 3  # about how many bytes of text a compressed byte holds


def sample_chunks(inputs: Sequence[FileInput]) -> list[list[InputPart]]:
    """Return the chunks of the sample. They follow from the listing alone, and can be read side by side."""
    edges = edges_of(np.maximum([input.size * (_PACKED if input.compression else 1) for input in inputs], LEAST_BYTES))
    return _all_of(inputs, edges) if edges[-1] <= SAMPLE_BYTES else _spread_over(inputs, edges)


def _all_of(inputs: Sequence[FileInput], edges: Ints) -> list[list[InputPart]]:
    """Each part of a large file is a chunk. Small files that start in one place share a chunk."""
    chunks = []
    places = (edges[:-1] * PLACES // edges[-1]).tolist()
    for _, together in itertools.groupby(zip(inputs, places), lambda pair: (pair[1], pair[0].parts() > 1)):
        parts = [InputPart(input, index, input.parts()) for input, _ in together for index in range(input.parts())]
        chunks += [parts] if parts[0].count == 1 else [[part] for part in parts]
    return chunks


def _spread_over(inputs: Sequence[FileInput], edges: Ints) -> list[list[InputPart]]:
    """A file is as likely to have a place as it is large, and each place gives the same number of bytes."""
    chunks, each = [], SAMPLE_BYTES // PLACES
    offsets = (2 * np.arange(PLACES) + 1) * edges[-1] // (2 * PLACES)
    files = Counter((edges.searchsorted(offsets, "right") - 1).tolist())
    for (number, places), following in zip(files.items(), [*list(files)[1:], len(inputs)]):
        input = inputs[number]
        if number < (stop := min(following, int(edges.searchsorted(edges[number] + each, "right")) - 1)):
            chunks.append([InputPart(small) for small in inputs[number:stop]])
            continue
        # In plain text a chunk may be a document, so there a place must be where one starts.
        count = input.parts() if input.format == "text" else min(places, input.parts())
        parts = Counter(place * count // places for place in range(places))
        chunks += [[InputPart(input, index, count, limit=times * each)] for index, times in parts.items()]
    return chunks
