"""The files of a data set on the Hub, at one commit. That takes a few API calls, however many files there are."""

import glob
import os
from typing import Any

from lm_datamodule.base import remote
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.urls import StorageOptions
from lm_datamodule.reading.cards import SplitPaths, Subset, cards_in, chosen_subset, data_among, is_taken, subsets_in
from lm_datamodule.reading.folder_errors import unclear_splits
from lm_datamodule.reading.folders import read_folder
from lm_datamodule.reading.paths import Listing, list_files, remote_matches
from lm_datamodule.reading.split_names import SPLIT_NAMES


def is_a_hub_name(dataset: Any) -> bool:
    return isinstance(dataset, str) and dataset.count("/") <= 1 and not os.path.exists(os.path.expanduser(dataset))


def hub_files(name: str, subset: str | None, revision: str | None, options: StorageOptions) -> dict[str, list[str]]:
    """Return the URLs or patterns of each split, as the data set's card lists them or else as its files are named."""
    if "/" not in name:
        raise ConfigError(
            f'dataset={name!r} is no folder here. For the Hub, write its owner too, as in "owner/{name}".'
        )
    root = remote.hub_folder(name, revision, options)
    cards = cards_in(root, options)
    subsets = subsets_in(cards) or {"default": Subset("", {}, True)}
    chosen = chosen_subset(f"dataset={name!r}", subsets, subset)
    if not chosen.patterns:
        return _splits_by_names(name, f"{root}/{chosen.folder}".rstrip("/"), options)
    splits = {split: _paths_of(patterns, root, options) for split, patterns in chosen.patterns.items()}
    if not any(splits.values()):
        raise DataError(f"The card of dataset={name!r} matches no data file. Name them: path={root + '/...'!r}.")
    if not cards[-1].name.endswith(".md") and not subsets_in(cards[:-1]):
        for paths in splits.values():
            paths.cardless_path = f"{root}/**/*"
    return {split: paths for split, paths in splits.items() if paths}


def _paths_of(patterns: list[str], root: str, options: StorageOptions) -> SplitPaths:
    """Return the URLs for a split's patterns. One that matches only data stays a glob, which is quicker to list."""
    matches = {pattern: [pattern] for pattern in patterns}
    for pattern in filter(glob.has_magic, patterns):
        found = remote_matches(f"{root}/{pattern}", options)
        matches[pattern] = [file.location.removeprefix(f"{root}/") for file in found]
    data = data_among([name for pattern, names in matches.items() for name in names if is_taken(name, pattern)])
    paths = SplitPaths()
    for pattern in patterns:
        kept = [name for name in matches[pattern] if name in data and is_taken(name, pattern)]
        paths.extend(f"{root}/{name}" for name in ([pattern] if kept and kept == matches[pattern] else kept))
        paths.left_out += [f"{root}/{name}" for name in matches[pattern] if name not in data]
    return paths


def _splits_by_names(name: str, root: str, options: StorageOptions) -> dict[str, list[str]]:
    """Return the URLs of each split of a data set whose card lists no files."""
    listing = _list(root, options)
    folder = read_folder(listing, wanted="text", are_binary=lambda files: [False] * len(files))
    if folder.is_text:
        raise DataError(
            f"The card of dataset={name!r} does not say which files are data. Name them: path={root + '/...'!r}."
        )
    if folder.doubts:
        raise unclear_splits(listing, folder, listing.files)
    splits: dict[str, list[str]] = {}
    for split, files in folder.splits.items():
        taken = {file.location: is_taken(listing.below(file.name), "**") for file in files}
        if any(taken.values()):
            splits[SPLIT_NAMES[split]] = SplitPaths(filter(taken.get, taken), (url for url in taken if not taken[url]))
    return splits


def commit_in(url: str) -> str:
    """Return the commit in a URL that `hub_files` gave."""
    return url.partition("@")[2].partition("/")[0]


def hub_bytes(name: str, subset: str | None, revision: str | None, options: StorageOptions) -> int:
    """Return the size of all splits of a data set together."""
    splits = hub_files(name, subset, revision, options)
    return sum(file.size for urls in splits.values() for url in urls for file in _list(url, options).files)


def _list(url: str, options: StorageOptions) -> Listing:
    return list_files(url, "dataset", options, cache="", is_excluded=None, skips=False)
