"""The files of a data set on the Hub, at one commit. That takes a few API calls, however many files there are."""

import os
from collections import defaultdict
from typing import Any

import yaml

from lm_datamodule.base import remote, storage
from lm_datamodule.base.errors import ConfigError, DataError, suggest
from lm_datamodule.base.urls import StorageOptions
from lm_datamodule.reading.folders import read_folder
from lm_datamodule.reading.paths import list_files

_SPLIT_NAMES = {"train": "train", "val": "validation", "test": "test"}


def is_a_hub_name(dataset: Any) -> bool:
    return isinstance(dataset, str) and dataset.count("/") <= 1 and not os.path.exists(os.path.expanduser(dataset))


def hub_files(name: str, subset: str | None, revision: str | None, options: StorageOptions) -> dict[str, list[str]]:
    """The URLs or patterns of each split, as the data set's card gives them, or else as its files are named."""
    if "/" not in name:
        raise ConfigError(
            f'dataset={name!r} is no folder here. For the Hub, write its owner too, as in "owner/{name}".'
        )
    root = remote.hub_folder(name, revision, options)
    configs = _card(f"{root}/README.md", options).get("configs") or [{"config_name": "default"}]
    try:
        config = _chosen(name, {str(own["config_name"]): own for own in configs}, subset)
        root = "/".join(filter(None, [root, config.get("data_dir", "").strip("/")]))
        patterns = _patterns(config.get("data_files") or [])
    except (AttributeError, KeyError, TypeError):
        raise DataError(
            f"The card of dataset={name!r} has a malformed configs. Name its files as path={root!r}."
        ) from None
    if patterns:
        return {split: [f"{root}/{pattern}" for pattern in own] for split, own in patterns.items()}
    listing = list_files(root, "dataset", options, "", None, False)
    folder = read_folder(listing, wanted="text", are_binary=lambda files: [False] * len(files))
    if folder.is_text:
        raise DataError(
            f"The card of dataset={name!r} does not say which files are data. Name them: path={root + '/...'!r}."
        )
    return {_SPLIT_NAMES[split]: [file.location for file in files] for split, files in folder.splits.items()}


def commit_in(url: str) -> str:
    """Of a URL that `hub_files` gave."""
    return url.partition("@")[2].partition("/")[0]


def hub_bytes(name: str, subset: str | None, revision: str | None, options: StorageOptions) -> int:
    """Of all its splits."""
    paths = (path for own in hub_files(name, subset, revision, options).values() for path in own)
    return sum(file.size for path in paths for file in list_files(path, "dataset", options, "", None, False).files)


def _card(url: str, options: StorageOptions) -> dict[str, Any]:
    """The YAML at the top of the README."""
    if not storage.exists(url, options):
        return {}
    file = storage.stat(url, options)
    before, _, rest = file.read(0, file.size).decode("utf-8-sig", "replace").lstrip().partition("---")
    try:
        card = None if before else yaml.load(rest.partition("\n---")[0], getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:
        raise DataError(f"{url} starts with malformed YAML. Name the data set's files as path.") from None
    return card if isinstance(card, dict) else {}


def _chosen(name: str, configs: dict[str, Any], subset: str | None) -> Any:
    defaults = [key for key, own in configs.items() if own.get("default") or key == "default" or len(configs) == 1]
    if subset is None and not defaults:
        raise ConfigError(f"dataset={name!r} has several subsets. Set subset. {suggest('', configs)}")
    if subset is not None and subset not in configs:
        raise ConfigError(f'dataset={name!r} has no subset "{subset}". {suggest(subset, configs)}')
    return configs[subset or defaults[0]]


def _patterns(data_files: Any) -> dict[str, list[str]]:
    """A card gives a pattern, a list of them, or a list of splits that each have one of those as "path"."""
    patterns: dict[str, list[str]] = defaultdict(list)
    for entry in data_files if isinstance(data_files, list) else [data_files]:
        split, paths = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        patterns[str(split)] += [paths] if isinstance(paths, str) else paths
    return patterns
