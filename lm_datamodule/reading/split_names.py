"""Which split the name of a file is for. Names are those below the folder, with "/" between their steps."""

import re
from collections.abc import Sequence

from lm_datamodule.corpus.splits import Split

_WORDS: dict[str, Split] = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val")
_WORDS |= {word + "set": split for word, split in _WORDS.items()}
_MAY_HOLD_ONE = re.compile("train|test|val|dev")
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def splits_by_name(names: Sequence[str], are_plain_text: Sequence[bool]) -> list[Split | None]:
    """For each file of a data folder. None where its name says nothing, and so it trains."""
    splits = list(map(named_split, names))
    if "train" not in splits:  # then only a table or a shard that is called nothing else is held out
        own_names = (name.rpartition("/")[2] for name in names)
        found = zip(splits, own_names, are_plain_text)
        splits = [_whole_word(name) if split and not is_plain else None for split, name, is_plain in found]
    return splits if None in splits or "train" in splits else [None] * len(names)


def named_split(name: str) -> Split | None:
    """The last step that is just a split word decides, as in "test/training_tips.txt".

    Or else the file's first word does, as in "train_without_test.txt", or else the last such word.
    """
    if not _MAY_HOLD_ONE.search(name.lower()):
        return None
    whole = map(_whole_word, reversed(name.split("/")))
    words = [*_WORD.findall(name.rpartition("/")[2])[:1], *reversed(_WORD.findall(name))]
    return next(filter(None, whole), None) or next(filter(None, (_WORDS.get(word.lower()) for word in words)), None)


def split_of_folder(name: str) -> Split | None:
    """That of the nearest subfolder that is called just a split word."""
    steps = name.split("/")[:-1] if _MAY_HOLD_ONE.search(name.lower()) else []
    return next(filter(None, map(_whole_word, reversed(steps))), None)


def _whole_word(step: str) -> Split | None:
    """As in "test.jsonl" or "test-00001-of-00004.parquet"."""
    stem = re.sub(r"(\.[a-z]\w*)?(\.(gz|bz2|xz|zstd?))?$", "", step.lower(), count=1)
    return _WORDS.get(re.sub(r"-of-|-[0-9a-f]{16}$|[-_.\d]", "", stem.removesuffix(".snappy")))
