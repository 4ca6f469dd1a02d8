"""What a folder or a glob means: which of its files are data, and which split each is for."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import orjson

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.storage import File
from lm_datamodule.corpus.splits import Split
from lm_datamodule.reading.file_names import (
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
from lm_datamodule.reading.paths import Listing
from lm_datamodule.reading.split_names import named_split, split_of_folder, splits_by_name

Wanted = Literal["text", "plain text", "tables", "tokens", "any"]
"""What a source reads. "text" is plain text and tables. "plain text" and "any" are for a given `format`."""
AreBinary = Callable[[list[File]], list[bool]]

_DATA_SHARE = 0.75  # of a folder's bytes. With more, it is a data set that has a script or some notes beside it
_SETTINGS = re.compile(r"(package|lock|config|manifest|tokenizer|vocab)[^/]*\.json$")


@dataclass
class Folder:
    """The files of a listing, sorted by what they are for."""

    splits: dict[Split, list[File]] = field(default_factory=dict)
    left_out: dict[str, list[File]] = field(default_factory=dict)
    """By the reason."""
    is_text: bool = False
    """Every file is a plain text document, whatever its extension."""

    def leave_out(self, reason: str, files: list[File], chosen: Sequence[bool]) -> list[File]:
        """Returns the others."""
        if any(chosen):
            self.left_out.setdefault(reason, []).extend(file for file, is_out in zip(files, chosen) if is_out)
        return [file for file, is_out in zip(files, chosen) if not is_out]


def read_folder(listing: Listing, wanted: Wanted, are_binary: AreBinary) -> Folder:
    """`are_binary` looks into files. It is asked only about those whose names leave that open."""
    folder, kinds = Folder(), {file.name: extensions(file.name)[0] for file in listing.files}
    cards = {file.name for file in listing.files if is_card(listing.below(file), kinds[file.name])}
    others = [file for file in listing.files if file.name not in cards]
    data = [file for file in others if _is_data(kinds[file.name], wanted)]
    if wanted in ("text", "plain text") and len(data) < max(1, len(others)):
        strangers = [file for file in others if not _is_data(kinds[file.name], wanted)]
        strangers = _without_binary(folder, strangers, kinds, are_binary)
        if not others or (strangers and not (wanted == "text" and _outweigh(listing, data, strangers, kinds))):
            settled = {file.name for file in folder.left_out.get("binary", ())}
            files = _without_binary(folder, [f for f in listing.files if f.name not in settled], kinds, are_binary)
            _refuse_split_layout(listing, [file for file in files if file.name not in cards])
            folder.splits, folder.is_text = {"train": files or listing.files}, True
            return folder
    data = data or others or listing.files  # if none can be read, the reader says why
    data = folder.leave_out("left over from an earlier save", data, _are_stale(data, listing))
    are_plain = [wanted in ("text", "plain text") and kinds[file.name] == ".txt" for file in data]
    splits = splits_by_name([listing.below(file) for file in data], are_plain)
    if all(are_plain) and not any(splits):  # a README among plain texts is one more of them
        texts = [file for file in listing.files if file.name in cards and kinds[file.name] in PROSE]
        kept = {file.name for file in [*data, *_without_binary(folder, texts, kinds, are_binary)]}
        data = [file for file in listing.files if file.name in kept]
        splits = [None] * len(data)
    for file, split in zip(data, splits):
        folder.splits.setdefault(split or "train", []).append(file)
    _account_for_the_rest(folder, listing, cards, wanted)
    if not all(are_plain):
        _warn_of_doubts(folder, listing)
    return folder


def _is_data(extension: str, wanted: Wanted) -> bool:
    if wanted == "any":
        return extension not in BINARY or extension in TOKEN_EXTENSIONS
    if wanted == "tokens":
        return extension in TOKEN_EXTENSIONS
    return extension in TABLE_FORMATS or (wanted != "tables" and extension == ".txt")


def _without_binary(folder: Folder, files: list[File], kinds: dict[str, str], are_binary: AreBinary) -> list[File]:
    files = folder.leave_out("binary", files, [kinds[file.name] in BINARY for file in files])
    return folder.leave_out("binary", files, are_binary(files))


def _outweigh(listing: Listing, data: list[File], strangers: list[File], kinds: dict[str, str]) -> bool:
    """Whether this is a data set with a few other files beside it, and no repository."""
    size = 0
    for file in data:
        split, kind = named_split(name := listing.below(file)), kinds[file.name]
        if split == "train" and TABLE_FORMATS.get(kind) in BINARY_TABLES and name.count("/") < 3:
            return True
        size += file.size if split or (kind != ".txt" and not _SETTINGS.search(name)) else 0
    return size > _DATA_SHARE * sum(file.size for file in [*data, *strangers])


def _are_stale(files: list[File], listing: Listing) -> list[bool]:
    """`save_to_disk` leaves the shards of an earlier save in place. Its state.json lists the ones that count."""
    current: dict[str, list[str]] = {}
    for state in (file for file in listing.files if file.name.endswith("state.json") and file.size < 1 << 24):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            listed = orjson.loads(state.read(0, state.size))["_data_files"]
            current[os.path.dirname(state.name)] = [own["filename"] for own in listed]
    places = (os.path.split(file.name) for file in files) if current else ()
    return [name.endswith(".arrow") and name not in current.get(at, [name]) for at, name in places] or [False] * len(
        files
    )


def _account_for_the_rest(folder: Folder, listing: Listing, cards: set[str], wanted: Wanted) -> None:
    settled = {file.name for files in (*folder.splits.values(), *folder.left_out.values()) for file in files}
    is_tokens = wanted == "tokens"
    rest = [
        file for file in listing.files if file.name not in settled and not (is_tokens and file.name.endswith(INDEXES))
    ]
    rest = folder.leave_out("cards and markers", rest, [file.name in cards for file in rest])
    rest = folder.leave_out("binary", rest, [not is_tokens and extensions(file.name)[0] in BINARY for file in rest])
    if rest:
        kind = "token files" if is_tokens else "tables"
        folder.left_out[f"not named as {kind}"] = rest
        way = (
            'To read every file as plain text, set format="text"'
            if wanted == "text"
            else "To read them too, set format"
        )
        warnings.warn(
            f"{len(rest):,} file(s) are not named as {kind} and are left out, such as {rest[0].name}. "
            f"{way}. To silence this, use exclude.",
            stacklevel=2,
        )


def _warn_of_doubts(folder: Folder, listing: Listing) -> None:
    if any("_delta_log/" in listing.below(file) for file in folder.left_out.get("cards and markers", ())):
        warnings.warn(
            f"{listing.label} is a Delta table. Every file in it is read, so vacuum it first if rows were ever "
            "changed or deleted.",
            stacklevel=2,
        )
    names = (listing.below(file) for file in folder.splits.get("train", ()))
    inside = {split_of_folder(name): name for name in names}
    if None in inside and (name := inside.get("test") or inside.get("val")) and "train" not in inside:
        warnings.warn(
            f"{listing.label}: {name} trains, since nothing beside it is named for training. "
            "To hold it out, name it as test_path or val_path.",
            stacklevel=2,
        )


def _refuse_split_layout(listing: Listing, files: list[File]) -> None:
    """Such as wiki.train.raw beside wiki.test.raw. Source code such as train.py is no split."""
    prose = [file for file in files if not CODE.search(file.name)]
    splits: dict[Split, list[File]] = {}
    for file in prose:
        if split := named_split(listing.below(file)):
            splits.setdefault(split, []).append(file)
    named = [file for own in splits.values() for file in own]
    # Deep in a repository they are likely to be fixtures. At its top, they are what its code is for.
    rivals = files if any("/" in listing.below(file) for file in named) else prose
    are_most = 2 * len(named) > len(rivals) or 2 * sum(f.size for f in named) > sum(f.size for f in files)
    if "train" in splits and len(splits) > 1 and are_most:
        raise several_splits(listing, splits)


def several_splits(listing: Listing, splits: dict[Split, list[File]]) -> ConfigError:
    def paths(split: Split) -> str | list[str]:
        names = [file.name for file in splits[split]]
        prefix = os.path.commonprefix(names).rstrip("0123456789")
        if len(names) == 1:
            return names[0]
        return prefix + "*" if sum(file.name.startswith(prefix) for file in listing.files) == len(names) else names

    options: dict[Split, str] = {"train": "path", "val": "val_path", "test": "test_path"}
    fix = ", ".join(f"{option}={paths(split)!r}" for split, option in options.items() if split in splits)
    return ConfigError(
        f"{listing.label} holds files of several splits, which would all be used as one. Write {fix}. "
        "To use them all, put the path in a list."
    )
