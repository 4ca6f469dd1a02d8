"""Cache entries as one corpus."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.base.hashing import Checksum, content_key
from lm_datamodule.cache.entry import Arrays, Entry
from lm_datamodule.cache.store import Cache
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.indexed_corpus import Place
from lm_datamodule.corpus.token_file import TokenFile
from lm_datamodule.encoding.chunks import Runner, get_or_build_entries
from lm_datamodule.encoding.encoder import CHECKED_ARRAYS, Encoder, PlainTextEncoder
from lm_datamodule.encoding.keys import CARRIED_ARRAYS, KEY_ARRAYS
from lm_datamodule.encoding.line_ends import LineEnds
from lm_datamodule.encoding.total_read_stats import TotalReadStats, lines_before
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.inputs import Input, InputPart, chunks_of

_NOT_IN_THE_INDEX = ("tokens", "lines", "origins", *KEY_ARRAYS, *CARRIED_ARRAYS)
_WORTH_KEEPING = 100_000  # below this many documents, what follows from an index is quicker computed than stored


class Encoded:
    """The `IndexedCorpus` of some chunks, from their entries in the cache."""

    def __init__(
        self, chunks: Sequence[list[InputPart]], entries: Sequence[Entry], encoder: Encoder, cache: Cache
    ) -> None:
        self.stats = TotalReadStats(chunks, entries)
        bad = self.stats.bad_files
        kept = [number for number, chunk in enumerate(chunks) if chunk[0].count == 1 or chunk[0].input.name not in bad]
        self._chunks, self._entries = [chunks[number] for number in kept], [entries[number] for number in kept]
        inputs = [part.input for chunk in self._chunks for part in chunk if not part.index or part.is_streamed]
        self._cache = cache
        self.contents = [(input.name, input.digest) for input in inputs if input.size and input.name not in bad]
        self._token_edges = edges_of([entry.count("tokens") for entry in self._entries])
        self._document_edges = edges_of([entry.count("starts") for entry in self._entries])
        self.documents = int(self._document_edges[-1])
        self.is_large = self.documents >= _WORTH_KEEPING
        self.key = cache.key([entry.path.stem for entry in self._entries])
        filled = (
            (chunk[0].input.name, entry) for entry, chunk in zip(self._entries, self._chunks) if entry.count("tokens")
        )
        self.corpus = Corpus([TokenFile.cached(name, entry) for name, entry in filled], encoder.id_limit)
        self._line_ends = LineEnds(self.corpus, encoder) if isinstance(encoder, PlainTextEncoder) else None

    @classmethod
    def of(cls, inputs: Sequence[Input], encoder: Encoder, cache: Cache, runner: Runner) -> Self:
        """Return the corpus of whole inputs, after encoding what the cache lacks."""
        chunks = chunks_of(inputs)
        encoded = cls(chunks, get_or_build_entries(chunks, encoder, cache, runner), encoder, cache)
        encoded.stats.refuse_mostly_bad(len(encoded.contents) + len(encoded.stats.bad_files), encoded.documents)
        return encoded

    def __getstate__(self) -> dict[str, Any]:
        """Arrays that are only in memory are made again, and not pickled."""
        in_memory = [name for name in ("index", "keys") if isinstance(vars(self).get(name), dict)] + ["_carried"]
        return {name: value for name, value in vars(self).items() if name not in in_memory}

    @cached_property
    def index(self) -> Arrays:
        if not self.documents:
            return {"starts": np.empty(0, np.int64)}
        return self._joined("index", lambda name: name not in _NOT_IN_THE_INDEX)

    @cached_property
    def keys(self) -> Arrays:
        """The arrays that `encoding.keys` describes, apart from "hashes". And the documents' "origins"."""
        return self._joined("keys", lambda name: name in ("origins", *KEY_ARRAYS))

    def carried(self, documents: Ints) -> list[bytes]:
        """Return the carried values of these documents, as `reading.carried` stores them."""
        values, edges = self._carried
        return [values[start:stop].tobytes() for start, stop in zip(edges[documents], edges[documents + 1])]

    @cached_property
    def _carried(self) -> tuple[Array, Ints]:
        arrays = self._joined("carried", CARRIED_ARRAYS.__contains__)
        return arrays["carried"], edges_of(arrays["carried_sizes"].astype(np.int64))

    def _joined(self, kind: str, is_wanted: Callable[[str], bool]) -> Arrays:
        def arrays_by_entry() -> Iterator[Arrays]:
            for entry, first in zip(self._entries, self._token_edges):
                if entry.count("starts"):
                    arrays = {name: entry.load(name) for name in entry if is_wanted(name)}
                    yield arrays | ({"starts": arrays["starts"] + first} if "starts" in arrays else {})

        if len(self._entries) == 1:
            return self._entries[0]
        return self._cache.derive(kind, self.key, arrays_by_entry, keep=self.is_large)

    @property
    def is_transformed(self) -> bool:
        return any(chunk[0].input.rules.transform for chunk in self._chunks[:1])

    @property
    def parts(self) -> list[InputPart]:
        return [part for chunk in self._chunks for part in chunk]

    def parts_of(self, documents: Ints) -> Ints:
        """For each of these documents, the place in `parts` of the part that it was read from."""
        chunks = self._document_edges.searchsorted(documents, "right") - 1
        return edges_of(list(map(len, self._chunks)))[chunks] + self.keys["origins"][documents]

    def extents(self, documents: Ints) -> tuple[Ints, Ints]:
        """Where in the corpus each of these documents starts and stops."""
        starts = self.index["starts"]
        following = starts.take(documents + 1, mode="clip")
        return starts[documents], np.where(documents + 1 < len(starts), following, self.corpus.size)

    def total(self, name: str) -> int:
        """Add up a number that the manifest of each entry has."""
        return sum(entry.manifest[name] for entry in self._entries)

    @property
    def records_read(self) -> int:
        """The documents, where all those of one chat count as one."""
        return sum(
            int(e["opens_record"].sum()) if e.count("opens_record") else e.count("starts") for e in self._entries
        )

    @property
    def checksum(self) -> str:
        """A checksum of all the ids and masks that a tokenizer gave. Checkpoints store it."""
        parts = ([Checksum(*entry.manifest["checksums"][name]) for entry in self._entries] for name in CHECKED_ARRAYS)
        return content_key([list(functools.reduce(Checksum.followed_by, checksums, Checksum())) for checksums in parts])

    def tables(self, columns: Columns, documents: Ints) -> Iterator[Table]:
        """Read again the records that these documents were encoded from. `documents` ascend, one to a record."""
        if not len(documents):
            return
        parts, record_ids = self.parts, self.keys["record_ids"][documents]
        numbers, firsts = np.unique(self.parts_of(documents), return_index=True)
        for number, ids in zip(numbers.tolist(), np.split(record_ids, firsts[1:])):
            part, wanted = parts[number], Counter(ids.tolist())  # equal lines have one id, and the first of them count
            for table in InputPart(part.input, part.index, part.count).tables(columns):
                kept = []
                for record, record_id in enumerate(table.record_ids):
                    if wanted[record_id]:
                        wanted[record_id] -= 1
                        kept.append(record)
                if kept:
                    yield table.take(kept)
            part.input.check_unchanged()

    def places(self, start: int, stop: int) -> list[Place]:
        starts = self.index["starts"]
        first = int(starts.searchsorted(start, "right")) - 1
        return [self._place_within(first, start), *map(self.place, range(first + 1, starts.searchsorted(stop)))]

    def place(self, document: int) -> Place:
        chunk, local, part = self._origin(document)
        entry = self._entries[chunk]
        number, line = local - int(entry["origins"].searchsorted(entry["origins"][local])), int(entry["lines"][local])
        if isinstance(part.input, FileInput) and part.is_streamed and part.index:
            before = part.input.lines_before(start := entry.manifest["start"])
            return Place(part.input.name, line=line + (before or 0), after_byte=start if before is None else None)
        number += sum(earlier.count("starts") for earlier in self._entries[chunk - part.index : chunk])
        return Place(part.input.name, number + 1, line + lines_before(part, self._entries, chunk))

    def _origin(self, document: int) -> tuple[int, int, InputPart]:
        """Return a document's chunk, its number in that chunk's entry, and its part."""
        chunk = int(self._document_edges.searchsorted(document, "right")) - 1
        local = document - int(self._document_edges[chunk])
        return chunk, local, self._chunks[chunk][int(self._entries[chunk]["origins"][local])]

    def _place_within(self, document: int, token: int) -> Place:
        """Return a document's place. In plain text, its line is the one that this token of the corpus is on."""
        place, input = self.place(document), self._origin(document)[2].input
        if self._line_ends is None or place.line is None or not isinstance(input, FileInput) or input.format != "text":
            return place
        if input.path is not None:  # a template or a transform may have changed its line ends
            return place
        start, line = int(self.index["starts"][document]), place.line
        chunk = int(self._token_edges.searchsorted(token, "right")) - 1
        if self._token_edges[chunk] > start:  # count from the start of the file's part, whose line is known
            start, line = int(self._token_edges[chunk]), 1 + lines_before(self._chunks[chunk][0], self._entries, chunk)
        return dataclasses.replace(place, line=line + self._line_ends.between(start, token))
