"""A split's tokens: spans of a corpus, joined."""

from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.pieces import Pieces, cut


def spans_of(starts: Ints | list[int], stops: Ints | list[int]) -> dict[str, Ints]:
    """Return the spans of these ranges of a corpus, without the empty ones.

    Span i starts at `starts[i]` in the corpus, and at `edges[i]` in the split.
    """
    lengths = np.subtract(stops, starts, dtype=np.int64)
    return {"starts": np.asarray(starts, np.int64)[lengths > 0], "edges": edges_of(lengths[lengths > 0])}


@dataclass(frozen=True)
class SplitTokens:
    """The tokens of one split, numbered from 0 as if the corpus held no others. See `spans_of` for `spans`."""

    corpus: Corpus
    spans: Arrays

    @property
    def size(self) -> int:
        return int(self.spans["edges"][-1])

    def pieces(self, starts: Ints, lengths: Ints, width: int) -> Pieces:
        """Return where in the corpus these runs of the split are, for a block that has one run in each row."""
        edges = self.spans["edges"]
        row_starts = np.arange(len(starts)) * width
        spans, pieces = cut(Pieces(starts, lengths, row_starts), edges)
        offsets_in_span = pieces.starts - edges[spans]
        return pieces._replace(starts=self.spans["starts"][spans] + offsets_in_span)

    def read(self, start: int, stop: int) -> Array:
        pieces = self.pieces(np.array([start]), np.array([stop - start]), stop - start)
        return self.corpus.read(pieces, (1, stop - start), fill=0)[0]  # type: ignore[no-any-return]

    def before(self, positions: Ints) -> Ints:
        """Return how many of the split's tokens come before each of these positions in the corpus."""
        starts, edges = self.spans["starts"], self.spans["edges"]
        if not len(starts):
            return np.zeros_like(positions)
        spans = np.maximum(0, starts.searchsorted(positions, "right") - 1)
        counts: Ints = np.clip(edges[spans] + positions - starts[spans], edges[spans], edges[spans + 1])
        return counts

    def without(self, edges: Ints) -> "SplitTokens":
        """Leave out every second range between these edges of the corpus, from the second on."""
        starts = self.spans["starts"]
        ranges, pieces = cut(Pieces(starts, np.diff(self.spans["edges"]), starts), edges)
        kept = np.flatnonzero(ranges % 2 == 0)
        kept = kept[pieces.starts[kept].argsort()]
        return SplitTokens(self.corpus, spans_of(pieces.starts[kept], (pieces.starts + pieces.lengths)[kept]))

    def documents(self, starts: Ints) -> tuple[Ints, Ints]:
        """Return the first document that each span touches, and how many it does. The documents begin at `starts`."""
        span_stops = self.spans["starts"] + np.diff(self.spans["edges"])
        firsts = starts.searchsorted(self.spans["starts"], "right") - 1
        return firsts, starts.searchsorted(span_stops) - firsts
