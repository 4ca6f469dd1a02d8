"""A folder that is given as `dataset`: one from `save_to_disk`, or a download from the Hub."""

import os
from typing import Any

from lm_datamodule.base.errors import DataError
from lm_datamodule.reading.cards import SplitPaths, cards_in, data_among, subsets_in
from lm_datamodule.reading.file_names import BINARY_TABLES, extensions, is_card


def is_a_download(dataset: Any) -> bool:
    """Whether it names a folder of files, as the Hub has them."""
    return isinstance(dataset, str) and os.path.isdir(os.path.expanduser(dataset)) and not is_saved(dataset)


def downloaded_files(folder: str, subset: str | None) -> dict[str, list[str]] | None:
    """The files of each split, as the folder's card or else its layout gives them.

    None if only the card knows the names of some classes. Then `datasets` has to load it.
    """
    import datasets

    root = os.path.realpath(os.path.expanduser(folder))
    try:
        builder = datasets.load_dataset_builder(root, subset)
    except Exception as error:
        fix = f"Check subset, or read its files with path={folder + '/**/*'!r}."
        raise DataError(f"dataset={folder!r} cannot be loaded: {error} {fix}") from None
    if builder.name not in BINARY_TABLES and "ClassLabel" in str(builder.info.features):
        return None
    chosen = subsets_in(cards_in(root)).get(builder.config.name)
    spelt_out = {os.path.basename(path) for paths in chosen.patterns.values() for path in paths} if chosen else set()
    splits = {str(split): _only_data(paths, spelt_out) for split, paths in builder.config.data_files.items()}
    return {split: paths for split, paths in splits.items() if paths}


def _only_data(paths: list[str], spelt_out: set[str]) -> SplitPaths:
    """Leave out files such as "LICENSE.txt" and "a.jsonl.md5", which `datasets` fails on or reads as rows."""
    names = list(map(os.path.basename, paths))
    data = data_among([name for name in names if name in spelt_out or not is_card(name, extensions(name)[0])])
    kept = [path for path, name in zip(paths, names) if name in data]
    return SplitPaths(kept, left_out=[path for path, name in zip(paths, names) if name not in data])


def is_saved(folder: str) -> bool:
    return any(os.path.exists(os.path.join(os.path.expanduser(folder), f)) for f in ("state.json", "dataset_dict.json"))
