"""What a folder or a glob means: which of its files are data, and which split each is for."""

import contextlib
import functools
import itertools
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import orjson

from lm_datamodule.base.storage import File
from lm_datamodule.corpus.splits import Split
from lm_datamodule.reading.file_names import (
    ARCHIVES,
    BINARY,
    BINARY_TABLES,
    CODE,
    INDEXES,
    PROSE,
    TABLE_FORMATS,
    TOKEN_EXTENSIONS,
    extensions,
    is_card,
)
from lm_datamodule.reading.folder_errors import mostly_archives, several_splits, tables_among_text
from lm_datamodule.reading.paths import Listing
from lm_datamodule.reading.split_names import named_split, splits_by_name

Wanted = Literal["text", "plain text", "tables", "tokens", "any"]
"""What a source reads. "text" is plain text and tables. "plain text" and "any" are for a given `format`."""
AreBinary = Callable[[list[File]], list[bool]]

_TEXT = ("text", "plain text")
_DATA_SHARE = 0.75  # of a folder's bytes. With more, it is a data set that has a script or some notes beside it
_TABLE_SHARE = 0.1  # with more, the tables in a folder of text may be what the user is after
_STALE = "left over from an earlier save"
_SETTINGS = re.compile(r"(package|lock|config|manifest|settings|tokenizer|vocab)[^/]*\.json$")


@dataclass
class Folder:
    """The files of a listing, sorted by what they are for."""

    splits: dict[Split, list[File]] = field(default_factory=dict)
    left_out: dict[str, list[File]] = field(default_factory=dict)
    """The files that are not read, by the reason."""
    is_text: bool = False
    """Whether every file is a plain text document, whatever its extension."""
    doubts: dict[File, Split] = field(default_factory=dict)
    """The files whose names may or may not mean this split. The user has to say."""


@dataclass(slots=True)
class _Entry:
    """A file of the listing, what its name says, and what is decided about it."""

    file: File
    name: str
    """The file's path below the folder."""
    extension: str
    is_card: bool
    split: Split | None = None
    left_out_as: str | None = None


def read_folder(listing: Listing, wanted: Wanted, are_binary: AreBinary) -> Folder:
    """Sort a listing's files. `are_binary` reads files, so it is asked only where a name leaves that open."""
    entries = []
    for file in listing.files:
        name, extension = listing.below(file.name), extensions(file.name)[0]
        entries.append(_Entry(file, name, extension, not listing.is_data_set and is_card(name, extension)))
    _refuse_archives(listing, entries)
    is_data_set = listing.is_data_set and wanted == "text" and any(_is_data(e.extension, wanted) for e in entries)
    folder = Folder(is_text=wanted in _TEXT and not is_data_set and _is_folder_of_text(entries, wanted, are_binary))
    if folder.is_text:
        texts = _leave_out_binary(entries, are_binary)
        _refuse_split_layout(listing, [entry for entry in texts if not entry.is_card])
        if wanted == "text":
            _refuse_tables(listing, texts)
        for entry in texts or entries:  # if none can be read, the reader says why
            entry.split = "train"
    else:
        folder.doubts = _divide_data(entries, wanted, are_binary)
        _explain_unused_files(listing, entries, wanted)
    for entry in entries:
        if entry.split:
            folder.splits.setdefault(entry.split, []).append(entry.file)
        if entry.left_out_as:
            folder.left_out.setdefault(entry.left_out_as, []).append(entry.file)
    return folder


@functools.cache
def _is_data(extension: str, wanted: Wanted) -> bool:
    if wanted == "any":
        return extension not in BINARY or extension in TOKEN_EXTENSIONS
    if wanted == "tokens":
        return extension in TOKEN_EXTENSIONS
    return extension in TABLE_FORMATS or (wanted != "tables" and extension == ".txt")


def _is_folder_of_text(entries: list[_Entry], wanted: Wanted, are_binary: AreBinary) -> bool:
    """Whether the folder has text that is not named as data, as a repository does, or nothing but cards."""
    if all(entry.is_card for entry in entries):
        return True
    other_files = [entry for entry in entries if not (entry.is_card or _is_data(entry.extension, wanted))]
    if not (other_files := _leave_out_binary(other_files, are_binary)):
        return False
    data = [entry for entry in entries if not entry.is_card and _is_data(entry.extension, wanted)]
    return wanted == "plain text" or not _is_data_set(data, other_files)


def _leave_out_binary(entries: list[_Entry], are_binary: AreBinary) -> list[_Entry]:
    """Mark the binary files as left out, and return the others."""
    unknown = [entry for entry in entries if entry.extension not in BINARY]
    found = itertools.compress(unknown, are_binary([entry.file for entry in unknown]))
    for entry in [*found, *(entry for entry in entries if entry.extension in BINARY)]:
        entry.left_out_as = "binary"
    return [entry for entry in entries if entry.left_out_as is None]


def _is_data_set(data: list[_Entry], other_files: list[_Entry]) -> bool:
    """Whether this is a data set with a few other files beside it, and no repository."""
    size = 0
    for entry in data:
        split = named_split(entry.name)
        if split == "train" and TABLE_FORMATS.get(entry.extension) in BINARY_TABLES and entry.name.count("/") < 3:
            return True
        if split or (entry.extension != ".txt" and not _SETTINGS.search(entry.name)):
            size += entry.file.size
    return size > _DATA_SHARE * _size(data + other_files)


