"""What the card of a data set says of its files: the YAML at the top of its README."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

from lm_datamodule.base.errors import ConfigError, DataError, suggest
from lm_datamodule.base.storage import File


class Subset(NamedTuple):
    """One of a card's `configs`."""

    folder: str
    """The subset's folder below the data set's, with a final "/". It may be empty."""
    patterns: dict[str, list[str]]
    """Each split's globs, from the data set's folder. With none, the names of the files give the splits."""
    is_default: bool


def subsets_in(card: File | None) -> dict[str, Subset]:
    """Return the subsets that the card lists, by name."""
    if card is None:
        return {}
    text = card.read(0, card.size).decode("utf-8-sig", "replace").lstrip()
    header = text.removeprefix("---").partition("\n---")[0]
    if not text.startswith("---") or not re.search(r"(?m)^configs *:", header):
        return {}
    try:
        configs = yaml.load(header, getattr(yaml, "CSafeLoader", yaml.SafeLoader)).get("configs") or []
        return {str(config["config_name"]): _parse_subset(config) for config in configs if not isinstance(config, str)}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise DataError(
            f"{card.name} starts with malformed YAML or configs. Fix it, or name the data set's files with a glob."
        ) from None


def chosen_subset(label: str, subsets: Mapping[str, Subset], name: str | None) -> Subset:
    defaults = [key for key, subset in subsets.items() if subset.is_default or len(subsets) == 1]
    if name is None and not defaults:
        raise ConfigError(f"{label} has several subsets. Set subset, or name the files of one. {suggest('', subsets)}")
    if name is not None and name not in subsets:
        raise ConfigError(f'{label} has no subset "{name}". {suggest(name, subsets)}')
    return subsets[name or defaults[0]]


def _parse_subset(config: Mapping[str, Any]) -> Subset:
    """`data_files` is a pattern, a list of them, or a list of splits that each have one of those as "path"."""
    folder, data_files = config.get("data_dir") or "", config.get("data_files") or []
    folder = "".join(f"{step}/" for step in folder.split("/") if step not in ("", "."))
    patterns: dict[str, list[str]] = defaultdict(list)
    for entry in data_files if isinstance(data_files, list) else [data_files]:
        split, paths = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        paths = [paths] if isinstance(paths, str) else paths
        patterns[str(split)] += [folder + path.removeprefix("./") for path in paths]
    return Subset(folder, dict(patterns), bool(config.get("default")) or config["config_name"] == "default")
