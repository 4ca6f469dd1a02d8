"""Counts the lines that a range of tokens spans, which tells where in a long text a row is."""

import numpy as np

from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.encoding.encoder import PlainTextEncoder

_CHUNK_TOKENS = 1 << 20


class LineEnds:
    """Counts line ends in a corpus. It caches its counts, since the rows of a step are often in one text."""

    def __init__(self, corpus: Corpus, encoder: PlainTextEncoder) -> None:
        self._corpus, self._encoder = corpus, encoder
        self._by_id: dict[int, int] = {}
        self._by_chunk: dict[tuple[int, int], int] = {}

    def between(self, start: int, stop: int) -> int:
        chunks = [(low, min(low + _CHUNK_TOKENS, stop)) for low in range(start, stop, _CHUNK_TOKENS)]
        self._by_chunk |= {chunk: self._count(*chunk) for chunk in chunks if chunk not in self._by_chunk}
        return sum(self._by_chunk[chunk] for chunk in chunks)

    def _count(self, start: int, stop: int) -> int:
        unique = np.unique_counts(self._corpus.read_range(start, stop))
        ids, counts = unique.values.tolist(), unique.counts.tolist()
        self._by_id |= {id: self._encoder.decode([id]).count("\n") for id in ids if id not in self._by_id}
        return sum(count * self._by_id[id] for id, count in zip(ids, counts))
