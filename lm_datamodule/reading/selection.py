"""From the path options of a source to the files of each split."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.storage import File
from lm_datamodule.corpus.splits import Split
from lm_datamodule.reading.file_names import Format
from lm_datamodule.reading.folders import Folder, several_splits
from lm_datamodule.reading.paths import Listing
from lm_datamodule.reading.split_names import named_split
from lm_datamodule.reading.tally import Note

PATH_OPTIONS: dict[Split, str] = {"train": "path", "val": "val_path", "test": "test_path"}
_SPLIT_NAMES = {"val": "validation", "test": "testing"}


@dataclass
class Selection:
    """The files that a source reads, and an account of the others that its paths gave."""

    files: dict[Split, list[File]] = field(default_factory=dict)
    as_text: set[str] = field(default_factory=set)
    """The names of the files that are in a folder of text, such as a repository."""
    formats: dict[str, Format] = field(default_factory=dict)
    """Of each file by its name, for the sources that read text."""
    notes: list[Note] = field(default_factory=list)
    is_whole: bool = True
    """Whether `path` is read just as it would be in a list."""

    def note(self, what: str, names: Sequence[str], unit: str = "file") -> None:
        if names:
            self.notes.append(Note(len(names), unit, what, list(names)))


def select_files(
    paths: Mapping[Split, str | Sequence[str]],
    list_files: Callable[[str, str], Listing],
    read_folder: Callable[[Listing], Folder],
    take_whole: Callable[[list[File]], list[File]],
    expects_exclusions: bool,
    is_eval_set: bool,
) -> Selection:
    """A folder or glob goes through `read_folder`, or if it is in a list, through `take_whole`."""
    selection, excluded = Selection(), []
    for split, given in reversed(list(paths.items())):  # `path` is last, since the others take their files from it
        listings = [list_files(path, PATH_OPTIONS[split]) for path in ([given] if isinstance(given, str) else given)]
        excluded += [name for listing in listings for name in listing.excluded]
        selection.note("left out as unreadable", [message for listing in listings for message in listing.unreadable])
        if not any(listing.files for listing in listings):
            raise DataError(f"exclude leaves no file of {listings[0].label}. Narrow it.")
        if isinstance(given, str) and listings[0].folder is not None:
            _add_folder(selection, split, listings[0], read_folder, is_eval_set)
        else:
            whole = (take_whole(listing.files) if listing.folder else listing.files for listing in listings)
            selection.files[split] = [file for files in whole for file in files]
    selection.note("left out by exclude", [name for name in excluded if name.endswith("/")], "folder")
    selection.note("left out by exclude", [name for name in excluded if not name.endswith("/")])
    if expects_exclusions and not excluded:
        warnings.warn("exclude matches no file. Its patterns start from the folder that path names.", stacklevel=2)
    selection.files = {split: selection.files[split] for split in PATH_OPTIONS if split in selection.files}
    if len(selection.files) > 1:
        _refuse_shared_files(selection.files)
    return selection


def _add_folder(
    selection: Selection, split: Split, listing: Listing, read_folder: Callable[[Listing], Folder], is_eval_set: bool
) -> None:
    folder = read_folder(listing)
    for reason, files in folder.left_out.items():
        selection.note(f"left out as {reason}", [file.name for file in files])
    if folder.is_text:
        selection.as_text.update(file.name for file in folder.splits["train"])
    if split != "train" or is_eval_set:
        if len(folder.splits) > 1 and any(
            named_split(listing.below(f.name)) == "train" for f in folder.splits["train"]
        ):
            raise several_splits(listing, folder.splits)
        kept = {file.name for files in folder.splits.values() for file in files}
        selection.files[split] = [file for file in listing.files if file.name in kept]
        return
    taken = {_real(file) for files in selection.files.values() for file in files}
    for own, files in folder.splits.items():
        free = [file for file in files if _real(file) not in taken] if taken else files
        if own == "train":
            selection.files[own] = free or files  # with none free, the error says that the splits share a file
        elif own in selection.files:
            selection.note(f"left out, since {PATH_OPTIONS[own]} is set", [file.name for file in free])
        elif any(file.size for file in free):
            selection.files[own] = free
            selection.note(f"held out for {_SPLIT_NAMES[own]} by name", [file.name for file in free])
    selection.is_whole = not folder.is_text and len(selection.files["train"]) == len(listing.files)


def _refuse_shared_files(splits: Mapping[Split, Sequence[File]]) -> None:
    seen: dict[str, Split] = {}
    for split, files in splits.items():
        for file in files:
            if (other := seen.setdefault(_real(file), split)) != split:
                both = f"{PATH_OPTIONS[other]} and {PATH_OPTIONS[split]}"
                raise ConfigError(f"{file.name} is in both {both}. Narrow one of them to leave it out.")


def _real(file: File) -> str:
    return file.key if file.remote else os.path.realpath(file.location)
