"""What the card of a data set says of its files: the YAML at the top of its README, and in `.huggingface.yaml`.

`datasets` is imported only once a card lists subsets, since that takes a second.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from lm_datamodule.base import storage
from lm_datamodule.base.errors import ConfigError, DataError, suggest
from lm_datamodule.base.storage import File
from lm_datamodule.base.urls import StorageOptions
from lm_datamodule.reading.file_names import extensions, is_card, is_named_as_data

CARD_NAMES = ("README.md", ".huggingface.yaml")
"""The files that make up a card. The `configs` of the second replace those of the first."""


class Subset(NamedTuple):
    """One of a card's `configs`."""

    folder: str
    """The subset's folder below the data set's, with a final "/". It may be empty."""
    patterns: dict[str, list[str]]
    """Each split's globs, from the data set's folder. With none, the names of the files give the splits."""
    is_default: bool


class SplitPaths(list[str]):
    """The paths of one split of a data set, which remember the files that were left out as no data."""

    def __init__(self, paths: Iterable[str] = (), left_out: Iterable[str] = ()) -> None:
        super().__init__(paths)
        self.left_out = list(left_out)
        self.cardless_path: str | None = None
        """Where `.huggingface.yaml` alone has decided, the value of `path` that goes by the names of the files."""


def cards_in(folder: str, options: StorageOptions = None) -> list[File]:
    """Return the files of a folder's card, without listing the folder."""
    locations = (f"{folder.rstrip('/')}/{name}" for name in CARD_NAMES)
    return [storage.stat(location, options) for location in locations if storage.exists(location, options)]


def subsets_in(cards: Sequence[File]) -> dict[str, Subset]:
    """Return the subsets that a card lists, by name."""
    for card in reversed(cards):
        text = _yaml_of(card)
        try:
            if "configs" in (settings := yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}):
                configs = [config for config in settings["configs"] or [] if not isinstance(config, str)]
                return {str(config["config_name"]): _parse_subset(config) for config in configs}
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
            raise DataError(
                f"{card.name} starts with malformed YAML or configs. Fix it, or name the data set's files with a glob."
            ) from None
    return {}


def chosen_subset(label: str, subsets: Mapping[str, Subset], name: str | None) -> Subset:
    defaults = [key for key, subset in subsets.items() if subset.is_default or len(subsets) == 1]
    if name is None and len(defaults) != 1:
        raise ConfigError(f"{label} has several subsets. Set subset, or name the files of one. {suggest('', subsets)}")
    if name is not None and name not in subsets:
        raise ConfigError(f'{label} has no subset "{name}". {suggest(name, subsets)}')
    return subsets[name or defaults[0]]


def is_taken(name: str, pattern: str) -> bool:
    """Return whether a card's pattern takes a file that it matches. Both start from the data set's folder.

    As in `datasets`, a wildcard passes over settings, and over folders such as `__pycache__`. It also passes over
    licences and checksums, which `datasets` would read as rows if their extension allowed.
    """
    from datasets.data_files import FILES_TO_IGNORE

    if f"/{name.rpartition('/')[0]}".count("/__") != f"/{pattern.rpartition('/')[0]}".count("/__"):
        return False
    file_name = name.rpartition("/")[2]
    is_spelt_out = file_name == pattern.rpartition("/")[2]
    return is_spelt_out or not (file_name in FILES_TO_IGNORE or is_card(name, extensions(name)[0]))


def data_among(names: Sequence[str]) -> set[str]:
    """Return the tables and .txt files among the files that a card takes. If it has none, all of them are data."""
    return set(filter(is_named_as_data, names)) or set(names)


def _yaml_of(card: File) -> str:
    """Return a card's YAML. That of a README is left out unless it may list subsets."""
    text = card.read(0, card.size).decode("utf-8-sig", "replace").lstrip()
    if card.name.endswith(".md"):
        header = text.removeprefix("---").partition("\n---")[0]
        text = header if text.startswith("---") and re.search(r"""(?m)^["']?configs["']? *:""", header) else ""
    return text


def _parse_subset(config: Mapping[str, Any]) -> Subset:
    """`data_files` is a pattern, a list of them, or a list of splits that each have one of those as "path"."""
    from datasets.data_files import sanitize_patterns

    folder, data_files = config.get("data_dir") or "", config.get("data_files")
    folder = "".join(f"{step}/" for step in folder.split("/") if step not in ("", "."))
    splits = sanitize_patterns(data_files if isinstance(data_files, list) else [data_files]) if data_files else {}
    patterns = {split: [folder + path.removeprefix("./") for path in paths] for split, paths in splits.items()}
    return Subset(folder, patterns, bool(config.get("default")) or config["config_name"] == "default")
