"""From the path options of a source to the files of each split."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.storage import File
from lm_datamodule.corpus.splits import Split
from lm_datamodule.reading.cards import SplitPaths
from lm_datamodule.reading.dataset import chosen_splits
from lm_datamodule.reading.file_names import Format
from lm_datamodule.reading.folder_errors import card_may_be_passed_over, several_splits, unclear_splits
from lm_datamodule.reading.folder_splits import FolderSplits, folder_splits
from lm_datamodule.reading.folders import Folder
from lm_datamodule.reading.paths import Listing
from lm_datamodule.reading.read_stats import Note
from lm_datamodule.reading.split_names import PATH_OPTIONS, SPLIT_NAMES, named_split

_PURPOSES = {"val": "validation", "test": "testing"}


@dataclass
class Selection:
    """The files that a source reads, and an account of the others that its paths gave."""

    files: dict[Split, list[File]] = field(default_factory=dict)
    as_text: set[str] = field(default_factory=set)
    """The names of the files that are in a folder of text, such as a repository."""
    formats: dict[str, Format] = field(default_factory=dict)
    """The format of each file by its name, for the sources that read text."""
    paths: dict[str, str] = field(default_factory=dict)
    """Where plain text is read as records: each file's path below the folder that was named, by its name."""
    notes: list[Note] = field(default_factory=list)
    is_whole: bool = True
    """Whether `path` is read just as it would be in a list."""
    cardless_path: str | None = None
    """Where a card has decided, the value of `path` that goes by the names of the files alone."""
    is_divided: bool = False
    """Whether a card or the names in a folder keep some of its data out of training."""

    def note(self, what: str, names: Sequence[str], unit: str = "file") -> None:
        if names:
            self.notes.append(Note(len(names), unit, what, list(names)))


class SplitChoice(NamedTuple):
    """The options that choose among the subsets and splits of the folder that `path` names."""

    subset: str | None = None
    split: str | None = None
    val_split: str | None = None
    test_split: str | None = None
    is_eval_set: bool = False

    @property
    def chooses(self) -> bool:
        return bool(self.subset or self.val_split or self.test_split or self.split not in (None, "train"))


def select_files(
    paths: Mapping[Split, str | Sequence[str]],
    list_files: Callable[[str, str], Listing],
    read_folder: Callable[[Listing], Folder],
    take_whole: Callable[[list[File]], list[File]],
    expects_exclusions: bool,
    choice: SplitChoice,
    needs_paths: bool,
) -> Selection:
    """A folder or glob goes through `read_folder`, or if it is in a list, through `take_whole`."""
    selection, excluded = Selection(), []
    for split, given in reversed(list(paths.items())):  # `path` is last, since the others take their files from it
        listings = [list_files(path, PATH_OPTIONS[split]) for path in ([given] if isinstance(given, str) else given)]
        for listing in listings if needs_paths else ():
            below = os.path.basename if listing.folder is None else listing.below
            selection.paths |= {file.name: below(file.name) for file in listing.files}
        excluded += [name for listing in listings for name in listing.excluded]
        selection.note("left out as unreadable", [message for listing in listings for message in listing.unreadable])
        if isinstance(given, SplitPaths):
            selection.note("left out as no data", given.left_out)
            selection.is_divided, selection.cardless_path = bool(given.left_out), given.cardless_path
        if not any(listing.files for listing in listings):
            raise DataError(f"exclude leaves no file of {listings[0].label}. Narrow it.")
        if isinstance(given, str) and listings[0].folder is not None:
            choice_here = choice if split == "train" else SplitChoice(is_eval_set=True)
            _add_folder(selection, split, folder_splits(listings[0], choice_here.subset, read_folder), choice_here)
        elif split == "train" and choice.chooses:
            raise ConfigError(
                "subset, split, val_split and test_split go with dataset, or with a path that is one folder. "
                "For files, use path, val_path and test_path."
            )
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


