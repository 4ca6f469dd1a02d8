"""A line of a batch as text to show, in runs that each have loss or have none."""

import itertools
from collections.abc import Iterator
from typing import Literal

import numpy as np

from lm_datamodule.encoding.tokenizer import Tokenizer
from lm_datamodule.rows.block import IGNORE, Block
from lm_datamodule.sources.vocabulary import Codec

Kind = Literal["loss", "masked", "boundary", "padding", "remark"]


def runs_of_line(block: Block, line: int, codec: Codec | None) -> list[tuple[Kind, str]]:
    inputs, targets = block.tokens[line, :-1].tolist(), block.writable_targets()[line].tolist()
    length = len(inputs) if block.lengths is None else int(block.lengths[line])
    positions = block.named.get("position_ids")
    starts = [0] if positions is None else np.flatnonzero(positions[line, :length] == 0).tolist()
    runs: list[tuple[Kind, str]] = []
    for start, stop in zip(starts, [*starts[1:], length]):
        # Each input is shown as the target that it is of the position before it. The last target follows them.
        tokens = [(False, inputs[start]), *((targets[i - 1] != IGNORE, inputs[i]) for i in range(start + 1, stop))]
        if targets[stop - 1] != IGNORE:
            tokens.append((True, targets[stop - 1]))
        if start:
            runs.append(("boundary", ""))
        for is_target, group in itertools.groupby(tokens, lambda token: token[0]):
            runs += decoded_runs("loss" if is_target else "masked", [token for _, token in group], codec)
    if length < len(inputs):
        runs.append(("padding", f"{len(inputs) - length} padding"))
    return runs


def decoded_runs(kind: Kind, ids: list[int], codec: Codec | None) -> Iterator[tuple[Kind, str]]:
    """A remark follows each special token that is only spelt out, since decoded it looks like the token."""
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
        for found in () if is_special else pattern.finditer(text):
            yield from [(kind, text[start : found.end()]), ("remark", "as text")]
            start = found.end()
        yield kind, text[start:]
