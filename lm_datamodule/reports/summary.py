"""The sizes and shares of each source and split."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import counted, printable
from lm_datamodule.corpus.splits import Split
from lm_datamodule.order.plan import Topology
from lm_datamodule.reading.read_stats import Note
from lm_datamodule.reports.run_summary import PHASE_HEADINGS, SOURCE_HEADINGS, RunSummary, summarise_run
from lm_datamodule.resume.restore import new_run
from lm_datamodule.resume.run_schedule import NoBatch
from lm_datamodule.rows.block import Usage
from lm_datamodule.sources.open_data import OpenData
from lm_datamodule.sources.opened import OpenSplit

HEADINGS = (
    "source",
    "split",
    "files",
    "documents",
    "tokens",
    "rows",
    "truncated",
    "dropped",
    "padding",
    "loss",
    "passes",
)


@dataclass(frozen=True)
class SplitSummary:
    """One line of the summary: one split of one source."""

    source: str
    split: Split | Literal["eval"]
    """An evaluation set has "eval"."""
    files: int
    """The files that the split is drawn from. A held-out fraction shares them with training."""
    documents: int | None
    """The documents that have a token in the split, or None for token files with no index."""
    tokens: int
    rows: int
    truncated: int
    dropped: int
    padding_share: float
    loss_share: float
    """The share of all positions, padding included, that are targets."""
    passes: float | None
    """How often `Summary.run` goes over these training rows."""
    chats: int | None = None
    """The chats of a Chat source. Its documents are examples, which are more where the template rewrites history."""

    def cells(self) -> list[str]:
        counts = (self.files, self.documents, self.tokens, self.rows, self.truncated, self.dropped)
        return [
            printable(self.source),
            self.split,
            *("-" if count is None else f"{count:,}" for count in counts),
            f"{self.padding_share:.1%}",
            f"{self.loss_share:.1%}",
            "-" if self.passes is None else f"{self.passes:.2f}",
        ]


@dataclass(frozen=True)
class Summary:
    """What `summary()` returns. As text, it is a table."""

    splits: list[SplitSummary]
    steps_per_epoch: int
    batch_size: int
    seq_len: int
    ranks: int
    notes: dict[str, list[Note]]
    """What was left out, held out or changed, by source."""
    run: RunSummary | None
    problem: str | None
    """Why there is no `run`: on these ranks, the rows make no batch."""

    @property
    def footer(self) -> str:
        has_phases = self.run is not None and len(self.run.phases) > 1
        shape = "" if has_phases else f" of {self.batch_size} x {self.seq_len} tokens"
        footer = f"{self.steps_per_epoch:,} steps per epoch{shape} on {counted(self.ranks, 'rank')}"
        return f"{footer}. {self.problem}" if self.problem else footer

    def note_lines(self, examples: int) -> Iterator[str]:
        """Yield each note, and under it up to so many of its files or records."""
        for line in self.splits:
            if line.chats is not None:
                yield printable(f"{line.source}: {line.chats:,} {line.split} chats give {line.documents:,} examples")
        for source, notes in self.notes.items():
            for note in notes:
                yield printable(f"{source}: {counted(note.count, note.unit)} {note.what}")
                shown = note.examples[:examples]
                yield from ("    " + printable(near(example)).replace("\n", "\\n") for example in shown)
                if shown and note.count > len(shown):
                    yield f"    and {note.count - len(shown):,} more"

    def __str__(self) -> str:
        return self.text(examples=3)

    def text(self, examples: int) -> str:
        lines = [*_table(HEADINGS, [split.cells() for split in self.splits], 2), self.footer]
        if self.run is not None:
            sources = [source.cells() for source in self.run.sources]
            lines += ["", self.run.heading, *_table(SOURCE_HEADINGS, sources, 1)]
            if len(self.run.phases) > 1:
                lines += ["", *_table(PHASE_HEADINGS, [phase.cells() for phase in self.run.phases], 0)]
        if notes := list(self.note_lines(examples)):
            lines += ["", *notes]
        return "\n".join(lines)


def _table(headings: Sequence[str], rows: list[list[str]], text_columns: int) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(headings, *rows)]
    for row in [headings, *rows]:
        cells = enumerate(zip(row, widths))
        yield "  ".join(cell.ljust(width) if i < text_columns else cell.rjust(width) for i, (cell, width) in cells)


def near(place: str) -> str:
    """Return the place with its file named from the working folder, if it is under that."""
    return place.removeprefix(os.getcwd() + os.sep)


def summarise(data: OpenData, topology: Topology) -> Summary:
    usages = {
        (name, split): opened.rows.usage()
        for name, member in data.members.items()
        for split, opened in member.splits.items()
    }
    run, batches, problem = None, 0, None
    try:
        run_schedule = new_run(data).run_schedule(topology)
    except NoBatch as error:  # the sizes are then just what the user needs to see
        problem = str(error)
    else:
        sampled = {name: member.train.sample.rows.count for name, member in data.members.items()}
        targets_per_row = {name: usages[name, "train"].targets / max(1, rows) for name, rows in sampled.items()}
        run, batches = summarise_run(data, run_schedule, targets_per_row), run_schedule.epoch_batches
    passes = {use.source: use.passes for use in run.sources} if run else {}
    splits = [
        _split_summary(data, name, split, usage, passes.get(name, 0.0) if split == "train" else None)
        for (name, split), usage in usages.items()
    ]
    splits += [_eval_set_summary(name, set_data) for name, set_data in data.eval_sets.items()]
    batch_size, seq_len = topology.batch_size, data.options.seq_len
    if run is not None and len(run.phases) == 1:
        batch_size, seq_len = run.phases[0].batch_size, run.phases[0].seq_len
    lines = batch_size * data.source.lines_per_row
    return Summary(splits, batches, lines, seq_len, topology.ranks, _notes_by_source(data), run, problem)


def _notes_by_source(data: OpenData) -> dict[str, list[Note]]:
    notes = {name: list(member.notes) for name, member in data.members.items()}
    for name, set_data in data.eval_sets.items():
        (member,) = set_data.members.values()
        notes.setdefault(name, []).extend(member.notes)
    for name, member in data.members.items():
        if (groups := member.train.groups) is not None:
            read = Note(groups.chunks_read, "chunk", "of the stream read so far: its sizes are estimates")
            notes[name] += [read, *groups.stats.notes(), *filter(None, [groups.masked])]
    return notes


def _eval_set_summary(name: str, data: OpenData) -> SplitSummary:
    ((backend, member),) = data.members.items()
    line = _split_summary(data, backend, "train", member.train.rows.usage(), None)
    return dataclasses.replace(line, source=name, split="eval")


def _split_summary(data: OpenData, name: str, split: Split, usage: Usage, passes: float | None) -> SplitSummary:
    whole = data.members[name].splits[split]
    sample = whole.sample
    rows, index = sample.rows.count, sample.indexed_corpus.index
    scale = whole.pass_rows / rows if whole.groups else 1  # a stream's sample is only a part of it
    positions = max(1, rows * data.row_tokens_in(split))
    documents = chats = None
    if index is not None:
        documents = round(int(sample.tokens.documents(index["starts"])[1].sum()) * scale)
        if "opens_record" in index and data.source.group_size == 1:
            chats = int(index["opens_record"][sample.documents(index)].sum())
    return SplitSummary(
        source=name,
        split=split,
        files=len(whole.indexed_corpus.contents),
        documents=documents,
        tokens=round(sample.tokens.size * scale),
        rows=whole.pass_rows,
        truncated=sample.truncated,
        dropped=sample.dropped,
        padding_share=1 - usage.inputs / positions if rows else 0.0,
        loss_share=usage.targets / positions,
        passes=passes,
        chats=chats,
    )


def document_lengths(opened: OpenSplit) -> Ints | None:
    if (index := opened.indexed_corpus.index) is None:
        return None
    lengths: Ints = np.diff(index["starts"], append=opened.tokens.corpus.size)
    return lengths[opened.documents(index)]
