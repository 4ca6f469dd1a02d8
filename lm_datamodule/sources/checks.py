"""Whether the open data is enough for a batch, and whether the disk is enough for the data."""

import shutil

from lm_datamodule.base.errors import ConfigError, counted
from lm_datamodule.cache.store import Cache
from lm_datamodule.options import Options
from lm_datamodule.rows.windows import Windows
from lm_datamodule.sources.opened import OpenSplit


def shortage(train: OpenSplit, options: Options, batch_size: int, ranks: int, parts: int = 1, batches: int = 1) -> str:
    """Why the training rows cannot fill so many batches, and what would. In a phase, `batch_size` may count parts."""
    rows, needed, tokens = train.rows.count, batches * batch_size * ranks // parts, train.tokens.size
    fixes = [f"batch_size={rows // (ranks * batches) * parts}"] if rows >= ranks * batches else []
    if isinstance(train.rows, Windows):
        seq_len = tokens - 1 - (needed - 1) * options.stride if options.stride else (tokens - 1) // needed
        fixes += [f"seq_len={seq_len}"] if seq_len > 0 else []
    elif unfit := train.dropped - train.unanswered:
        fixes.append(f"a larger seq_len, since {unfit:,} examples were dropped")
    fix = f"Use {' or '.join(fixes)}, or add data." if fixes else "Add data, or hold less of it out."
    unit = "a batch" if batches == 1 else f"a step of {batches} batches"
    return (
        f"{tokens:,} training tokens give {rows:,} rows at seq_len={options.seq_len}, and {unit} takes "
        f"{needed:,} (batch_size={batch_size} on {counted(ranks, 'rank')}). {fix}"
    )


def check_room(trains: list[OpenSplit], cache: Cache, limit: int | None) -> None:
    """Refuse an order that would fill the disk with remote shards, or download them again and again."""
    total = at_once = largest_pairs = 0
    for train in trains:
        sizes = sorted(shard.file.size for shard in train.tokens.corpus.files if shard.file.remote)
        total += sum(sizes)
        at_once += sum(sizes if train.locality is None else sizes[-2 * train.locality.group :])  # a group and the next
        largest_pairs += sum(sizes[-2:])
    if limit is not None and at_once > limit:
        group = f"shuffle_shards={limit // largest_pairs} on each remote source, or " if limit >= largest_pairs else ""
        least = "" if group else f" With shuffle_shards=1, {largest_pairs} is enough."
        raise ConfigError(
            f"cache_limit is {limit:,} bytes, but this order reads from {at_once:,} bytes of remote shards at a "
            f"time, so they would be downloaded again and again. Set {group}cache_limit={at_once}.{least}"
        )
    if limit is None and total:
        with cache.writing():
            cache.root.mkdir(parents=True, exist_ok=True)
            room = shutil.disk_usage(cache.root).free + cache.copied_bytes()
        if total > room:
            raise ConfigError(
                f"The remote shards take {total:,} bytes, and {cache.root} has room for {room:,}. "
                f"Set cache_limit={room // 2} and shuffle_shards, so that they stream."
            )
