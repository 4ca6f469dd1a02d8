"""Where in a file its tokens are."""

from dataclasses import dataclass, replace
from typing import Self

from lm_datamodule.base.storage import File, stat
from lm_datamodule.cache.entry import Entry


@dataclass(frozen=True)
class TokenFile:
    """`count` tokens of `dtype`, from byte `offset` of a shard or a cache entry."""

    name: str
    """What messages call it."""
    file: File
    offset: int
    count: int
    dtype: str
    cache_key: str | None = None
    """None for a user's own shard."""

    @classmethod
    def cached(cls, name: str, entry: Entry) -> Self:
        at = entry.manifest["arrays"]["tokens"]
        file = replace(stat(str(entry.path)), size=entry.manifest["bytes"], digest=entry.manifest["checksum"])
        return cls(name, file, at["offset"], at["count"], at["dtype"], entry.path.stem)
