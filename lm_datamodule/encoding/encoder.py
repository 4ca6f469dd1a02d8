"""What the encoders have in common: their interface, and the index that they write."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.base.hashing import Checksum
from lm_datamodule.cache.entry import Arrays, Writer
from lm_datamodule.reading.columns import Columns
from lm_datamodule.reading.inputs import InputPart

CHECKED_ARRAYS = ("tokens", "span_counts", "span_starts", "span_stops")  # the ids and the masks


class Encoder(Protocol):
    """Turns a chunk into documents of tokens. A chunk is the inputs, or the part of one, that make one cache entry."""

    @property
    def options(self) -> dict[str, Any]:
        """Everything but the input that decides the tokens. It goes into the cache key and the manifest."""

    @property
    def id_limit(self) -> int:
        """Every id that it gives is below this."""

    def encode(self, chunk: Sequence[InputPart], out: "DocumentWriter") -> None: ...


@runtime_checkable
class RecordEncoder(Encoder, Protocol):
    """An encoder that reads the tables of its parts, and so can follow a transform."""

    @property
    def columns(self) -> Columns:
        """The columns that it reads of each record."""


class ExampleEncoder(RecordEncoder, Protocol):
    """An encoder that writes with `DocumentWriter.add_examples`."""

    @property
    def fingerprint(self) -> dict[str, Any]:
        """What checkpoints know its tokens by. Unlike `options`, it names nothing that a resume may change."""


@runtime_checkable
class PlainTextEncoder(Protocol):
    """An encoder whose tokens keep the line ends of plain text."""

    def decode(self, ids: list[int]) -> str: ...


class EncodedExamples(NamedTuple):
    """Documents with spans of targets, which count from their own document's first token."""

    tokens: Array
    edges: Ints
    span_counts: Ints
    span_starts: Ints
    span_stops: Ints
    span_ends: Array | None = None
    """The token that ends each span if it is truncated. None means its own last."""


class Prompt(NamedTuple):
    """What `model.generate` is given for one example, and what its output is judged by."""

    ids: list[int]
    reference: str
    carried: bytes | None


class DocumentWriter:
    """Writes an entry's tokens and, for each document, where it starts and where it came from."""

    def __init__(self, writer: Writer, checks: bool) -> None:
        self.writer, self._size = writer, 0
        self.checksums = dict.fromkeys(CHECKED_ARRAYS if checks else (), Checksum())

    def add(self, tokens: Array, starts: Ints, lines: Any, origins: Any, **more: Array) -> None:
        """`starts` count from the first of `tokens`. `origins` are the places of the documents' parts in the chunk."""
        if "carried" in more:
            sizes = np.fromiter(map(len, more["carried"]), np.uint32)
            more |= {"carried": np.frombuffer(b"".join(more["carried"]), np.uint8), "carried_sizes": sizes}
        self.writer.append(
            tokens=tokens,
            starts=starts + self._size,
            lines=np.asarray(lines, np.int64),
            origins=np.broadcast_to(np.asarray(origins, np.uint16), len(starts)),
            **more,
        )
        self._size += len(tokens)
        for name, array in {"tokens": tokens, **more}.items():
            if name in self.checksums:
                self.checksums[name] = self.checksums[name].extended(array)

    def add_text(self, tokens: Array, origin: int, opens_file: bool) -> None:
        """Add tokens of a file that is one document."""
        documents = 1 if opens_file else 0
        self.add(tokens, np.zeros(documents, np.int64), np.ones(documents), origin)

    def add_examples(
        self, examples: EncodedExamples, lines: Any, origin: int, keys: Arrays, are_empty: Any, opens_record: Any = None
    ) -> None:
        """`keys` are those of `key_arrays`, for each example. `are_empty` is for each span.

        `opens_record` is for sources that make several examples of one record of a table.
        """
        tokens, edges, counts, starts, stops, ends = examples
        self.add(
            tokens,
            edges[:-1],
            lines,
            origin,
            **keys,
            span_counts=counts.astype(np.int32),
            span_starts=starts.astype(np.int32),
            span_stops=stops.astype(np.int32),
            span_ends=tokens[edges[:-1].repeat(counts) + stops - 1] if ends is None else ends,
            span_is_empty=np.asarray(are_empty, bool),
            **({} if opens_record is None else {"opens_record": np.asarray(opens_record, bool)}),
        )


def ends_in(ids: Array, edges: Ints, token: int) -> Array:
    """Return whether each text between these edges has this id as its last."""
    is_filled = np.diff(edges) > 0
    is_filled[is_filled] = ids[edges[1:][is_filled] - 1] == token
    return is_filled
