"""Which inputs of two sources are one file, or copies of one file."""

import dataclasses
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence

from lm_datamodule.base.storage import File
from lm_datamodule.reading.dataset import DatasetInput
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.inputs import Input

_ENDING_BYTES = 4096


def same_files(inputs: Sequence[Input], others: Sequence[Input]) -> list[int]:
    """For each input, the place in `others` of the first that is the same file or data set. -1 if none is.

    A stream's files are not hashed. There, a file of the same size with the same ending counts as a copy.
    """
    by_size = any(input.rules.is_streamed for input in (*inputs[:1], *others[:1]))
    candidates: dict[Hashable, list[int]] = defaultdict(list)
    for number, other in enumerate(others):
        candidates[other.size if by_size else fingerprint(other)].append(number)

    has_data_sets = any(isinstance(input, DatasetInput) for input in (*inputs, *others))

    def first_match(input: Input) -> int:
        found = candidates.get(input.size if by_size else fingerprint(input), [])
        copies = (number for number in found if not by_size or _is_copy(input, others[number]))
        loaded = (n for n, other in enumerate(others) if _is_loaded_from(input, other) or _is_loaded_from(other, input))
        return next(itertools.chain(copies, loaded if has_data_sets else ()), -1)

    return list(map(first_match, inputs))


def fingerprint(input: Input) -> str:
    """The digest of a data set covers only the columns that are read, so it differs from one source to the next."""
    return str(input.dataset._fingerprint) if isinstance(input, DatasetInput) else input.digest


def division(input: Input) -> Hashable:
    """How a file is divided into records. Two sources can match its records only if they have the same."""
    if not isinstance(input, FileInput):
        return None
    is_cut_anywhere = not input.has_records and input.is_streamed and input.parts() > 1
    return input.format, input.document if input.format == "text" else None, is_cut_anywhere


def _is_loaded_from(data_set: Input, file: Input) -> bool:
    if not (isinstance(data_set, DatasetInput) and isinstance(file, FileInput) and file.format == "arrow"):
        return False
    stored = (os.path.realpath(entry["filename"]) for entry in data_set.dataset.cache_files)
    return os.path.realpath(file.file.location) in stored


def _is_copy(one: Input, other: Input) -> bool:
    if not (isinstance(one, FileInput) and isinstance(other, FileInput)):
        return False
    return one.file.key == other.file.key or _ending(one.file) == _ending(other.file)


@functools.lru_cache(maxsize=4096)
def _ending(file: File) -> bytes:
    original = dataclasses.replace(file, download="")  # a download is removed once it is encoded
    return original.read(max(0, file.size - _ENDING_BYTES), file.size)
