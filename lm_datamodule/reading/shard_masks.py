"""Finds the loss masks that other libraries keep beside their token files. Shards put loss on every token."""

import os
import re
from collections.abc import Sequence

import numpy as np

from lm_datamodule.base import storage
from lm_datamodule.base.errors import DataError
from lm_datamodule.base.storage import File
from lm_datamodule.reading.file_names import TOKEN_EXTENSIONS, extensions
from lm_datamodule.reading.first_bytes import HEAD_BYTES

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_NUMPY_HEADER = re.compile(rb"\x93NUMPY.{4,6}\{'descr': '([<>|](?:b1|[iu][1248]|f[248]))'[^\n]*\n", re.DOTALL)
_MASK_WORDS = {"mask", "masks"}
_ROLE_WORDS = {*_MASK_WORDS, "input", "token", "tokens", "id", "ids", "text", "label", "labels", "loss", "attention"}


def is_mask(file: File) -> bool:
    """Return whether a file is named as a mask and starts with only zeros and ones, which token ids do not."""
    return _is_named_as_mask(os.path.basename(file.name)) and _first_value_byte(file) is not None


def mask_error(mask: File, is_among_ids: bool = False) -> DataError:
    way_on = " A run that began by reading the mask as ids goes on with unchecked=True." if is_among_ids else ""
    return DataError(
        f"{mask.name} is a loss mask, and Shards put loss on every token. To keep the mask, give Tokenized rows of "
        '"input_ids" and "labels", with -100 where it is 0, or use QA or Chat on the original rows. To train on all '
        f"the ids, set ignore_masks=True.{way_on}"
    )


def masks_beside(files: Sequence[File], counts: Sequence[int]) -> list[File]:
    """Return the masks in the folders of local token files, which hold so many tokens each.

    A mask belongs to a file if their names differ only in words such as "ids" and "mask", or if it has a byte for
    each of the file's tokens.
    """
    by_folder: dict[str, list[tuple[str, int]]] = {}
    for file, count in zip(files, counts):
        if not file.remote:
            folder, name = os.path.split(file.location)
            by_folder.setdefault(folder, []).append((name, count))
    found = []
    for folder, shards in by_folder.items():
        if masks := _masks_in(folder):
            subjects, lengths = {_subject(name) for name, _ in shards}, {count for _, count in shards}
            for mask in masks:
                length = mask.size - (_first_value_byte(mask) or 0)
                if _subject(os.path.basename(mask.name)) in subjects or length in lengths:
                    found.append(mask)
    return found


def usual_mask_location(location: str) -> str | None:
    """Return where datatrove or OLMo would have written a file's mask. This needs no listing of a remote folder."""
    if location.endswith(".ds"):
        return location + ".loss"
    folder, slash, name = location.rpartition("/")
    renamed = name.replace("input_ids", "label_mask").replace("token_ids", "labels_mask")
    return None if renamed == name or "?" in location else folder + slash + renamed


def _masks_in(folder: str) -> list[File]:
    try:
        names = sorted(filter(_is_named_as_mask, os.listdir(folder)))
    except OSError:  # a folder may allow its files to be read, and not listed
        return []
    paths = (os.path.join(folder, name) for name in names if extensions(name)[0] in TOKEN_EXTENSIONS)
    return list(filter(is_mask, map(storage.local_file, filter(os.path.isfile, paths))))


def _is_named_as_mask(name: str) -> bool:
    return name.endswith(".ds.loss") or ("mask" in name.lower() and not _MASK_WORDS.isdisjoint(_words(name)))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(os.path.splitext(name)[0])]


def _subject(name: str) -> tuple[str, ...]:
    """Return the words that a token file and its mask share, such as "part" and "0003"."""
    return tuple(word for word in _words(name) if word not in _ROLE_WORDS)


def _first_value_byte(file: File) -> int | None:
    """Return where a mask's values start, after any NumPy header. Return None if they are not zeros and ones."""
    head = file.read(0, HEAD_BYTES)
    header = _NUMPY_HEADER.match(head)
    start, dtype = (header.end(), np.dtype(header[1].decode())) if header else (0, np.dtype("u1"))
    values = np.frombuffer(head, dtype, (len(head) - start) // dtype.itemsize, start)
    return start if len(values) and np.isin(values, (0, 1)).all() else None
