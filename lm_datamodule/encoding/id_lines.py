"""Files of one decimal id per line, parsed once into token files. A file is a document."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import brief
from lm_datamodule.corpus.corpus import MAX_IDS
from lm_datamodule.encoding.encoder import DocumentWriter
from lm_datamodule.reading.file_input import FileInput, after_line_end
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.text import LineError, line_batches


@dataclass(frozen=True)
class IdLineEncoder:
    """Parses the ids of text files, and checks them against the vocabulary."""

    vocab_size: int | None

    @property
    def id_limit(self) -> int:
        return self.vocab_size or MAX_IDS

    @property
    def options(self) -> dict[str, Any]:
        return {"kind": "ids", "vocab_size": self.vocab_size}

    def encode(self, chunk: Sequence[InputPart], out: DocumentWriter) -> None:
        for origin, part in enumerate(chunk):
            assert isinstance(part.input, FileInput)
            opens_file = part.index == 0
            with part.blamed():
                buffers = (text.encode() for text in part.input.text(part, after_line_end))
                for first_line, lines in line_batches(buffers, part.reject):
                    if len(ids := self._parse(lines, first_line)):
                        out.add_text(ids, origin, opens_file)
                        opens_file = False

    def decode(self, ids: list[int]) -> str:
        return "".join(f"{id}\n" for id in ids)

    def _parse(self, lines: list[bytes], first: int) -> Array:
        limit, data = self.id_limit, b"".join(lines)
        # Arrow parses lines of bare digits quickly. The loop below takes all others, and finds any fault.
        has_only_digits = not data.translate(None, b"0123456789\n")
        words = data.split() if has_only_digits else []
        if words and max(map(len, words)) <= 10:
            ids = pa.array(words, pa.binary()).cast(pa.int64()).to_numpy()
            if ids.max() < limit:
                return ids.astype(np.uint32)  # type: ignore[no-any-return]
        for number, line in enumerate(lines, first):
            if (word := line.strip()) and not (word.isdigit() and len(word) < 20 and int(word) < limit):
                problem = f"{brief(word.decode())} is not an id from 0 to {limit - 1:,}"
                raise LineError(number, f"{problem}. Fix the line, or check vocab_size. Each line holds one id.")
        return np.array(list(map(int, data.split())), np.uint32)
