"""A chat that became several examples, for `inspect`. Those lie in different rows, so no row shows it."""

import itertools
from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.errors import printable
from lm_datamodule.corpus.pieces import Pieces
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
        opens, documents = index["opens_row"], member.train.documents(index)
        for second in documents[~opens[documents]][:1].tolist():
            count = 1 + int(np.append(opens[second:], True).argmax())
            edges = np.append(index["starts"], collection.corpus.size)[second - 1 : second + count].tolist()
            span = int(index["span_counts"][: second - 1].sum())
            for number, (start, stop) in enumerate(itertools.pairwise(edges)):
                whole = Pieces(np.array([start]), np.array([stop - start]), np.array([0]))
                ids = collection.corpus.read(whole, (1, stop - start), None)[0]
                own = slice(span, span := span + int(index["span_counts"][second - 1 + number]))
                cuts = np.stack([index["span_starts"][own], index["span_stops"][own]], 1).ravel()
                kinds: Iterator[Kind] = itertools.cycle(("masked", "loss"))
                pieces = ((kind, piece.tolist()) for kind, piece in zip(kinds, np.split(ids, cuts)) if len(piece))
                runs = [run for kind, piece in pieces for run in decoded_runs(kind, piece, data.vocabulary.codec)]
                place = near(str(collection.places(start, stop)[0]))
                yield printable(f"{name}, example {number + 1} of {count} of one chat: {place}"), runs
