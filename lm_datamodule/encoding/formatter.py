"""The plain way to write an encoder of examples: a function from one record to one document."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lm_datamodule.base.arrays import edges_of
from lm_datamodule.base.errors import DataError
from lm_datamodule.encoding.encoder import DocumentWriter, EncodedExamples
from lm_datamodule.encoding.keys import key_arrays
from lm_datamodule.encoding.text_encoder import TextEncoder
from lm_datamodule.reading.code_hash import code_hash
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.inputs import InputPart


class Document(NamedTuple):
    """The tokens of one example."""

    ids: list[int]
    spans: list[tuple[int, int]]
    """The start and stop of each range of `ids` that has loss, in ascending order."""


@dataclass(frozen=True)
class Formatter(TextEncoder):
    """An `ExampleEncoder` whose subclass defines `format`, and has a field for each option that changes the tokens."""

    column_names: tuple[str, ...]
    """The columns of text that `format` is given. The first is the split key."""

    def format(self, *texts: str) -> Document:
        raise NotImplementedError

    @property
    def columns(self) -> Columns:
        return Columns(self.column_names)

    @property
    def options(self) -> dict[str, Any]:
        return self._options(type(self).__name__, code=code_hash(type(self), with_globals=True), **self._fields)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.behaviour, "formatter": repr(self._fields)}

    def encode(self, chunk: Sequence[InputPart], out: DocumentWriter) -> None:
        for origin, part in enumerate(chunk):
            for table in part.tables(self.columns):
                self._write(table, part, origin, out)

    @property
    def _fields(self) -> dict[str, Any]:
        return {
            field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "tokenizer"
        }

    def _write(self, table: Table, part: InputPart, origin: int, out: DocumentWriter) -> None:
        documents = list(map(self.format, *table.values))
        for line, (ids, ranges) in zip(table.lines, documents):
            edges = [0, *itertools.chain.from_iterable(ranges), len(ids)]
            if not ids or edges != sorted(edges):
                raise DataError(
                    f"{part.input.place(line, part.start)}: {type(self).__name__} gave the spans {ranges} for "
                    f"{len(ids)} ids. A document needs ids, and spans that lie within them, in ascending order."
                )
        spans = np.array([span for document in documents for span in document.spans], np.int64).reshape(-1, 2)
        examples = EncodedExamples(
            tokens=np.array([token for document in documents for token in document.ids], self.tokenizer.dtype),
            edges=edges_of([len(document.ids) for document in documents]),
            span_counts=np.array([len(document.spans) for document in documents]),
            span_starts=spans[:, 0],
            span_stops=spans[:, 1],
        )
        keys = key_arrays(table.values[:1], table.values[1:], table)
        out.add_examples(examples, table.lines, origin, keys, are_empty=[False] * len(spans))
