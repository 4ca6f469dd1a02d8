"""A split that is evaluated, and the search for its records among the documents of another corpus.

A document has *marks*: hashes of its split key, of its `split_by` value, of all its contents and of its line of JSONL.
Two documents overlap if they share a mark, or are the same record of the same file.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.base.hashing import SPREAD, byte_hashes, content_key
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.keys import SHORT_KEY, SHORT_SPLIT_BY, SHORT_TEXT
from lm_datamodule.reading.dataset import DatasetInput
from lm_datamodule.reading.same_files import division, same_files
from lm_datamodule.sources.opened import OpenSplit
from lm_datamodule.sources.split_rule import common_keys

_MOST_RECORDS = 1 << 40  # a record's id above this is the hash of its line of JSONL, and no row number


class Mark(NamedTuple):
    """One kind of mark of some documents."""

    hashes: Array
    counts: Array
    """Whether each is evidence of overlap."""


@dataclass(frozen=True)
class HeldOut:
    """The validation or test split of a source, or an evaluation set."""

    opened: OpenSplit
    encoded: Encoded
    description: str
    """What messages call it, with "{}" for the name of a file."""
    member: str | None
    """The source of the run that it belongs to, if any."""
    is_share: bool
    """It is a fraction of that source's training files."""

    def is_share_of(self, member: str) -> bool:
        return self.is_share and self.member == member

    @cached_property
    def fingerprint(self) -> str:
        """A hash of which documents it has. Checkpoints store it."""
        spans = np.concatenate([self.opened.tokens.spans["starts"], self.opened.tokens.spans["edges"]])
        return content_key([digest for _, digest in self.encoded.contents], *byte_hashes([spans]))[:12]

    @cached_property
    def documents(self) -> Ints:
        return self.opened.documents(self.encoded.index)

    def ranges(self) -> tuple[Ints, Ints, Ints]:
        """The length of each document, and the range of it that is held out. A tail may start inside a document."""
        starts, stops = self.encoded.extents(self.documents)
        spans = self.opened.tokens.spans
        first, last = spans["starts"][0], spans["starts"][-1] + spans["edges"][-1] - spans["edges"][-2]
        return stops - starts, np.maximum(starts, first) - starts, np.minimum(stops, last) - starts


def marks_of(encoded: Encoded, documents: Ints | slice) -> dict[str, Mark]:
    """Return the marks of these documents, by kind. Short keys, common keys and short texts do not count."""
    keys, hashes = encoded.keys, encoded.index["hashes"][documents]
    flags, record_ids = keys["key_flags"][documents], keys["record_ids"][documents]
    marks = {
        "key": Mark(hashes, (flags & SHORT_KEY == 0) & ~is_among(hashes, common_keys(encoded))),
        "contents": Mark(keys["contents"][documents], flags & SHORT_TEXT == 0),
        "line": Mark(record_ids, (flags & SHORT_TEXT == 0) & (record_ids > _MOST_RECORDS)),
    }
    if "split_by" in keys:
        marks["split_by"] = Mark(keys["split_by"][documents], flags & SHORT_SPLIT_BY == 0)
    return marks


def same_records(encoded: Encoded, other: Encoded, documents: Ints) -> Array:
    """Whether each document of `encoded` is from the record of a file that one of these of `other` is from.

    Where the two divide a file differently, any of its records may be.
    """
    found, other_parts = np.zeros(encoded.documents, bool), other.parts
    used_parts, owners = np.unique(other.parts_of(documents), return_inverse=True)
    inputs, other_inputs = [part.input for part in encoded.parts], [other_parts[part].input for part in used_parts]
    files = np.array(same_files(inputs, other_inputs))
    if files.max() < 0:
        return found
    other_files = np.array(same_files(other_inputs, other_inputs), np.uint64)[owners]
    held = np.sort(other.keys["record_ids"][documents] + other_files * SPREAD)
    is_divided_alike = [division(input) == division(other_inputs[file]) for input, file in zip(inputs, files)]
    parts = encoded.parts_of(np.arange(encoded.documents))
    shared = np.flatnonzero(files[parts] >= 0)
    records = encoded.keys["record_ids"][shared] + files[parts[shared]].astype(np.uint64) * SPREAD
    found[shared] = is_among(records, held) | ~np.array(is_divided_alike)[parts[shared]]
    return found


def same_dataset_records(encoded: Encoded, other: Encoded, documents: Ints) -> Array:
    """Whether each document of `encoded` is from a row of a data set that equals the row of one of these of `other`.

    Data sets that were selected from one another are known by nothing else, whichever of their columns are read.
    """
    input, other_input = encoded.parts[0].input, other.parts[0].input
    if not (isinstance(input, DatasetInput) and isinstance(other_input, DatasetInput)) or not input.may_hide_records_of(
        other_input
    ):
        return np.zeros(encoded.documents, bool)
    held = np.sort(other_input.record_hashes(other.keys["record_ids"][documents].astype(np.int64) - 1))
    hashes = input.record_hashes(np.arange(len(input.dataset)))[encoded.keys["record_ids"].astype(np.int64) - 1]
    return is_among(hashes, held)


def is_among(values: Array, ascending: Array) -> Array:
    """As `np.isin`, which would sort `values`: they may be a hundred times as many."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    found: Array = ascending.take(ascending.searchsorted(values), mode="clip") == values
    return found
