"""A folder as a data set: its files under the names of their splits, as its card or else their own names give them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.storage import File
from lm_datamodule.reading.cards import Subset, chosen_subset, subsets_in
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
    """Its card has chosen the files. `unlisted` has those that it does not give this subset."""
    unlisted: list[File] = dataclasses.field(default_factory=list)


def folder_splits(listing: Listing, subset: str | None, read_folder: Callable[[Listing], Folder]) -> FolderSplits:
    """A card is passed over if it matches no file, and so is each of its subsets."""
    subsets = subsets_in(listing.card)
    names = [listing.below(file.name) for file in listing.files] if subsets else []
    # A card may list hundreds of subsets, so only as many are matched as it takes to choose.
    wanted = {name: found for name, found in subsets.items() if (name == subset if subset else found.is_default)}
    present = _with_files(wanted, names) or _with_files(subsets, names)
    if not present:
        if subset is not None:
            raise ConfigError(f"{listing.label} has no card whose subsets match its files. Leave out subset.")
        return _by_names(listing, read_folder)
    with card_may_be_passed_over(listing):
        chosen = chosen_subset(listing.label, present, subset)
    matches = _matches(chosen, names)
    numbers = {number for found in matches.values() for number in found}
    path, folder = (f"{start}/{chosen.folder}".rstrip("/") for start in (listing.path.rstrip("/"), listing.folder))
    files = [listing.files[number] for number in sorted(numbers)]
    found = _by_names(dataclasses.replace(listing, path=path, folder=folder, files=files), read_folder)
    others = (file for number, file in enumerate(listing.files) if number not in numbers)
    found.has_card, found.unlisted = True, [file for file in others if file != listing.card]
    if chosen.patterns:
        data = {file for files in found.files.values() for file in files}
        by_split = {
            split: [listing.files[n] for n in own if listing.files[n] in data] for split, own in matches.items()
        }
        found.files, found.folder.doubts = {split: files for split, files in by_split.items() if files}, {}
    return found


def _by_names(listing: Listing, read_folder: Callable[[Listing], Folder]) -> FolderSplits:
    folder = read_folder(listing)
    return FolderSplits({SPLIT_NAMES[split]: files for split, files in folder.splits.items()}, listing, folder)


def _with_files(subsets: dict[str, Subset], names: list[str]) -> dict[str, Subset]:
    return {name: subset for name, subset in subsets.items() if any(_matches(subset, names).values())}


def _matches(subset: Subset, names: list[str]) -> dict[str, list[int]]:
    """The numbers of each split's files. A subset that only names a folder has them all under ""."""
    found = {}
    for split, patterns in (subset.patterns or {"": [subset.folder + "**"]}).items():
        matchers = map(glob_matcher, patterns)
        found[split] = list(dict.fromkeys(n for matches in matchers for n, name in enumerate(names) if matches(name)))
    return found
