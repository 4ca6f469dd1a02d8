"""What a checkpoint knows about its data, and what changed since."""

import codecs
from collections.abc import Iterator, Mapping
from typing import Any

from lm_datamodule.cache.notes import content_key
from lm_datamodule.config import members_of
from lm_datamodule.errors import brief
from lm_datamodule.loading.data import Data

_LISTED_FILES = 100  # up to here, a state can say which file changed
_HASHES = ("tokenizer", "chat_template")
_COUNTS = ("tokens", "rows", "targets")


def identify(data: Data) -> dict[str, dict[str, Any]]:
    """For each source, all that decides its training rows and their order. Names of files play no part."""
    options, sources = data.context.options, members_of(data.source)
    identities = {}
    for name, member in data.members.items():
        train = member.splits["train"]
        digests = [digest for _, digest in train.collection.contents]
        identities[name] = {
            "backend": sources[name].backend,
            "files": {"count": len(digests), "hash": content_key(digests), "first": _short(digests)},
            "encoding": codecs.lookup(sources[name].encoding).name.removesuffix("-sig"),
            "seq_len": options.seq_len,
            "shuffle": options.shuffle,
            "seed": options.seed if options.shuffle else None,
            **member.identity,
            "tokens": train.stream.size,
            "rows": train.rows.count,
        }
    return identities


def _short(digests: list[str]) -> str:
    return " ".join(digest[:8] for digest in digests[:_LISTED_FILES])


def differences(saved: Mapping[str, Mapping[str, Any]], data: Data) -> Iterator[str]:
    """In words. A mix's sources may come and go."""
    now = identify(data)
    if ("" in saved) != ("" in now):
        yield "the source was a Mix and is now a single one" if "" in now else "the source is now a Mix"
    for name in (name for name in now if name in saved):
        old, new = saved[name], now[name]
        changed = [key for key in old if old[key] != new.get(key)]
        causes = ["backend"] if "backend" in changed else [key for key in changed if key not in _COUNTS] or changed
        if (
            "seq_len" in causes
            and "stride" in causes
            and (old["stride"], new["stride"]) == (old["seq_len"], new["seq_len"])
        ):
            causes.remove("stride")
        for key in causes:
            if key == "files":
                problem = _changed_files(old[key], data.members[name].splits["train"].collection.contents)
            elif key in _HASHES:
                problem = f"the {key} is another"
            else:
                subject = f"the number of training {key}" if key in _COUNTS else key
                problem = f"{subject} was {brief(old[key])} and is now {brief(new.get(key))}"
            yield f'in source "{name}", {problem}' if name else problem


def _changed_files(old: Mapping[str, Any], contents: list[tuple[str, str]]) -> str:
    listed = contents[:_LISTED_FILES]
    first = next((file for (file, digest), was in zip(listed, old["first"].split()) if digest[:8] != was), None)
    counts = f"{old['count']} files then, {len(contents)} now"
    return f"the data changed ({counts}{f'; the first that differs is {first}' if first else ''})"
