"""Turns YAML, mappings and overrides into plain options."""

import dataclasses
import io
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from omegaconf import Container, OmegaConf, SCMode
from omegaconf.errors import OmegaConfBaseException

from lm_datamodule.base import storage, urls
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.validation import check_names, plain
from lm_datamodule.options import Options
from lm_datamodule.sources.source import Source

_HYDRA_KEYS = ("_target_", "_convert_", "_recursive_")


def load_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a YAML file. Interpolations are left for `resolved`, so that overrides reach them."""
    import yaml

    try:
        file: Any = os.fspath(path)
        if urls.is_url(file):
            file, path = io.TextIOWrapper(storage.stat(file).open(), "utf-8"), urls.redact(file)
        config = OmegaConf.to_container(OmegaConf.load(file))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes the line, which may hold a secret
        problem = f", line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else f": {type(error).__name__}"
        raise ConfigError(f"{path}{problem}. It must be YAML, saved as UTF-8.") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{path} must hold a mapping of options, not a list.")
    return {str(key): value for key, value in config.items()}


def arguments(config: Any, overrides: Iterable[str]) -> dict[str, Any]:
    """Return the arguments of LMDataModule from a YAML file or a mapping. They may stand under `data`."""
    is_path = isinstance(config, str | os.PathLike)
    if not is_path and not isinstance(config, Mapping):
        raise ConfigError(f"A config must be a path or a mapping, not a {type(config).__name__}.")
    # Part of a larger OmegaConf config may refer to the rest, which is out of reach once it is copied.
    is_part = isinstance(config, Container) and config._get_parent() is not None
    whole = load_yaml(config) if is_path else as_mapping(config, resolve=is_part)
    is_nested = "source" not in whole and isinstance(whole.get("data"), dict)
    apply_overrides(whole["data"] if is_nested else whole, overrides)
    return data_arguments(resolved(whole, "data" if is_nested else ""))


def data_arguments(options: Mapping[Any, Any]) -> dict[str, Any]:
    found = {str(key): value for key, value in options.items() if key not in _HYDRA_KEYS}
    check_names(found, ["source", *(field.name for field in dataclasses.fields(Options))], "LMDataModule")
    if "source" not in found:
        raise ConfigError("The config needs a source, such as source: {backend: text, path: corpus/}.")
    return found


def as_mapping(config: Any, resolve: bool) -> Any:
    """Convert a config to plain containers, with sources as mappings, so that overrides can reach into them."""
    if isinstance(config, Container):
        try:
            # hydra.utils.instantiate hands over a source object as such a container, which remembers its class.
            mode = SCMode.INSTANTIATE if resolve else SCMode.DICT
            config = OmegaConf.to_container(
                config, resolve=resolve, throw_on_missing=resolve, structured_config_mode=mode
            )
        except OmegaConfBaseException as error:
            raise _unresolved(error) from None
    if isinstance(config, Source):
        config = config.as_mapping()
    if isinstance(config, Mapping) and not type(config).__module__.startswith("datasets"):
        return {key: as_mapping(value, resolve) for key, value in config.items()}
    return plain(config)


def apply_overrides(config: dict[str, Any], overrides: Iterable[str]) -> None:
    """Change the config in place. The grammar is Hydra's, except that a key need not exist, so `+` is never needed."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    parser = OverridesParser.create()
    for text in [overrides] if isinstance(overrides, str) else overrides:
        key = text.partition("=")[0]
        try:
            (override,) = parser.parse_overrides([text])
            is_single = not override.is_sweep_override()
        except HydraException:
            is_single = False
        if not is_single:
            raise ConfigError(
                f"The override of {urls.redact(key)!r} cannot be read. Write key=value, and quote a value that has "
                f"""spaces or punctuation twice, as in "sep_token='<|sep|>'"."""
            )
        try:
            _apply_override(config, override)
        except (LookupError, TypeError, ValueError):
            raise ConfigError(f"{key} leads nowhere in the config. Check each part of the name.") from None


def _apply_override(node: Any, override: Any) -> None:
    *steps, last = override.key_or_group.split(".")
    for step in steps:
        if isinstance(node, dict) and node.get(step) is None:
            node[step] = {}
        node = node[int(step) if isinstance(node, list) else step]
    slot = int(last) if isinstance(node, list) else last
    if override.is_delete():
        del node[slot]
    else:
        node[slot] = merged(node.get(slot) if isinstance(node, dict) else None, override.value())


def merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return new


def resolved(config: Mapping[str, Any], key: str = "") -> Any:
    """Return the config, or its part under `key`, with `${...}` filled in. Objects pass through untouched."""
    objects: dict[str, Any] = {}  # OmegaConf cannot hold them, so names stand in for them

    def hide(value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        name = f"<object {len(objects)}>"
        objects[name] = value
        return name

    def show(value: Any) -> Any:
        return objects.get(value, value) if isinstance(value, str) else value

    try:
        whole = OmegaConf.create(_map_leaves(hide, config))
        return _map_leaves(show, as_mapping(whole[key] if key else whole, resolve=True))
    except OmegaConfBaseException as error:
        raise _unresolved(error) from None


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function inside plain dicts and lists. A subclass of either, such as a DatasetDict, is a leaf."""
    if type(value) is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if type(value) is list:
        return [_map_leaves(function, item) for item in value]
    return function(value)


def _unresolved(error: OmegaConfBaseException) -> ConfigError:
    if "Missing mandatory value" in str(error):
        return ConfigError(f"{error.full_key} needs a value. Add {error.full_key}=... to the overrides.")
    return ConfigError(
        f"{error.full_key}: {str(error).splitlines()[0]}. To write ${{ as text, put a backslash before it."
    )
