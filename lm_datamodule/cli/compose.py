"""A command's config: a built-in group or the user's file, then the overrides."""

import argparse
import os
import re
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

from lm_datamodule import config
from lm_datamodule.base.errors import ConfigError, suggest
from lm_datamodule.base.garbage import rare_collections
from lm_datamodule.base.validation import check_names
from lm_datamodule.cache.store import Cache
from lm_datamodule.feed import Feed
from lm_datamodule.loading.placement import Placement
from lm_datamodule.options import Options

_SECTIONS = ("data", "trainer", "model", "ckpt_path")


def compose(arguments: argparse.Namespace) -> dict[str, Any]:
    """The sections, with "data" as the arguments of LMDataModule."""
    conf = Path(str(files("lm_datamodule_conf") / "train.yaml")).parent
    groups = [text.partition("=")[2] for text in arguments.overrides if _is_group(text)]
    overrides = [text for text in arguments.overrides if not _is_group(text)]
    whole = config.load_yaml(conf / "train.yaml")
    own = _own_config(arguments.config, groups) if arguments.config else {}
    if "data" not in own:
        group, known = (groups or ["demo"])[-1], sorted(path.stem for path in (conf / "data").glob("*.yaml"))
        if group not in known:
            raise ConfigError(f'There is no data group "{group}". {suggest(group, known)}')
        whole["data"] = config.load_yaml(conf / "data" / f"{group}.yaml")
    whole = config.merged(whole, own)
    for name in (text.lstrip("+~").partition("=")[0].partition(".")[0] for text in overrides if "=" in text):
        if name not in whole and (name == "source" or hasattr(Options, name)):
            raise ConfigError(f"Write data.{name} for {name}: the DataModule's options stand under data.")
        check_names([name], {**dict.fromkeys(_SECTIONS), **whole}, "The config")
    config.apply_overrides(whole, overrides)
    for name in _SECTIONS[:3]:
        if not isinstance(whole.get(name), dict):
            raise ConfigError(f"{name} must be a mapping of options. Override one at a time, as in {name}.KEY=VALUE.")
    source = whole["data"].get("source")
    if not groups and "data" not in own and isinstance(source, dict) and "path" not in source:
        source["path"] = _demo_corpus(Options(cache_dir=config.resolved(whole, "data").get("cache_dir")))
    sections = config.resolved({**whole, "_ours": {name: f"${{{name}}}" for name in _SECTIONS}}, "_ours")
    return {**sections, "data": config.data_arguments(sections["data"])}


def placed_feed(arguments: argparse.Namespace) -> tuple[Feed, Placement]:
    """For the commands that need no Lightning, and so start several times as fast.

    The placement has the ranks of --ranks, and the accumulation of the config's trainer.
    """
    with rare_collections():  # most of this is imports
        sections = compose(arguments)
        feed = Feed(**sections["data"])
    accumulate = sections["trainer"].get("accumulate_grad_batches", 1)
    return feed, Placement(ranks=getattr(arguments, "ranks", 1), accumulate=accumulate)


def wants_colour(arguments: argparse.Namespace) -> bool:
    is_suited = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return bool(arguments.color == "always" or (arguments.color == "auto" and is_suited))


def _is_group(override: str) -> bool:
    key, _, value = override.partition("=")
    return key.lstrip("+") == "data" and not value.startswith("{")


def _own_config(path: str, groups: list[str]) -> dict[str, Any]:
    """The file may hold the DataModule's options alone, or the sections, and may have a Hydra defaults list."""
    own = config.load_yaml(path)
    if "defaults" in own:
        import hydra

        try:
            with hydra.initialize_config_dir(str(Path(path).absolute().parent), version_base=None):
                own = config.as_mapping(hydra.compose(Path(path).name, [f"data={g}" for g in groups[-1:]]), False)
        except hydra.errors.HydraException as error:
            raise ConfigError(f"{path}: {str(error).splitlines()[0]}") from None
    elif groups and own.keys() & {"data", "source"}:
        raise ConfigError(f"{path} already says what the data is. Leave out data={groups[-1]}, or --config.")
    if not own:
        raise ConfigError(f"{path} is empty. Give it a source, or leave out --config.")
    if isinstance(data := own.get("data"), dict):
        # A top-level seed is common in Hydra apps, where it seeds the model.
        for name in (name for name in own if hasattr(Options, name) and name not in (*data, "seed")):
            raise ConfigError(f"{path}: {name} stands beside data, where it does nothing. Move it under data.")
    if "data" not in own and (options := {key: own.pop(key) for key in list(own) if key not in _SECTIONS}):
        own["data"] = options
    return own


def _demo_corpus(options: Options) -> str:
    """The prose of Python's own reference manual, which every installation has."""
    from pydoc_data.topics import topics

    cache = Cache(options.cache_dir)
    path = cache.root / f"demo-prose-{sys.version_info.major}.{sys.version_info.minor}.txt"
    if not path.exists():
        with cache.writing(), cache.lock("demo"):
            paragraphs = dict.fromkeys(" ".join(own.split()) for text in topics.values() for own in text.split("\n\n"))
            prose = [own for own in paragraphs if own.endswith(".") and not re.search(r"[|=*#>]|--", own)]
            path.with_suffix(".tmp").write_text("\n".join(prose), "utf-8")
            path.with_suffix(".tmp").replace(path)
    return str(path)
