"""`lm-datamodule cache`: list or remove cache entries."""

import argparse

from lm_datamodule.base.errors import ConfigError, printable
from lm_datamodule.cache.store import Cache


def run_cache(arguments: argparse.Namespace) -> None:
    cache = Cache(arguments.cache_dir)
    manifests = cache.manifests()
    to_remove = set(manifests) if arguments.clear else set()
    for start in arguments.remove:
        found = [key for key in manifests if start and key.startswith(start)]
        if len(found) != 1:
            raise ConfigError(f"{len(found)} entries have a key that starts with {start!r}. Copy one from the list.")
        to_remove.update(found)
    for key in to_remove:
        cache.remove(key)
    if arguments.clear or arguments.remove:
        print(f"Removed {len(to_remove)} entries, {_megabytes(sum(manifests[key]['bytes'] for key in to_remove))}.")
        return
    for key, manifest in sorted(manifests.items(), key=lambda item: -item[1]["bytes"]):
        inputs = manifest.get("inputs", [""])
        part, parts = manifest.get("part", (1, 1))
        about = inputs[0] if len(inputs) == 1 else f"{inputs[0]} and {len(inputs) - 1} more"
        if parts > 1:
            about += f", part {part} of {parts}"
        print(printable(f"{key[:12]:12}  {_megabytes(manifest['bytes']):>14}  {manifest['kind']:13}  {about}".rstrip()))
    total = sum(manifest["bytes"] for manifest in manifests.values())
    print(f"{len(manifests)} entries, {_megabytes(total)} in {cache.root}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB"
