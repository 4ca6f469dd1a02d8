"""Which split the name of a file is for. Names are those below the folder, with "/" between their steps."""

import re
from collections.abc import Sequence

from lm_datamodule.corpus.splits import Split

PATH_OPTIONS: dict[Split, str] = {"train": "path", "val": "val_path", "test": "test_path"}
SPLIT_NAMES: dict[Split, str] = {"train": "train", "val": "validation", "test": "test"}
"""As data sets call them."""

_WORDS: dict[str, Split] = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val")
_WORDS |= {word + "set": split for word, split in _WORDS.items()}
_MAY_HOLD_ONE = re.compile("train|test|val|dev")
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def splits_by_name(names: Sequence[str], are_plain_text: Sequence[bool]) -> tuple[list[Split | None], dict[int, Split]]:
    """The split of each file of a data folder, or None where its name says nothing. And those that are in doubt.

    The name of a plain text may be a title, as in "The Turing Test.txt", so it takes more to hold one out.
    """
    splits, doubts = list(map(named_split, names)), dict[int, Split]()
    folders = list(map(_split_of_folder, names)) if "train" in splits else []
    if any({split, folder} <= {None, "train"} for split, folder in zip(splits, folders)):  # some file trains anyway
        splits = [folder if split == "train" and folder else split for split, folder in zip(splits, folders)]
    training = {_without_split_words(name) for name, split in zip(names, splits) if split == "train"}
    for number, (name, split, is_plain) in enumerate(zip(names, splits, are_plain_text)):
        if split in (None, "train") or split == _split_of_folder(name) or _without_split_words(name) in training:
            continue
        is_called_just_so = _whole_word(name.rpartition("/")[2]) is not None
        if split and is_plain and (training or is_called_just_so) and len(names) > 1:
            doubts[number] = split
        if not training and (is_plain or not is_called_just_so):
            splits[number] = None
    return splits if None in splits or training else [None] * len(names), doubts


def named_split(name: str) -> Split | None:
    """The last step that is just a split word decides, as in "test/training_tips.txt".

    Or else the file's first word does, as in "train_without_test.txt", or else the last such word.
    """
    if not _MAY_HOLD_ONE.search(name.lower()):
        return None
    whole = map(_whole_word, reversed(name.split("/")))
    words = [*_WORD.findall(name.rpartition("/")[2])[:1], *reversed(_WORD.findall(name))]
    return next(filter(None, whole), None) or next(filter(None, (_WORDS.get(word.lower()) for word in words)), None)


def _split_of_folder(name: str) -> Split | None:
    """That of the nearest subfolder that is called just a split word. A folder has no extension, as in "dev.to"."""
    return next(filter(None, (_whole_word(f"{step}.x") for step in reversed(name.split("/")[:-1]))), None)


def _without_split_words(name: str) -> str:
    """The letters that are left."""
    return re.sub(r"[\W\d_]", "", _WORD.sub(lambda word: "" if word[0].lower() in _WORDS else word[0], name))


def _whole_word(step: str) -> Split | None:
    """As in "test.jsonl" or "test-00001-of-00004.parquet"."""
    stem = re.sub(r"(\.[a-z]\w*)?(\.(gz|bz2|xz|zstd?))?$", "", step.lower(), count=1)
    return _WORDS.get(re.sub(r"-of-|-[0-9a-f]{16}$|[-_.\d]", "", stem.removesuffix(".snappy")))
