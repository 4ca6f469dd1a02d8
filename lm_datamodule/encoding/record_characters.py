"""The characters of what a transform returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.errors import DataError
from lm_datamodule.encoding.characters import CharacterEncoder
from lm_datamodule.encoding.encoder import DocumentWriter
from lm_datamodule.reading.columns import Columns
from lm_datamodule.reading.inputs import Input, InputPart, chunks_of
from lm_datamodule.reading.text import LineError

_COLUMNS = Columns(["text"])


@dataclass(frozen=True)
class RecordCharacterEncoder(CharacterEncoder):
    """Encodes the "text" of each record as a document."""

    @property
    def columns(self) -> Columns:
        return _COLUMNS

    def encode(self, chunk: Sequence[InputPart], out: DocumentWriter) -> None:
        for origin, part in enumerate(chunk):
            for table in part.tables(_COLUMNS):
                for line, text in (pair for pair in zip(table.lines, *table.values) if pair[1]):
                    try:
                        ids = self.alphabet.ids(text)
                    except DataError as error:
                        part.reject(LineError(line, str(error)))
                    else:
                        out.add(ids, np.zeros(1, np.int64), [line], origin)


def characters_in_records(inputs: Sequence[Input]) -> str:
    found: set[str] = set()
    for part in (part for chunk in chunks_of(inputs) for part in chunk):
        for table in part.tables(_COLUMNS):
            found.update(*table.values[0])
    return "".join(sorted(found))
