"""The hashes that each document is known by. They decide its split, and show where a held-out record occurs again.

    hashes      of its split key: bare text, as it is read
    key_flags   which of the flags below it has
    contents    of all that is read from its record
    record_ids  see `Table.record_ids`
    split_by    of its value in that column, where the source has the option
    carried     no hash, but the bytes of its record's carried values. The entry also has their `carried_sizes`
    rendered    of what release 0.2.0 split by, where that is not the split key

Checkpoints imply all the hashes but `record_ids`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.hashing import HASHED_CHARS, SPREAD, byte_hashes, text_hashes
from lm_datamodule.reading.columns import Table

KEY_ARRAYS = ("key_flags", "contents", "record_ids", "split_by", "rendered")
"""The arrays that most runs never read. `hashes` is in the index of a corpus."""

CARRIED_ARRAYS = ("carried", "carried_sizes")

SHORT_CHARS, SHORT_IDS = 50, 13
"""Shorter keys, such as "Go on.", are often the same by chance."""
SHORT_KEY, SHORT_TEXT, SHORT_SPLIT_BY = 1, 2, 4
"""The flags. A short document of Text has the first two: it may be a heading, so even an equal one is no overlap."""
LATER_OUTPUT = 8
"""The flag of a document that a transform has made of a record, after the first."""

_CONTENT_CHARS = 8 * HASHED_CHARS  # a long plain text is encoded in parts, and the first has at least so many


def key_arrays(
    key_fields: Sequence[Sequence[str]],
    other_fields: Sequence[Sequence[str]],
    records: Table,
    rendered: Sequence[str] | None = None,
    flags_if_short: int = SHORT_KEY,
) -> dict[str, Array]:
    """Each field has a text for each record. A record's split key is the longest of its key fields."""
    fields = [_Hashed.of(texts) for texts in (*key_fields, *other_fields)]
    hashes, lengths, contents = fields[0]
    for field in fields[1 : len(key_fields)]:
        hashes, lengths = np.where(field.lengths > lengths, field.heads, hashes), np.maximum(lengths, field.lengths)
    for field in fields[1:]:
        contents = contents * SPREAD + field.wholes
    arrays = {"hashes": hashes, "key_flags": (lengths < SHORT_CHARS) * np.uint8(flags_if_short), "contents": contents}
    if rendered is not None:
        arrays["rendered"] = _Hashed.of(rendered).heads
    return with_record_keys(arrays, records)


def with_record_keys(arrays: dict[str, Array], records: Table) -> dict[str, Array]:
    """Add the arrays that come with the records, and so are the same for every kind of source."""
    hashes, flags = arrays["hashes"], arrays["key_flags"]
    if records.split_keys is not None:
        pairs = zip(records.split_keys, hashes.tolist())
        given = np.array([key or (fallback, 0, False) for key, fallback in pairs], np.uint64).reshape(-1, 3)
        hashes, flags = given[:, 0], (flags & SHORT_TEXT) | (given[:, 1] < SHORT_CHARS) * np.uint8(SHORT_KEY)
        flags |= (given[:, 2] > 0) * np.uint8(LATER_OUTPUT)
    ids = np.fromiter(records.record_ids, np.uint64, len(records.record_ids))
    added = {"hashes": hashes, "record_ids": np.where(ids == 0, hashes, ids)}
    if records.carried is not None:
        added["carried"] = np.array(records.carried, object)
    if records.split_by is not None:
        added["split_by"], lengths, _ = _Hashed.of(records.split_by)
        flags = flags | (lengths < SHORT_CHARS) * np.uint8(SHORT_SPLIT_BY)
    return arrays | added | {"key_flags": flags}


def taken(arrays: dict[str, Array], numbers: Array | Sequence[int]) -> dict[str, Array]:
    return {name: array[numbers] for name, array in arrays.items()}


class _Hashed(NamedTuple):
    """The texts of one field."""

    heads: Array
    """The hash of each as a split key."""
    lengths: Array
    wholes: Array
    """The hash of each as a part of the contents. It differs only for a very long text."""

    @classmethod
    def of(cls, texts: Sequence[str]) -> "_Hashed":
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        if not len(long := np.flatnonzero(lengths > HASHED_CHARS)):
            hashes = np.fromiter(byte_hashes(map(str.encode, texts)), np.uint64, len(texts))
            return cls(hashes, lengths, hashes)
        heads = text_hashes(texts)
        wholes = heads.copy()
        wholes[long] = text_hashes((texts[number] for number in long.tolist()), _CONTENT_CHARS)
        return cls(heads, lengths, wholes)
