"""Counts the lines that a range of tokens spans, which tells where in a long text a row is."""

import numpy as np

from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.encoding.encoder import PlainTextEncoder

_COUNTED_TOKENS = 1 << 20


class LineEnds:
    """Counts line ends in a corpus. It caches its counts, since the rows of a step are often in one text."""

    def __init__(self, corpus: Corpus, encoder: PlainTextEncoder) -> None:
        self._corpus, self._encoder = corpus, encoder
        self._by_id: dict[int, int] = {}
        self._by_range: dict[tuple[int, int], int] = {}

    def between(self, start: int, stop: int) -> int:
        spans = [(low, min(low + _COUNTED_TOKENS, stop)) for low in range(start, stop, _COUNTED_TOKENS)]
        self._by_range |= {span: self._count(*span) for span in spans if span not in self._by_range}
        return sum(self._by_range[span] for span in spans)

    def _count(self, start: int, stop: int) -> int:
        unique = np.unique_counts(self._corpus.read_range(start, stop))
        ids, counts = unique.values.tolist(), unique.counts.tolist()
        self._by_id |= {id: self._encoder.decode([id]).count("\n") for id in ids if id not in self._by_id}
        return sum(count * self._by_id[id] for id, count in zip(ids, counts))