def _divide_data(entries: list[_Entry], wanted: Wanted, are_binary: AreBinary) -> dict[File, Split]:
    """Give each data file its split, and return the files whose split is in doubt."""
    others = [entry for entry in entries if not entry.is_card]
    data = [entry for entry in others if _is_data(entry.extension, wanted)]
    data = _leave_out_stale_shards(data or others or entries, entries)  # if none can be read, the reader says why
    are_plain = [wanted in _TEXT and entry.extension == ".txt" for entry in data]
    splits, doubts = splits_by_name([entry.name for entry in data], are_plain)
    for entry, split in zip(data, splits):
        entry.split = split or "train"
    if all(are_plain) and not any(splits):  # a README among plain texts is one more of them
        prose = [entry for entry in entries if entry.is_card and entry.extension in PROSE]
        for entry in _leave_out_binary(prose, are_binary):
            entry.split = "train"
    return {data[number].file: split for number, split in doubts.items()}


def _leave_out_stale_shards(data: list[_Entry], entries: list[_Entry]) -> list[_Entry]:
    """Mark the shards that `save_to_disk` has left from an earlier save, and return the other data.

    Its state.json lists the shards that count.
    """
    if not (shards := [entry for entry in data if entry.name.endswith(".arrow")]):
        return data
    current: dict[str, list[str]] = {}
    for state in (entry.file for entry in entries if entry.name.endswith("state.json") and entry.file.size < 1 << 24):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            listed = orjson.loads(state.read(0, state.size))["_data_files"]
            current[os.path.dirname(state.name)] = [data_file["filename"] for data_file in listed]
    for shard in shards:
        folder, name = os.path.split(shard.file.name)
        if folder in current and name not in current[folder]:
            shard.left_out_as = _STALE
    return [entry for entry in data if entry.left_out_as != _STALE]


def _explain_unused_files(listing: Listing, entries: list[_Entry], wanted: Wanted) -> None:
    """Give a reason for each file that has no split. The index of a token file needs none."""
    kind = "token files" if wanted == "tokens" else "tables"
    other_files = []
    for entry in entries:
        if entry.split or entry.left_out_as or (wanted == "tokens" and entry.name.endswith(INDEXES)):
            continue
        if entry.is_card:
            entry.left_out_as = "cards and markers"
        elif wanted != "tokens" and entry.extension in BINARY:
            entry.left_out_as = "binary"
        else:
            entry.left_out_as = f"not named as {kind}"
            other_files.append(entry.file.name)
    if other_files:
        fix = "To read them too, set format"
        if wanted == "text":
            fix = 'To read every file as plain text, set format="text"'
        warnings.warn(
            f"{len(other_files):,} file(s) are not named as {kind} and are left out, such as {other_files[0]}. "
            f"{fix}. To silence this, use exclude.",
            stacklevel=2,
        )
    if any(entry.is_card and "_delta_log/" in entry.name for entry in entries):
        warnings.warn(
            f"{listing.label} is a Delta table. Every file in it is read, so vacuum it first if rows were ever "
            "changed or deleted.",
            stacklevel=2,
        )


def _refuse_split_layout(listing: Listing, texts: list[_Entry]) -> None:
    """Refuse texts that are named for splits, such as wiki.train.raw and wiki.test.raw. train.py is no split."""
    prose = [entry for entry in texts if not CODE.search(entry.name)]
    named: list[_Entry] = []
    splits: dict[Split, list[File]] = {}
    for entry in prose:
        if split := named_split(entry.name):
            named.append(entry)
            splits.setdefault(split, []).append(entry.file)
    # Deep in a repository they are likely to be fixtures. At its top, they are what its code is for.
    rivals = texts if any("/" in entry.name for entry in named) else prose
    are_most_files, are_most_bytes = 2 * len(named) > len(rivals), 2 * _size(named) > _size(texts)
    if "train" in splits and len(splits) > 1 and (are_most_files or are_most_bytes):
        raise several_splits(listing, splits)


def _refuse_tables(listing: Listing, texts: list[_Entry]) -> None:
    tables = [entry for entry in texts if entry.extension in TABLE_FORMATS and not _is_settings(entry)]
    if _size(tables) > _TABLE_SHARE * _size(texts):
        raise tables_among_text(listing, _largest(tables))


def _refuse_archives(listing: Listing, entries: list[_Entry]) -> None:
    archives = [entry for entry in entries if entry.extension in ARCHIVES]
    if archives and 2 * _size(archives) > _size([entry for entry in entries if not entry.is_card]):
        raise mostly_archives(listing, _largest(archives))


def _size(entries: list[_Entry]) -> int:
    return sum(entry.file.size for entry in entries)


def _largest(entries: list[_Entry]) -> File:
    return max(entries, key=lambda entry: entry.file.size).file


def _is_settings(entry: _Entry) -> bool:
    """Whether a file configures a repository. JSON that lies deep in one is a schema or a fixture."""
    is_deep_json = entry.extension == ".json" and entry.name.count("/") >= 3
    return entry.is_card or is_deep_json or _SETTINGS.search(entry.name) is not None