def _add_folder(selection: Selection, split: Split, found: FolderSplits, choice: SplitChoice) -> None:
    listing, folder = found.listing, found.folder
    for reason, files in folder.left_out.items():
        selection.note(f"left out as {reason}", [file.name for file in files])
    selection.note("left out, since the card does not list them", [file.name for file in found.unlisted])
    if folder.is_text:
        selection.as_text.update(file.name for file in folder.splits["train"])
    if choice.is_eval_set and split == "train" and list(found.files) == ["train"] and not folder.is_text:
        found.files = _by_held_out_names(found)
    if choice.is_eval_set and choice.split is None:
        selection.files[split] = _all_files(found, is_a_set=split == "train")
        return
    taken = {_real(file) for files in selection.files.values() for file in files}
    if not choice.is_eval_set and any(_real(file) not in taken for file in folder.doubts):
        raise unclear_splits(listing, folder, [file for file in listing.files if _real(file) not in taken])
    has_test = "test" in found.files and "test" not in (choice.split, choice.val_split)
    test = choice.test_split or ("test" if has_test else None)
    with card_may_be_passed_over(listing):
        names = chosen_splits(listing.label, list(found.files), choice.split or "train", choice.val_split, test)
    uses = {name: use for use, name in names.items() if use == "train" or not choice.is_eval_set}
    held = {file for name, use in uses.items() if use != "train" for file in found.files[name]}
    for name, files in found.files.items():
        free = [file for file in files if _real(file) not in taken] if taken else files
        if (use := uses.get(name)) == "train":
            # With none left, the error says that the splits share a file.
            selection.files[use] = [file for file in free if file not in held] or files
        elif use is None or use in selection.files:
            reason = f'no option names the split "{name}"' if use is None else f"{PATH_OPTIONS[use]} is set"
            selection.note(f"left out, since {reason}", [file.name for file in free])
        elif any(file.size for file in free):
            selection.files[use] = free
            way = "by the card" if found.has_card else "by name"
            selection.note(f"held out for {_PURPOSES[use]} {way}", [file.name for file in free])
    selection.cardless_path = f"{listing.path}/**/*" if found.has_card else None
    selection.is_divided = found.has_card or len(found.files) > 1
    selection.is_whole = not (folder.is_text or found.has_card) and len(selection.files["train"]) == len(listing.files)


def _by_held_out_names(found: FolderSplits) -> dict[str, list[File]]:
    """With no training file beside them, "validation.jsonl" and "test.jsonl" are splits only to an evaluation set."""
    named: dict[str, list[File]] = {}
    for file in found.files["train"]:
        named.setdefault(SPLIT_NAMES[named_split(found.listing.below(file.name)) or "train"], []).append(file)
    return found.files if found.has_card or "train" in named else named


def _all_files(found: FolderSplits, is_a_set: bool) -> list[File]:
    """Return the files of a folder that is evaluated whole."""
    listing, training = found.listing, found.files.get("train", [])
    if len(found.files) > 1 and (found.has_card or is_a_set):
        raise ConfigError(
            f"{listing.label} holds files of several splits ({', '.join(found.files)}), which would all be used as "
            f"one. Name the files of one with a glob{', or set split' if is_a_set else ''}."
        )
    if len(found.files) > 1 and any(named_split(listing.below(file.name)) == "train" for file in training):
        raise several_splits(listing, found.folder.splits)
    kept = {file for files in found.files.values() for file in files}
    return [file for file in listing.files if file in kept]


def _refuse_shared_files(splits: Mapping[Split, Sequence[File]]) -> None:
    seen: dict[str, Split] = {}
    for split, files in splits.items():
        for file in files:
            if (other := seen.setdefault(_real(file), split)) != split:
                both = f"{PATH_OPTIONS[other]} and {PATH_OPTIONS[split]}"
                raise ConfigError(f"{file.name} is in both {both}. Narrow one of them to leave it out.")


def _real(file: File) -> str:
    return file.key if file.remote else os.path.realpath(file.location)
