"""Where in a file its tokens are."""

from dataclasses import dataclass
from typing import Self

from lm_datamodule.base.storage import File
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

    @classmethod
    def cached(cls, name: str, entry: Entry) -> Self:
        at = entry.manifest["arrays"]["tokens"]
        return cls(name, File(str(entry.path), entry.manifest["bytes"], ""), at["offset"], at["count"], at["dtype"])
