"""A folder that is given as `dataset`: one from `save_to_disk`, or a download from the Hub."""

import os
from typing import Any

from lm_datamodule.base.errors import DataError
from lm_datamodule.reading.file_names import BINARY_TABLES


def is_a_download(dataset: Any) -> bool:
    """Whether it names a folder of files, as the Hub has them."""
    return isinstance(dataset, str) and os.path.isdir(os.path.expanduser(dataset)) and not is_saved(dataset)


def downloaded_files(folder: str, subset: str | None) -> dict[str, list[str]] | None:
    """The files of each split, as the folder's card or else its layout gives them.

    None if only the card knows the names of some classes. Then `datasets` has to load it.
    """
    import datasets

    try:
        builder = datasets.load_dataset_builder(os.path.abspath(os.path.expanduser(folder)), subset)
    except Exception as error:
        fix = f"Check subset, or read its files with path={folder + '/**/*'!r}."
        raise DataError(f"dataset={folder!r} cannot be loaded: {error} {fix}") from None
    if builder.name not in BINARY_TABLES and "ClassLabel" in str(builder.info.features):
        return None
    return {str(split): list(found) for split, found in builder.config.data_files.items()}


def is_saved(folder: str) -> bool:
    return any(os.path.exists(os.path.join(os.path.expanduser(folder), f)) for f in ("state.json", "dataset_dict.json"))
