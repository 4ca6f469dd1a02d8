"""One token per character or per byte."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.base.errors import DataError
from lm_datamodule.base.hashing import content_key
from lm_datamodule.encoding.encoder import DocumentWriter
from lm_datamodule.reading.file_input import FileInput, after_line_end
from lm_datamodule.reading.inputs import InputPart, StartAgain
from lm_datamodule.reading.text import LineError

ASCII = "".join(map(chr, range(128)))


class _UnknownCharacter(DataError):
    """A character that the alphabet lacks. Its arguments are the message and the character's index."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Alphabet:
    """What Chars has in place of a tokenizer. A character's id is its place in `characters`."""

    characters: str | None
    """The characters in the order of their ids, or None where the tokens are UTF-8 bytes."""

    @property
    def size(self) -> int:
        return 256 if self.characters is None else len(self.characters)

    @property
    def id_hash(self) -> str:
        return content_key("alphabet", self.characters)

    @property
    def options(self) -> dict[str, Any]:
        return {"kind": "chars", "alphabet": self.id_hash}

    def encode(self, text: str) -> list[int]:
        return self.ids(text).tolist()  # type: ignore[no-any-return]

    def decode(self, ids: list[int]) -> str:
        if self.characters is None:
            return bytes(ids).decode(errors="replace")
        return "".join(self.characters[i] for i in ids)

    def token_bytes(self) -> Ints:
        return np.array([1] * 256 if self.characters is None else [len(char.encode()) for char in self.characters])

    def ids(self, text: str) -> Array:
        if self.characters is None or (self.characters == ASCII and text.isascii() and "\0" not in text):
            return np.frombuffer(text.encode(), np.uint8)
        if text.isascii() and self.size < 256:
            ids = np.frombuffer(text.encode().translate(self._table[:256].tobytes()), np.uint8)
        else:
            ids = self._table.take(code_points(text))
        if len(ids) and ids.max() == self.size:
            at = int(ids.argmax())
            raise _UnknownCharacter(
                f"{text[at]!r} (U+{ord(text[at]):04X}) is not in the alphabet. "
                'alphabet="bytes" and alphabet="corpus" take any character.',
                at,
            )
        return ids.astype(np.min_scalar_type(self.size - 1), copy=False)

    @cached_property
    def _table(self) -> Array:
        """The id of each code point, and `size` for those that have none."""
        table = np.full(0x110000, self.size, np.min_scalar_type(self.size))
        table[code_points(self.characters or "")] = np.arange(self.size)
        if self.characters == ASCII:
            table[0] = self.size  # 0 is padding
        return table


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _texts(part: InputPart) -> Iterator[str]:
    if not isinstance(part.input, FileInput) or part.input.format != "text":
        raise DataError(
            f'{part.input.name} is a table, and Chars reads plain text. To read it as it is, set format="text".'
        )
    return part.input.text(part, after_line_end)


def characters_in(inputs: Sequence[FileInput]) -> str:
    seen = np.zeros(0x110000, bool)
    known = b""
    for part in map(InputPart, inputs):
        with contextlib.suppress(StartAgain):
            for text in part.guarded(_texts(part)):
                # Dropping the known ASCII characters is far quicker than looking each one up.
                seen[code_points(text.encode().translate(None, known).decode())] = True
                known = np.flatnonzero(seen[:128]).astype(np.uint8).tobytes()
    return "".join(map(chr, np.flatnonzero(seen)))


@dataclass(frozen=True)
class CharacterEncoder:
    """Encodes plain text files with an alphabet. Each file is a document."""

    alphabet: Alphabet

    @property
    def id_limit(self) -> int:
        return self.alphabet.size

    @property
    def options(self) -> dict[str, Any]:
        return self.alphabet.options

    def encode(self, chunk: Sequence[InputPart], out: DocumentWriter) -> None:
        for origin, part in enumerate(chunk):
            for number, ids in enumerate(part.guarded(self._ids(part))):
                out.add_text(ids, origin, opens_file=number == 0 and part.index == 0)

    def decode(self, ids: list[int]) -> str:
        return self.alphabet.decode(ids)

    def _ids(self, part: InputPart) -> Iterator[Array]:
        done = 0
        for text in filter(None, _texts(part)):
            try:
                yield self.alphabet.ids(text)
            except _UnknownCharacter as error:
                raise _error_at(part, done + error.args[1], str(error)) from None
            done += len(text)


def _error_at(part: InputPart, index: int, problem: str) -> LineError:
    """Return an error with the line and column of the part's character at `index`."""
    line, column = 1, 1
    for text in _texts(part):
        head = text[:index]
        line += head.count("\n")
        column = len(head) - head.rfind("\n") if "\n" in head else column + len(head)
        index -= len(head)
        if index == 0:
            break
    return LineError(line, problem, column)
