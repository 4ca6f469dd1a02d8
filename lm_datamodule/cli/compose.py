"""A command's config: a built-in group or the user's file, then the overrides."""

import argparse
import re
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

from lm_datamodule import config
from lm_datamodule.base.errors import ConfigError, suggest
from lm_datamodule.base.validation import check_names
from lm_datamodule.cache.store import Cache
from lm_datamodule.options import Options

_SECTIONS = ("data", "trainer", "model", "ckpt_path")


def compose(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the config's sections, with "data" as the arguments of LMDataModule."""
    conf = Path(str(files("lm_datamodule_conf") / "train.yaml")).parent
    groups = [text.partition("=")[2] for text in arguments.overrides if _is_group(text)]
    overrides = [text for text in arguments.overrides if not _is_group(text)]
    whole = config.load_yaml(conf / "train.yaml")
    from_user = _read_user_config(arguments.config, groups) if arguments.config else {}
    if "data" not in from_user:
        whole["data"] = _read_group(conf / "data", groups[-1] if groups else "demo")
    whole = config.merged(whole, from_user)
    _check_section_names(overrides, whole)
    config.apply_overrides(whole, overrides)
    for name in ("data", "trainer", "model"):
        if not isinstance(whole.get(name), dict):
            raise ConfigError(f"{name} must be a mapping of options. Override one at a time, as in {name}.KEY=VALUE.")
    source, is_demo = whole["data"].get("source"), not groups and "data" not in from_user
    if is_demo and isinstance(source, dict) and "path" not in source:
        source["path"] = _demo_corpus(Options(cache_dir=config.resolved(whole, "data").get("cache_dir")))
    # Only these sections are resolved, since a user's other ones may need resolvers that only their app has.
    sections = config.resolved({**whole, "_ours": {name: f"${{{name}}}" for name in _SECTIONS}}, "_ours")
    return {**sections, "data": config.data_arguments(sections["data"])}


def _read_group(folder: Path, group: str) -> dict[str, Any]:
    known = sorted(path.stem for path in folder.glob("*.yaml"))
    if group not in known:
        raise ConfigError(f'There is no data group "{group}". {suggest(group, known)}')
    return config.load_yaml(folder / f"{group}.yaml")


def _check_section_names(overrides: list[str], whole: dict[str, Any]) -> None:
    keys = [text.lstrip("+~").partition("=")[0] for text in overrides if "=" in text]
    for key in keys:
        name = key.partition(".")[0]
        if name not in whole and (name == "source" or hasattr(Options, name)):
            raise ConfigError(f"Write data.{name} for {name}: the DataModule's options stand under data.")
        check_names([name], {**dict.fromkeys(_SECTIONS), **whole}, "The config")


def _is_group(override: str) -> bool:
    key, _, value = override.partition("=")
    return key.lstrip("+") == "data" and not value.startswith("{")


def _read_user_config(path: str, groups: list[str]) -> dict[str, Any]:
    """The file may hold the DataModule's options alone, or the sections, and may have a Hydra defaults list."""
    content = config.load_yaml(path)
    if "defaults" in content:
        content = _compose_with_hydra(path, groups)
    elif groups and content.keys() & {"data", "source"}:
        raise ConfigError(f"{path} already says what the data is. Leave out data={groups[-1]}, or --config.")
    if not content:
        raise ConfigError(f"{path} is empty. Give it a source, or leave out --config.")
    if "data" not in content:
        options = {key: content.pop(key) for key in list(content) if key not in _SECTIONS}
        return {**content, "data": options} if options else content
    if isinstance(content["data"], dict):
        for name in content:
            # A top-level seed is common in Hydra apps, where it seeds the model.
            if hasattr(Options, name) and name not in content["data"] and name != "seed":
                raise ConfigError(f"{path}: {name} stands beside data, where it does nothing. Move it under data.")
    return content


def _compose_with_hydra(path: str, groups: list[str]) -> dict[str, Any]:
    import hydra

    try:
        with hydra.initialize_config_dir(str(Path(path).absolute().parent), version_base=None):
            overrides = [f"data={groups[-1]}"] if groups else []
            return dict(config.as_mapping(hydra.compose(Path(path).name, overrides), False))
    except hydra.errors.HydraException as error:
        raise ConfigError(f"{path}: {str(error).splitlines()[0]}") from None


def _demo_corpus(options: Options) -> str:
    """Return the path of a file with the prose of Python's reference manual, which every installation has."""
    from pydoc_data.topics import topics

    cache = Cache(options.cache_dir)
    path = cache.root / f"demo-prose-{sys.version_info.major}.{sys.version_info.minor}.txt"
    if not path.exists():
        with cache.writing(), cache.lock("demo"):
            paragraphs = "\n\n".join(topics.values()).split("\n\n")
            lines = dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs)
            prose = [line for line in lines if line.endswith(".") and not re.search(r"[|=*#>]|--", line)]
            path.with_suffix(".tmp").write_text("\n".join(prose), "utf-8")
            path.with_suffix(".tmp").replace(path)
    return str(path)
