"""The files of a data set on the Hub, at one commit. That takes a few API calls, however many files there are."""

import os
from typing import Any

from lm_datamodule.base import remote, storage
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.urls import StorageOptions
from lm_datamodule.reading.cards import Subset, chosen_subset, subsets_in
from lm_datamodule.reading.folder_errors import unclear_splits
from lm_datamodule.reading.folders import read_folder
from lm_datamodule.reading.paths import Listing, list_files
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
    card = storage.stat(f"{root}/README.md", options) if storage.exists(f"{root}/README.md", options) else None
    chosen = chosen_subset(f"dataset={name!r}", subsets_in(card) or {"default": Subset("", {}, True)}, subset)
    if chosen.patterns:
        return {split: [f"{root}/{pattern}" for pattern in patterns] for split, patterns in chosen.patterns.items()}
    root = f"{root}/{chosen.folder}".rstrip("/")
    listing = _list(root, options)
    folder = read_folder(listing, wanted="text", are_binary=lambda files: [False] * len(files))
    if folder.is_text:
        raise DataError(
            f"The card of dataset={name!r} does not say which files are data. Name them: path={root + '/...'!r}."
        )
    if folder.doubts:
        raise unclear_splits(listing, folder, listing.files)
    return {SPLIT_NAMES[split]: [file.location for file in files] for split, files in folder.splits.items()}


def commit_in(url: str) -> str:
    """Return the commit in a URL that `hub_files` gave."""
    return url.partition("@")[2].partition("/")[0]


def hub_bytes(name: str, subset: str | None, revision: str | None, options: StorageOptions) -> int:
    """Return the size of all splits of a data set together."""
    splits = hub_files(name, subset, revision, options)
    return sum(file.size for urls in splits.values() for url in urls for file in _list(url, options).files)


def _list(url: str, options: StorageOptions) -> Listing:
    return list_files(url, "dataset", options, cache="", is_excluded=None, skips=False)
