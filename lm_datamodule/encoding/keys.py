"""The hashes that each document is known by. They decide its split, and show where a held-out record occurs again.

    hashes      of its split key: bare text, as it is read
    key_flags   which of the flags below it has
    contents    of all that is read from its record
    record_ids  see `Table.record_ids`
    split_by    of its value in that column, where the source has the option
    rendered    of what release 0.2.0 split by, where that is not the split key

Checkpoints imply all but `key_flags` and `record_ids`.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.hashing import HASHED_CHARS, text_hashes

KEY_ARRAYS = ("key_flags", "contents", "record_ids", "split_by", "rendered")
"""Those that most runs never read. `hashes` is in the index of a collection."""

SHORT_CHARS, SHORT_IDS = 50, 13
"""Shorter keys, such as "Go on.", are often the same by chance."""
SHORT_KEY, SHORT_TEXT, SHORT_SPLIT_BY = 1, 2, 4
"""The flags. A short document of Text has the first two: it may be a heading, so even an equal one is no overlap."""

_CONTENT_CHARS = 8 * HASHED_CHARS  # a long plain text is encoded in pieces, and the first has at least so many


def key_arrays(
    keys: Sequence[str],
    contents: Iterable[str] | None,
    record_ids: Sequence[int],
    split_by: Sequence[str] | None,
    rendered: Iterable[str] | None = None,
    flags_if_short: int = SHORT_KEY,
) -> dict[str, Array]:
    """Each argument has a value for each record. `contents` is None where the key is all that is read."""
    hashes, lengths = text_hashes(keys), _lengths(keys)
    if contents is None and lengths.max(initial=0) > HASHED_CHARS:
        contents = keys
    arrays = {
        "hashes": hashes,
        "key_flags": (lengths < SHORT_CHARS) * np.uint8(flags_if_short),
        "contents": hashes if contents is None else text_hashes(contents, _CONTENT_CHARS),
    }
    if rendered is not None:
        arrays["rendered"] = text_hashes(rendered)
    return with_record_keys(arrays, record_ids, split_by)


def with_record_keys(
    arrays: dict[str, Array], record_ids: Sequence[int], split_by: Sequence[str] | None
) -> dict[str, Array]:
    """Add the arrays that are the same for every kind of source."""
    ids = np.fromiter(record_ids, np.uint64, len(record_ids))
    arrays = arrays | {"record_ids": np.where(ids == 0, arrays["hashes"], ids)}
    if split_by is None:
        return arrays
    flags = arrays["key_flags"] | (_lengths(split_by) < SHORT_CHARS) * np.uint8(SHORT_SPLIT_BY)
    return arrays | {"split_by": text_hashes(split_by), "key_flags": flags}


def longest_fields(rows: Iterable[Sequence[str]]) -> list[str]:
    """The split key of each row of a template's fields."""
    return [max(fields, key=len) for fields in rows]


def joined_fields(rows: Iterable[Sequence[str]]) -> Iterable[str]:
    return map("\0".join, rows)


def taken(arrays: dict[str, Array], numbers: Array | Sequence[int]) -> dict[str, Array]:
    return {name: array[numbers] for name, array in arrays.items()}


def _lengths(texts: Sequence[str]) -> Array:
    return np.fromiter(map(len, texts), np.int64, len(texts))
