"""`lm-datamodule cache`: list or remove cache entries."""

import argparse

from lm_datamodule.base.errors import ConfigError, printable
from lm_datamodule.cache.store import Cache


def run(arguments: argparse.Namespace) -> None:
    cache = Cache(arguments.cache_dir)
    manifests = cache.manifests()
    doomed = set(manifests) if arguments.clear else set()
    for start in arguments.remove:
        found = [key for key in manifests if start and key.startswith(start)]
        if len(found) != 1:
            raise ConfigError(f"{len(found)} entries have a key that starts with {start!r}. Copy one from the list.")
        doomed.update(found)
    for key in doomed:
        cache.remove(key)
    if arguments.clear or arguments.remove:
        print(f"Removed {len(doomed)} entries, {_megabytes(sum(manifests[key]['bytes'] for key in doomed))}.")
        return
    for key, manifest in sorted(manifests.items(), key=lambda item: -item[1]["bytes"]):
        inputs, (part, parts) = manifest.get("inputs", [""]), manifest.get("part", (1, 1))
        about = inputs[0] if len(inputs) == 1 else f"{inputs[0]} and {len(inputs) - 1} more"
        if parts > 1:
            about += f", part {part} of {parts}"
        print(printable(f"{key[:12]:12}  {_megabytes(manifest['bytes']):>14}  {manifest['kind']:13}  {about}".rstrip()))
    print(f"{len(manifests)} entries, {_megabytes(sum(m['bytes'] for m in manifests.values()))} in {cache.root}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB"
