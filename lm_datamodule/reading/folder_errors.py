"""The refusals of a folder that could mean several things. Each gives the options that say which is meant."""

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.storage import File
from lm_datamodule.corpus.splits import Split
from lm_datamodule.reading.file_names import extensions
from lm_datamodule.reading.paths import Listing
from lm_datamodule.reading.split_names import PATH_OPTIONS

if TYPE_CHECKING:
    from lm_datamodule.reading.folders import Folder


def several_splits(listing: Listing, splits: Mapping[Split, Sequence[File]]) -> ConfigError:
    return ConfigError(
        f"{listing.label} holds files of several splits, which would all be used as one. "
        f"Write {_as_options(listing, splits)}. To use them all, put the path in a list."
    )


def unclear_splits(listing: Listing, folder: "Folder", free: Sequence[File]) -> ConfigError:
    """Ask about the files in doubt. `free` are the files that no other option has taken."""
    split_of = {file: split for split, files in folder.splits.items() for file in files}

    def splits_with(decided: Mapping[File, Split]) -> dict[Split, list[File]]:
        final = split_of | dict(decided)
        found = {split: [file for file in free if final.get(file) == split] for split in PATH_OPTIONS}
        return {split: files for split, files in found.items() if files}

    if_trained = splits_with(dict.fromkeys(folder.doubts, "train"))
    if_held_out = splits_with(folder.doubts)
    if_held_out.pop("train", None)
    in_doubt = [file for file in free if file in folder.doubts]
    names = ", ".join(listing.below(file.name) for file in in_doubt[:3])
    return ConfigError(
        f"{listing.label}: it is not certain whether a name such as {names} means a split. To train on such files, "
        f"write {_as_options(listing, if_trained)}. To hold them out, "
        f"write {listing.label}, {_as_options(listing, if_held_out)}."
    )


@contextlib.contextmanager
def card_may_be_passed_over(listing: Listing) -> Iterator[None]:
    """Add to an error about a subset or a split that the user may go by the names of files instead."""
    try:
        yield
    except ConfigError as error:
        if not listing.cards:
            raise
        raise ConfigError(
            f"{error} To go by the names of the files alone, write {listing.option}={listing.path + '/**/*'!r}."
        ) from None


def tables_among_text(listing: Listing, largest: File) -> ConfigError:
    pattern = f"{listing.folder}/**/{_glob_of_kind(largest)}"
    return ConfigError(
        f"{listing.label} would be read as plain text, though over a tenth of it is tables, such as {largest.name}. "
        f'To read the rows of those, write {listing.option}={pattern!r}. To read every file as text, set format="text".'
    )


def mostly_archives(listing: Listing, largest: File) -> DataError:
    return DataError(
        f"{listing.label} is mostly archives, and {largest.name} is not text, a table or tokens. To train on what they "
        f"hold, unpack them into a new folder and name that. To leave them out, set exclude={_glob_of_kind(largest)!r}."
    )


def _glob_of_kind(file: File) -> str:
    """Return a pattern such as "*.jsonl.gz", in the case that the file's name has."""
    return "*" + file.name[-len("".join(extensions(file.name))) :]


def _as_options(listing: Listing, splits: Mapping[Split, Sequence[File]]) -> str:
    """Write options that name just these files. A list is taken as it is, so no name in it is judged again."""
    if list(splits) == ["train"] and len(listing.files) < 2 * len(splits["train"]):
        kept = set(splits["train"])
        others = ["/" + glob.escape(listing.below(file.name)) for file in listing.files if file not in kept]
        return f"path={[listing.path]!r}" + (f", exclude={others!r}" if others else "")
    return ", ".join(
        f"{PATH_OPTIONS[split]}={_shortest_paths(listing, splits[split])!r}"
        for split in PATH_OPTIONS
        if split in splits
    )


def _shortest_paths(listing: Listing, files: Sequence[File]) -> str | list[str]:
    """Return one glob if it matches just these files, and otherwise their names."""
    names = [file.name for file in files]
    if len(names) == 1:
        return names[0]
    prefix = os.path.commonprefix(names).rstrip("0123456789")
    is_enough = sum(file.name.startswith(prefix) for file in listing.files) == len(names)
    return [prefix + "*"] if is_enough and not glob.has_magic(listing.below(prefix)) else names
