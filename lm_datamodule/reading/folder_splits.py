"""A folder as a data set: its files by split, as its card lists them or else as they are named."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.storage import File
from lm_datamodule.reading.cards import Subset, chosen_subset, is_taken, subsets_in
from lm_datamodule.reading.folder_errors import card_may_be_passed_over
from lm_datamodule.reading.folders import Folder
from lm_datamodule.reading.paths import Listing
from lm_datamodule.reading.patterns import glob_matcher
from lm_datamodule.reading.split_names import SPLIT_NAMES


@dataclass
class FolderSplits:
    """The splits of a folder, by the names that the options `split`, `val_split` and `test_split` take."""

    files: dict[str, list[File]]
    listing: Listing
    folder: Folder
    """What `read_folder` made of `listing`."""
    has_card: bool = False
    """Whether the folder's card has chosen the files."""
    unlisted: list[File] = dataclasses.field(default_factory=list)
    """The files that the card does not give to the chosen subset."""


def folder_splits(listing: Listing, subset: str | None, read_folder: Callable[[Listing], Folder]) -> FolderSplits:
    """Divide a folder into splits. A subset that matches no file is passed over, and so is a card with only such."""
    subsets = subsets_in(listing.cards)
    names = [listing.below(file.name) for file in listing.files] if subsets else []
    # A card may list hundreds of subsets, so only as many are matched as it takes to choose.
    wanted = {name: found for name, found in subsets.items() if (name == subset if subset else found.is_default)}
    present = _subsets_with_files(wanted, names) or _subsets_with_files(subsets, names)
    if not present:
        if subset is not None:
            raise ConfigError(f"{listing.label} has no card whose subsets match its files. Leave out subset.")
        return _splits_by_names(listing, read_folder)
    with card_may_be_passed_over(listing):
        chosen = chosen_subset(listing.label, present, subset)
    return _splits_by_card(listing, chosen, _files_by_split(chosen, names), read_folder)


def _splits_by_card(
    listing: Listing, subset: Subset, matches: dict[str, list[int]], read_folder: Callable[[Listing], Folder]
) -> FolderSplits:
    listed = {number for numbers in matches.values() for number in numbers}
    subset_listing = dataclasses.replace(
        listing,
        path=f"{listing.path.rstrip('/')}/{subset.folder}".rstrip("/"),
        folder=f"{listing.folder}/{subset.folder}".rstrip("/"),
        files=[listing.files[number] for number in sorted(listed)],
        is_data_set=True,
    )
    found = _splits_by_names(subset_listing, read_folder)
    found.has_card = True
    found.unlisted = [file for n, file in enumerate(listing.files) if n not in listed and file not in listing.cards]
    if subset.patterns:  # then names only say which files are data, and the card gives each its split
        data = {file for files in found.files.values() for file in files}
        found.files, found.folder.doubts = {}, {}
        for split, numbers in matches.items():
            if files := [listing.files[n] for n in numbers if listing.files[n] in data]:
                found.files[split] = files
    return found


def _splits_by_names(listing: Listing, read_folder: Callable[[Listing], Folder]) -> FolderSplits:
    folder = read_folder(listing)
    return FolderSplits({SPLIT_NAMES[split]: files for split, files in folder.splits.items()}, listing, folder)


def _subsets_with_files(subsets: dict[str, Subset], names: list[str]) -> dict[str, Subset]:
    return {name: subset for name, subset in subsets.items() if any(_files_by_split(subset, names).values())}


def _files_by_split(subset: Subset, names: list[str]) -> dict[str, list[int]]:
    """Return the numbers of each split's files. A subset that only names a folder has them all under ""."""
    splits = subset.patterns or {"": [subset.folder + "**"]}
    return {split: [n for pattern in patterns for n in _files_of(pattern, names)] for split, patterns in splits.items()}


def _files_of(pattern: str, names: list[str]) -> list[int]:
    """Return the numbers of the files that one of a card's patterns takes."""
    try:
        matches = glob_matcher(pattern)
    except ValueError as error:
        raise DataError(f"A card lists {pattern!r}. {error}. Fix it, or name the files with a glob.") from None
    return [number for number, name in enumerate(names) if matches(name) and is_taken(name, pattern)]
