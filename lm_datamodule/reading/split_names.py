"""Tells from a file's name which split it is for. A name is the path below the folder, with "/" between its steps."""

import re
from collections.abc import Sequence

from lm_datamodule.corpus.splits import Split

PATH_OPTIONS: dict[Split, str] = {"train": "path", "val": "val_path", "test": "test_path"}
SPLIT_NAMES: dict[Split, str] = {"train": "train", "val": "validation", "test": "test"}
"""What data sets call each split."""

_WORDS: dict[str, Split] = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val")
_WORDS |= {word + "set": split for word, split in _WORDS.items()}
_MAY_NAME_A_SPLIT = re.compile("train|test|val|dev")
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def splits_by_name(names: Sequence[str], are_plain_text: Sequence[bool]) -> tuple[list[Split | None], dict[int, Split]]:
    """Return the split of each data file, or None where its name says nothing, and the files in doubt by number.

    The name of a plain text may be a title, as in "The Turing Test.txt", so it takes more to hold one out.
    """
    splits = _named_splits(names)
    training_names = {_without_split_words(name) for name, split in zip(names, splits) if split == "train"}
    doubts: dict[int, Split] = {}
    for number, (name, split, is_plain) in enumerate(zip(names, splits, are_plain_text)):
        if split is None or split == "train":
            continue
        if split == _split_of_folder(name) or _without_split_words(name) in training_names:
            continue  # its folder, or a training file of the same name, confirms it
        is_just_a_split_word = _split_of_step(name.rpartition("/")[2]) is not None
        if is_plain and (training_names or is_just_a_split_word) and len(names) > 1:
            doubts[number] = split
        if not training_names and (is_plain or not is_just_a_split_word):
            splits[number] = None
    if None not in splits and not training_names:  # no file would be left to train on
        return [None] * len(names), doubts
    return splits, doubts


def _named_splits(names: Sequence[str]) -> list[Split | None]:
    """Return each `named_split`. A file like "test/train.jsonl" goes by its folder, if another is left to train."""
    splits = list(map(named_split, names))
    if "train" not in splits:
        return splits
    folders = list(map(_split_of_folder, names))
    if any(split in (None, "train") and folder in (None, "train") for split, folder in zip(splits, folders)):
        return [folder if split == "train" and folder else split for split, folder in zip(splits, folders)]
    return splits


def named_split(name: str) -> Split | None:
    """Return the split that a name gives, if any.

    The last step that is just a split word decides, as in "test/training_tips.txt". Or else the file's first word
    does, as in "train_without_test.txt", or else the last split word.
    """
    if not _MAY_NAME_A_SPLIT.search(name.lower()):
        return None
    steps = name.split("/")
    for step in reversed(steps):
        if split := _split_of_step(step):
            return split
    for word in [*_WORD.findall(steps[-1])[:1], *reversed(_WORD.findall(name))]:
        if split := _WORDS.get(word.lower()):
            return split
    return None


def _split_of_folder(name: str) -> Split | None:
    """Return the split of the nearest subfolder that is called just a split word."""
    for folder in reversed(name.split("/")[:-1]):
        if split := _split_of_step(f"{folder}.x"):  # so that the end of "dev.to" is not taken for an extension
            return split
    return None


def _without_split_words(name: str) -> str:
    """Return the name's letters, without any split word."""
    return re.sub(r"[\W\d_]", "", _WORD.sub(lambda word: "" if word[0].lower() in _WORDS else word[0], name))


def _split_of_step(step: str) -> Split | None:
    """Return the split of a step that is just a split word, such as "test.jsonl" or "test-00001-of-00004.parquet"."""
    stem = re.sub(r"(\.[a-z]\w*)?(\.(gz|bz2|xz|zstd?))?$", "", step.lower(), count=1)
    return _WORDS.get(re.sub(r"-of-|-[0-9a-f]{16}$|[-_.\d]", "", stem.removesuffix(".snappy")))
