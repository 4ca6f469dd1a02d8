"""Cache entries as one collection."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import edges_of
from lm_datamodule.base.hashing import Checksum, content_key
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.cache.store import Cache
from lm_datamodule.corpus.collection import Place
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.token_file import TokenFile
from lm_datamodule.encoding.encoder import CHECKED_ARRAYS, Encoder, PlainTextEncoder
from lm_datamodule.encoding.findings import Findings
from lm_datamodule.encoding.jobs import Runner, encode_missing
from lm_datamodule.encoding.line_ends import LineEnds
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.inputs import Input, Part, jobs_of

_WORTH_KEEPING = 100_000  # below this many documents, what follows from an index is quicker computed than stored


class Encoded:
    """The `Collection` of inputs that need encoding. Making one encodes what the cache lacks."""

    def __init__(self, inputs: Sequence[Input], encoder: Encoder, cache: Cache, runner: Runner) -> None:
        jobs = jobs_of(inputs)
        entries = encode_missing(jobs, encoder, cache, runner)
        self.findings = Findings(jobs, entries)
        bad = self.findings.bad_files
        kept = [number for number, job in enumerate(jobs) if job[0].count == 1 or job[0].input.name not in bad]
        jobs, self._entries = [jobs[number] for number in kept], [entries[number] for number in kept]
        self.contents = [(input.name, input.digest) for input in inputs if input.size and input.name not in bad]
        self._cache, self._inputs = cache, [input for input in inputs if input.name not in bad]
        self._names = [[part.input.name for part in job] for job in jobs]
        self._parts = [job[0].index for job in jobs]
        self._token_edges = edges_of([entry.count("tokens") for entry in self._entries])
        self._document_edges = edges_of([entry.count("starts") for entry in self._entries])
        self.documents = int(self._document_edges[-1])
        self.findings.refuse_mostly_bad(len(self.contents) + len(bad), self.documents)
        self.is_large = self.documents >= _WORTH_KEEPING
        self.key = cache.key([entry.path.stem for entry in self._entries])
        filled = ((names[0], entry) for entry, names in zip(self._entries, self._names) if entry.count("tokens"))
        self.corpus = Corpus([TokenFile.cached(name, entry) for name, entry in filled], encoder.id_limit)
        self._plain_files = {input.name for input in inputs if isinstance(input, FileInput) and input.format == "text"}
        self._line_ends = LineEnds(self.corpus, encoder) if isinstance(encoder, PlainTextEncoder) else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "index" or not isinstance(value, dict)}

    @cached_property
    def index(self) -> Arrays:
        def chunks() -> Iterator[Arrays]:
            for entry, first in zip(self._entries, self._token_edges):
                if entry.count("starts"):
                    arrays = {name: entry.load(name) for name in entry if name not in ("tokens", "lines", "origins")}
                    yield arrays | {"starts": arrays["starts"] + first}

        if not self.documents:
            return {"starts": np.empty(0, np.int64)}
        if len(self._entries) == 1:
            return self._entries[0]
        return self._cache.derive("index", self.key, chunks, keep=self.is_large)

    @property
    def rows_read(self) -> int:
        """The documents, where all those of one chat count as one."""
        return sum(int(e["opens_row"].sum()) if e.count("opens_row") else e.count("starts") for e in self._entries)

    @property
    def checksum(self) -> str:
        """Of all the ids and masks that a tokenizer gave. Checkpoints store it."""
        parts = ([Checksum(*entry.manifest["checksums"][name]) for entry in self._entries] for name in CHECKED_ARRAYS)
        return content_key([list(functools.reduce(Checksum.followed_by, own, Checksum())) for own in parts])

    def tables(self, columns: Columns) -> Iterator[Table]:
        """The rows that it was encoded from, read again."""
        for input in self._inputs:
            yield from Part(input).tables(columns)
            input.check_unchanged()

    def places(self, start: int, stop: int) -> list[Place]:
        starts = self.index["starts"]
        first = int(starts.searchsorted(start, "right")) - 1
        return [self._place_within(first, start), *map(self.place, range(first + 1, starts.searchsorted(stop)))]

    def place(self, document: int) -> Place:
        job = int(self._document_edges.searchsorted(document, "right")) - 1
        entry, local = self._entries[job], document - int(self._document_edges[job])
        origin = int(entry["origins"][local])
        earlier = self._entries[job - self._parts[job] : job]  # the file's other parts
        number = local - int(entry["origins"].searchsorted(origin)) + sum(part.count("starts") for part in earlier)
        line = int(entry["lines"][local]) + sum(part.manifest["lines"] for part in earlier)
        return Place(self._names[job][origin], number + 1, line)

    def _place_within(self, document: int, token: int) -> Place:
        """In plain text, with the line that this token of the corpus is on."""
        place, start = self.place(document), int(self.index["starts"][document])
        if self._line_ends is None or place.line is None or place.file not in self._plain_files:
            return place
        line, job = place.line, int(self._token_edges.searchsorted(token, "right")) - 1
        if self._token_edges[job] > start:  # count from the start of the file's part, whose line is known
            start = int(self._token_edges[job])
            line = 1 + sum(part.manifest["lines"] for part in self._entries[job - self._parts[job] : job])
        return dataclasses.replace(place, line=line + self._line_ends.between(start, token))
