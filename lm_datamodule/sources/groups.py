"""A stream's groups: how many rows each has, and the few that are open. All of it follows from the data and options."""

import dataclasses
import logging
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm_datamodule.base.after_fork import after_fork
from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import DataError, printable
from lm_datamodule.cache.entry import Entry
from lm_datamodule.encoding.chunk_encoder import ChunkEncoder
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.total_read_stats import TotalReadStats
from lm_datamodule.order.groups import ChunkOrder
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.read_stats import Note
from lm_datamodule.rows.block import SourceRows
from lm_datamodule.sources.opened import OpenSplit
from lm_datamodule.sources.overlap import MOST_MASKED, Masked, Overlap, masks_in_words, warn_of_masks

_OPEN_GROUPS = 4
_SAMPLE_GROUPS = 3
"""So many of the first groups stand for the whole stream."""
_log = logging.getLogger("lm_datamodule")


class _Group(NamedTuple):
    split: OpenSplit
    covered_bytes: int
    """How many bytes of the files the group was read from."""


class StreamGroups:
    """Encodes and opens each group when it is first asked for. Any thread may ask."""

    def __init__(
        self,
        order: ChunkOrder,
        encoder: ChunkEncoder,
        total_bytes: int,
        rows_of: Callable[[Encoded], OpenSplit],
        check: Callable[..., None],
    ) -> None:
        """`rows_of` cuts a group into rows. `check(number, encoded, entries)` raises if the group may not train."""
        self._order, self._encoder, self._cut_into_rows, self._check = order, encoder, rows_of, check
        self._total_bytes = total_bytes
        self._edges = [0]
        """The rows before each group, as far as they are known."""
        self._checksums: dict[int, str] = {}
        self._pass_rows: int | None = None
        self.stats = TotalReadStats([], [])
        """What was left out or changed in the groups that this process has read."""
        self._first_chunks_are_bad: list[bool] = []
        """Whether each of the run's first chunks is mostly bad."""
        self.chunks_read = 0
        self._overlap: Overlap | None = None
        self.masked: Note | None = None
        """What the groups that this process has read have in common with held-out data, if anything."""
        self._masked_bytes = 0.0
        self._open: dict[int, _Group]
        self._ahead: int
        """The latest group that was started before it was needed."""
        self._reset_for_this_process()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_open": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_for_this_process()

    def mask(self, overlap: Overlap) -> None:
        """Have each group masked. Call this before any is read."""
        overlap.refuse_copies(self._encoder.chunks.inputs)
        self._overlap = overlap

    def locate(self, rows: Ints) -> Iterator[tuple[int, Ints, int, int]]:
        """Find the groups that hold these rows. `order.groups.Locate` says what is yielded."""
        lowest, highest = int(rows.min()), int(rows.max())
        self._count_up_to(highest)
        edges = self._edges
        for group in range(bisect_right(edges, lowest) - 1, bisect_right(edges, highest)):
            first, stop = edges[group], edges[group + 1]
            where = np.flatnonzero((first <= rows) & (rows < stop))
            if len(where):
                yield group, where, first, stop - first

    def rows_of(self, group: int) -> SourceRows:
        return self._group(group).split.rows

    def holding(self, row: int) -> tuple[OpenSplit, int]:
        """Return the group that has this row, and the row's number in it."""
        ((group, _, first, _),) = self.locate(np.array([row]))
        return self._group(group).split, row - first

    def note_use(self, first: int, last: int) -> None:
        """Close the groups before `first`, and start to encode the group after `last`."""
        with self._lock:
            self._open = {number: group for number, group in self._open.items() if number >= first}
            if last + 1 not in self._open:
                self._encode_ahead(last + 1)

    @property
    def pass_rows(self) -> int:
        """An estimate of the rows in one pass. It is made once, and the state keeps it."""
        if self._pass_rows is None:
            self._pass_rows = self._estimate_pass_rows()
        return self._pass_rows

    def _estimate_pass_rows(self) -> int:
        """Scale up the rows of the first two groups, or of three where those two may be unlike the rest."""

        def rows_and_bytes(number: int) -> tuple[int, int]:
            group = self._group(number)
            return group.split.rows.count, group.covered_bytes

        self._count_up_to(0)
        count = max(2, bisect_right(self._edges, 0))  # up to the first group that has a row
        sample = [rows_and_bytes(number) for number in range(count)]
        rates = [rows / max(1, size) for rows, size in sample]
        may_be_unusual = self.stats.counts["filtered"] or max(rates) > 2 * min(rates)
        if count < _SAMPLE_GROUPS and may_be_unusual:
            sample.append(rows_and_bytes(count))
        sample_rows, sample_bytes = sum(rows for rows, _ in sample), sum(size for _, size in sample)
        return max(1, round(sample_rows * self._total_bytes / sample_bytes))

    def progress(self, rows_given: int) -> dict[str, Any]:
        """Return what a state keeps: the rows of each group that training has reached, and the last one's checksum."""
        groups = bisect_right(self._edges, min(rows_given, self._edges[-1]) - 1)
        counts = tuple(np.diff(self._edges[: groups + 1]).tolist())
        return {"group_rows": counts, "checksum": self._checksums.get(groups - 1), "pass_rows": self._pass_rows}

    def change_since(self, progress: Mapping[str, Any]) -> str | None:
        """Describe the change, if the latest group of a state now gives other rows."""
        if progress["checksum"] is None:
            return None
        last = len(progress["group_rows"]) - 1
        split = self._group(last).split
        if (split.rows.count, self._checksums[last]) == (progress["group_rows"][last], progress["checksum"]):
            return None
        files = ", ".join(dict.fromkeys(name for name, _ in split.indexed_corpus.contents[:8]))
        return f"the stream gives other rows, so the tokenizer, the held-out data or a file has changed ({files})"

    def take_up(self, progress: Mapping[str, Any]) -> None:
        """Take the groups' row counts from a state, so that none of the earlier groups is read again."""
        with self._lock:
            if len(progress["group_rows"]) >= len(self._edges):
                self._edges = [0, *np.cumsum(progress["group_rows"]).tolist()]
            self._pass_rows = progress["pass_rows"] or self._pass_rows

    def _reset_for_this_process(self) -> None:
        """Set up what neither a fork nor a pickle can hand on."""
        self._lock = threading.RLock()
        self._open, self._ahead = {}, -1
        after_fork(self, StreamGroups._reset_for_this_process)

    def _count_up_to(self, row: int) -> None:
        """Open one group after the other, until it is known which of them holds this row."""
        chunks_without_rows = 0
        while self._edges[-1] <= row:
            with self._lock:
                if self._edges[-1] <= row:
                    number = len(self._edges) - 1
                    count = self._group(number).split.rows.count
                    self._edges.append(self._edges[-1] + count)
                    chunks_without_rows = 0 if count else chunks_without_rows + len(self._order.group(number))
            # Counted from the middle of a pass, it takes two passes' chunks to be sure of a whole one.
            passes = 2 if self._edges[-1] else 1
            if chunks_without_rows >= passes * len(self._order.chunks):
                raise self._no_rows_error()

    def _no_rows_error(self) -> DataError:
        name, filtered = self._encoder.chunks[0][0].input.name, self.stats.counts["filtered"]
        fix = f"filters left out {filtered:,} rows: loosen them." if filtered else "Lower seq_len, or leave out stream."
        return DataError(
            f"A whole pass over the stream ({name}) gives no row, apart from held-out text and its duplicates. {fix}"
        )

    def _encode_ahead(self, number: int) -> None:
        if number != self._ahead:
            self._ahead = number
            self._encoder.start(self._order.group(number))

    def _group(self, number: int) -> _Group:
        with self._lock:
            if number not in self._open:
                if number == self._ahead:  # training has come to it, so keep the threads busy beyond it
                    self._encode_ahead(number + 1)
                self._open[number] = self._open_group(number)
                self._open = dict(list(self._open.items())[-_OPEN_GROUPS:])
            return self._open[number]

    def _open_group(self, number: int) -> _Group:
        places = self._order.group(number)
        chunks, entries = [self._encoder.chunks[place] for place in places], self._encoder.entries(places)
        encoded = Encoded(chunks, entries, self._encoder.encoder, self._encoder.cache)
        self._check(number, encoded, entries)
        split = self._cut_into_rows(encoded)
        was_counted = number + 1 < len(self._edges)
        if was_counted and split.rows.count != self._edges[number + 1] - self._edges[number]:
            name = chunks[0][0].input.name
            raise DataError(f"{name}, or a file that was read with it, has changed since the run passed it.")
        covered_bytes = sum(entry.manifest["covered"] for entry in entries)
        is_new = number not in self._checksums and self.chunks_read < len(self._order.chunks)
        if self._overlap is not None:
            masked = self._overlap.masked(split)
            if is_new and masked.documents:
                self._count_masks(self._overlap, split, masked, covered_bytes)
            split = masked.split
        if is_new:  # later passes would count the same rows again
            self._add_stats(encoded.stats, len(chunks))
            if number < _SAMPLE_GROUPS and number == len(self._checksums):
                self._refuse_a_bad_start(number, chunks, entries)
        self._checksums[number] = encoded.checksum
        return _Group(split, covered_bytes)

    def _count_masks(self, overlap: Overlap, split: OpenSplit, masked: Masked, covered_bytes: int) -> None:
        masked_bytes = self._masked_bytes + masked.share * covered_bytes
        if masked_bytes > MOST_MASKED * self._total_bytes:
            raise overlap.too_much(split)
        if self.masked is None:
            warn_of_masks([overlap.source.about(overlap.member, f"so far {masks_in_words(masked)}")])
        earlier = self.masked or dataclasses.replace(masked.note, count=0)
        self.masked = dataclasses.replace(earlier, count=earlier.count + masked.documents)
        self._masked_bytes = masked_bytes

    def _add_stats(self, stats: TotalReadStats, chunk_count: int) -> None:
        for note in stats.notes():
            if note.what == "left out as bad":
                _log.warning("%s", printable(f"{note.count:,} {note.unit}(s) {note.what}. First: {note.examples[0]}"))
        self.stats.add(stats)
        self.chunks_read += chunk_count

    def _refuse_a_bad_start(self, number: int, chunks: Sequence[list[InputPart]], entries: Sequence[Entry]) -> None:
        """Raise if most chunks of the first groups are mostly bad.

        Only the start of a run is judged, and by chunks: one bad file must not stop a run, and least of all a resume.
        """
        are_bad = self._first_chunks_are_bad
        for chunk, entry in zip(chunks, entries):
            stats = TotalReadStats([chunk], [entry])
            are_bad.append(bool(stats.bad_files) or 2 * stats.counts["bad"] > stats.counts["rows"])
        is_last = number == _SAMPLE_GROUPS - 1 or self.chunks_read >= len(self._order.chunks)
        if is_last and 2 * sum(are_bad) > len(are_bad):
            self.stats.refuse_mostly_bad(len(are_bad), documents=0)
