"""A chat that became several examples, for `inspect`. Those lie in different rows, so no row shows it."""

import itertools
from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.base.errors import printable
from lm_datamodule.reports.summary import near
from lm_datamodule.reports.text_runs import Kind, decoded_runs
from lm_datamodule.sources.open_data import OpenData

Shown = tuple[str, list[tuple[Kind, str]]]
"""A heading, and the text under it."""


def divided_chats(data: OpenData) -> Iterator[Shown]:
    """Each example of each source's first such chat, before any is cut to fit a row."""
    for name, member in data.members.items():
        collection, index = member.train.collection, member.train.collection.index
        if index is None or "opens_row" not in index or data.source.is_paired:
            continue
        documents = _first_divided_chat(index["opens_row"], member.train.documents(index))
        edges = np.append(index["starts"], collection.corpus.size)
        span_edges = edges_of(index["span_counts"])
        for number, document in enumerate(documents, 1):
            start, stop = edges[document : document + 2].tolist()
            spans = slice(*span_edges[document : document + 2])
            cuts = np.stack([index["span_starts"][spans], index["span_stops"][spans]], 1).ravel()
            kinds: Iterator[Kind] = itertools.cycle(("masked", "loss"))
            pieces = zip(kinds, np.split(collection.corpus.read_range(start, stop), cuts))
            runs = [
                run
                for kind, ids in pieces
                if len(ids)
                for run in decoded_runs(kind, ids.tolist(), data.vocabulary.codec)
            ]
            place = near(str(collection.places(start, stop)[0]))
            yield printable(f"{name}, example {number} of {len(documents)} of one chat: {place}"), runs


def _first_divided_chat(opens_row: Array, documents: Ints) -> range:
    """The numbers of its examples. Empty if none of `documents` is of such a chat."""
    if not len(later := documents[~opens_row[documents]]):
        return range(0)
    second = int(later[0])
    return range(second - 1, second + int(np.append(opens_row[second:], True).argmax()))
