"""A corpus together with what is known about its documents."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.storage import File
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.corpus import Corpus


@dataclass(frozen=True)
class Place:
    """Where some tokens came from. Documents, lines and tokens count from 1 within the file."""

    file: str
    document: int | None = None
    line: int | None = None
    """The line on which the tokens or their record start. In Parquet and data sets, it is the record's number."""
    token: int | None = None
    after_byte: int | None = None
    """Deep inside a huge streamed file, `line` counts from here."""

    def __str__(self) -> str:
        numbers = {"line": self.line, "document": self.document if self.line is None else None, "token": self.token}
        known = (f"{unit} {number}" for unit, number in numbers.items() if number is not None)
        place = ", ".join([self.file, *known])
        return place if self.after_byte is None else f"{place} after byte {self.after_byte}"


class FileFingerprints(NamedTuple):
    """Hashes of some of a source's files. A resume compares them where both runs have the same scope."""

    scope: list[Any]
    """Says which files were hashed."""
    contents: list[tuple[str, str]]
    """Each file's name and hash."""

    @classmethod
    def of_etags(cls, files: Iterable[File]) -> Self:
        stamped = [file for file in files if file.remote and file.stamp]
        contents = [(file.name, content_key(file.stamp.strip('"'))) for file in stamped]
        return cls([file.name for file in stamped], contents)


class IndexedCorpus(Protocol):
    """The files behind one path option: their tokens, their documents and where each came from."""

    @property
    def corpus(self) -> Corpus: ...

    @property
    def contents(self) -> list[tuple[str, str]]:
        """Each input's name and content hash."""

    @property
    def key(self) -> str:
        """Stands for the corpus in the cache keys of what is computed from its index."""

    @property
    def index(self) -> Arrays | None:
        """An array with a value for each document, by name; "starts" at the least. None if documents are unknown."""

    def places(self, start: int, stop: int) -> list[Place]:
        """Return where this range of the corpus came from: a place for each document, or else for each file."""
