"""From a step of a run to its rows, and from each row to its files. Nothing is replayed."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.corpus.collection import Place
from lm_datamodule.encoding.tokenizer import Tokenizer
from lm_datamodule.feed import Feed
from lm_datamodule.loading.placement import Placement
from lm_datamodule.loading.stretch import Stretch
from lm_datamodule.order.timeline import Timeline
from lm_datamodule.resume.restore import new_run, restored_run
from lm_datamodule.resume.state import state_in
from lm_datamodule.rows.block import IGNORE, Block
from lm_datamodule.rows.grouped import divided
from lm_datamodule.sources.open_data import OpenData
from lm_datamodule.sources.vocabulary import Codec

Kind = Literal["loss", "masked", "boundary", "padding", "remark"]


@dataclass(frozen=True)
class TracedRow:
    """A row of a source that has since left the Mix, or restarted on other data, has only its source's name."""

    step: int
    batch: int
    """Which of the step's accumulated batches it was in, from 0."""
    rank: int
    source: str
    row: int | None = None
    """Its number among the source's training rows, in corpus order."""
    places: list[Place] = field(default_factory=list)
    input_ids: list[int] = field(default_factory=list, repr=False)
    """Of a padded pair: the line of the chosen side, and then that of the rejected."""
    targets: list[int] = field(default_factory=list, repr=False)
    runs: list[tuple[Kind, str]] = field(default_factory=list, repr=False)
    """The text, by whether it is a target, with the boundaries, the padding and spelt-out special tokens marked."""
    part: int | None = None
    """Which part of the row this is, from 0, in a phase with a shorter `seq_len`."""

    @property
    def text(self) -> str:
        """The decoded tokens, or their ids where there is no tokenizer."""
        return "".join(text for kind, text in self.runs if kind in ("loss", "masked"))


def trace_step(feed: Feed, checkpoint: Any, step: int, placement: Placement) -> list[TracedRow]:
    """With no `checkpoint`, of a new run. A run that has not begun is taken to have this `placement`."""
    data, advice = feed.data, "Trace with the config of that run."
    run = new_run(data) if checkpoint is None else restored_run(state_in(checkpoint), data, False, advice)
    layout = run.history.layout or placement.layout(feed.batch_size)
    past = run.segments_before(run.cursor)
    course = run.course(layout, None if past and past[-1].batching.step_offset else run.cursor)
    timeline = Timeline(past + course.timeline.segments, course.timeline.end)
    first = timeline.segments[0].start if timeline.segments else run.cursor
    if step < first.step:
        raise ConfigError(f"This data starts at step {first.step}, so step {step} cannot be traced in it.")
    if timeline.end is not None and step >= timeline.end.step:
        raise ConfigError(f"This run has {timeline.end.step:,} steps, which count from 0, so there is no step {step}.")
    batches = range(timeline.at_step(step).batches, timeline.at_step(step + 1).batches)
    rows: list[TracedRow] = []
    for number, batch in enumerate(batches):
        ((segment, _),) = timeline.between(batch, batch + 1)
        rows += _trace_batch(Stretch(data, course.schedule, *segment, 1), step, number)
    return rows


def _trace_batch(stretch: Stretch, step: int, batch: int) -> list[TracedRow]:
    batching, rows = stretch.batching, {}
    offsets = np.arange(batching.global_batch)
    for name, where, own in stretch.draws(offsets):
        for (i, offset), part in itertools.product(enumerate(offsets[where].tolist()), range(batching.parts)):
            known: dict[str, Any] = {"source": name}
            if own is not None:
                known = _describe(stretch.data, name, int(own[i]), part, batching.parts)
            place = offset * batching.parts + part
            rows[place] = TracedRow(step, batch, place // batching.batch_size, **known)
    return [rows[place] for place in sorted(rows)]


def sample_rows(data: OpenData, count: int) -> list[TracedRow]:
    """The first `count` rows that each source gives in a new run."""
    return [
        TracedRow(0, 0, 0, **_describe(data, name, row))
        for name, shuffle in data.shuffles().items()
        if shuffle.size and count
        for row in shuffle.rows(np.arange(min(count, shuffle.size)), 0).tolist()
    ]


def _describe(data: OpenData, name: str, row: int, part: int = 0, parts: int = 1) -> dict[str, Any]:
    train, number = data.members[name].train, row * parts + part
    group = train.holding(row)
    if train.groups is not None:
        ((_, _, first, _),) = train.groups.locate(np.array([row]))
        number -= first * parts
    rows = divided(group.rows, parts)
    assert rows is not None
    block = rows.gather(np.array([number]))
    codec = data.vocabulary.codec if data.vocabulary.size is not None else None
    runs = [run for line in range(len(block.tokens)) for run in [("boundary", ""), *_runs(block, line, codec)]]
    places = (place for start, stop in rows.ranges(number) for place in group.collection.places(start, stop))
    return {
        "source": name,
        "row": row,
        "part": part if parts > 1 else None,
        "places": list(places)[:: 2 if data.source.is_paired else 1],
        "input_ids": block.tokens[:, :-1].ravel().tolist(),
        "targets": block.writable_targets().ravel().tolist(),
        "runs": runs[1:],
    }


def _runs(block: Block, line: int, codec: Codec | None) -> list[tuple[Kind, str]]:
    inputs, targets = block.tokens[line, :-1].tolist(), block.writable_targets()[line].tolist()
    length = len(inputs) if block.lengths is None else int(block.lengths[line])
    starts = [0] if block.position_ids is None else np.flatnonzero(block.position_ids[line, :length] == 0).tolist()
    runs: list[tuple[Kind, str]] = []
    for start, stop in zip(starts, [*starts[1:], length]):
        # Each input is shown as the target that it is of the position before it. The last target follows them.
        tokens = [(False, inputs[start]), *((targets[i - 1] != IGNORE, inputs[i]) for i in range(start + 1, stop))]
        tokens += [(True, targets[stop - 1])] * (targets[stop - 1] != IGNORE)
        runs += [("boundary", "")] * (start > 0)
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
