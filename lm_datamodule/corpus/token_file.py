"""Where in a file its tokens are."""

from dataclasses import dataclass, field, replace
from typing import Self

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.storage import File, stat
from lm_datamodule.cache.entry import Entry


@dataclass(frozen=True)
class TokenFile:
    """`count` tokens of `dtype`, from byte `offset` of a shard or a cache entry."""

    name: str
    """What messages call the file."""
    file: File
    offset: int
    count: int
    dtype: str
    cache_key: str | None = None
    """The key of its cache entry, or None for a user's shard."""
    held: Array | None = field(default=None, compare=False)
    """The tokens, mapped already, of an entry that may be evicted while it is in use."""

    @classmethod
    def cached(cls, name: str, entry: Entry) -> Self:
        layout = entry.manifest["arrays"]["tokens"]
        if entry.is_held:
            file = File(str(entry.path), entry.manifest["bytes"], "")
            return cls(name, file, 0, layout["count"], layout["dtype"], entry.path.stem, entry["tokens"])
        file = replace(stat(str(entry.path)), size=entry.manifest["bytes"], digest=entry.manifest["checksum"])
        return cls(name, file, layout["offset"], layout["count"], layout["dtype"], entry.path.stem)
