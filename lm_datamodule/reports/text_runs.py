"""Tokens as text to show, in runs that each have loss or have none."""

import itertools
from collections.abc import Iterator
from typing import Literal

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.base.errors import printable
from lm_datamodule.encoding.tokenizer import Tokenizer
from lm_datamodule.reports.summary import near
from lm_datamodule.rows.block import IGNORE, Block
from lm_datamodule.sources.open_data import OpenData
from lm_datamodule.sources.vocabulary import Codec

Kind = Literal["loss", "masked", "boundary", "padding", "remark"]
Shown = tuple[str, list[tuple[Kind, str]]]
"""A heading, and the text under it."""


def runs_of_line(block: Block, line: int, codec: Codec | None) -> list[tuple[Kind, str]]:
    """Return one line of a block as text, with its documents' boundaries and its padding."""
    inputs, targets = block.tokens[line, :-1].tolist(), block.writable_targets()[line].tolist()
    length = len(inputs) if block.lengths is None else int(block.lengths[line])
    starts, depths = [0], [0]
    if "document_ids" in block.named:
        starts = np.unique(block.named["document_ids"][line, :length], return_index=True)[1].tolist()
        depths = block.named["position_ids"][line, starts].tolist()
    runs: list[tuple[Kind, str]] = []
    for start, stop, depth in zip(starts, [*starts[1:], length], depths):
        # Each input is shown as the target that it is of the position before it. The last target follows them.
        tokens = [(False, inputs[start]), *((targets[i - 1] != IGNORE, inputs[i]) for i in range(start + 1, stop))]
        if targets[stop - 1] != IGNORE:
            tokens.append((True, targets[stop - 1]))
        if start:
            runs.append(("boundary", ""))
        if depth:
            runs.append(("remark", f"after {depth:,} shared tokens"))
        for is_target, group in itertools.groupby(tokens, lambda token: token[0]):
            runs += _decoded_runs("loss" if is_target else "masked", [token for _, token in group], codec)
    if length < len(inputs):
        runs.append(("padding", f"{len(inputs) - length} padding"))
    return runs


def _decoded_runs(kind: Kind, ids: list[int], codec: Codec | None) -> Iterator[tuple[Kind, str]]:
    """Decode the ids. A remark follows each special token that is only spelt out, as it looks like the token itself."""
    text = "".join(f"{i} " for i in ids) if codec is None else codec.decode(ids)
    if not isinstance(codec, Tokenizer):
        yield kind, text
        return
    pattern, specials = codec.spellings().pattern, set(codec.special_ids)
    if len(pattern.findall(text)) <= sum(i in specials for i in ids):
        yield kind, text
        return
    for is_special, group in itertools.groupby(ids, specials.__contains__):
        text, start = codec.decode(list(group)), 0
        spelt_out = () if is_special else pattern.finditer(text)
        for found in spelt_out:
            yield from [(kind, text[start : found.end()]), ("remark", "as text")]
            start = found.end()
        yield kind, text[start:]


def divided_chats(data: OpenData) -> Iterator[Shown]:
    """Yield the examples of each source's first chat that became several, before any is cut to fit a row.

    Those examples lie in different rows, so no row shows that they belong together.
    """
    for name, member in data.members.items():
        indexed_corpus, index = member.train.indexed_corpus, member.train.indexed_corpus.index
        if index is None or "opens_record" not in index or data.source.group_size > 1:
            continue
        documents = _first_divided_chat(index["opens_record"], member.train.documents(index))
        edges = np.append(index["starts"], indexed_corpus.corpus.size)
        span_edges = edges_of(index["span_counts"])
        for number, document in enumerate(documents, 1):
            start, stop = edges[document : document + 2].tolist()
            spans = slice(*span_edges[document : document + 2])
            cuts = np.stack([index["span_starts"][spans], index["span_stops"][spans]], 1).ravel()
            runs: list[tuple[Kind, str]] = []
            for i, ids in enumerate(np.split(indexed_corpus.corpus.read_range(start, stop), cuts)):
                if len(ids):
                    runs += _decoded_runs("loss" if i % 2 else "masked", ids.tolist(), data.vocabulary.codec)
            place = near(str(indexed_corpus.places(start, stop)[0]))
            yield printable(f"{name}, example {number} of {len(documents)} of one chat: {place}"), runs


def _first_divided_chat(opens_chat: Array, documents: Ints) -> range:
    """Return the numbers of the examples of the first chat among `documents` that has several, if one does."""
    later_examples = documents[~opens_chat[documents]]
    if not len(later_examples):
        return range(0)
    second = int(later_examples[0])
    next_chat = second + int(np.append(opens_chat[second:], True).argmax())
    return range(second - 1, next_chat)
