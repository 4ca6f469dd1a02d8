"""What can be refused only once the data is open."""

import shutil
import warnings
from collections.abc import Mapping

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.cache.store import Cache
from lm_datamodule.options import Options
from lm_datamodule.rows.windows import Windows
from lm_datamodule.sources.opened import OpenSource, OpenSplit
from lm_datamodule.sources.source import Source


def refuse_leaks(source: Source, members: Mapping[str, OpenSource]) -> None:
    """No file that is named for validation or testing may train: in any member, under any name."""
    if all(own.collection is member.train.collection for member in members.values() for own in member.splits.values()):
        return
    trained = {
        digest: source.about(name, f"the same content trains as {file}")
        for name, member in members.items()
        if source.trains_on(name)
        for file, digest in _known_contents(member.train)
    }
    for name, member in members.items():
        for split, opened in member.splits.items():
            for file, digest in opened.collection.contents if opened.collection is not member.train.collection else ():
                digest = digest if digest in trained or member.train.groups else file
                if digest in trained:
                    held_out = source.about(name, f"{file} is {split} data")
                    raise ConfigError(
                        f"Evaluation would see training data: {held_out}, but {trained[digest]}. Leave it out of one."
                    )


def _known_contents(train: OpenSplit) -> list[tuple[str, str]]:
    """A stream's files are not hashed, so only their names can show that another source holds one out."""
    return [(file, digest if train.groups is None else file) for file, digest in train.collection.contents]


def warn_of_unequal_splits(source: Source, members: Mapping[str, OpenSource]) -> None:
    """Members that share a file and hold out different fractions of it train on each other's held-out data.

    It is no error, since every way out changes the training rows, and so would stop a run from resuming.
    """
    holders: dict[str, tuple[str, list[float | None]]] = {}
    for name, member in members.items():
        held = [member.identity.get(option) for option in ("val_fraction", "test_fraction")]
        for file, digest in _known_contents(member.train) if len(members) > 1 else ():
            other, theirs = holders.setdefault(digest, (name, held))
            if theirs != held and source.trains_on(name if any(theirs) else other):
                warnings.warn(
                    f'Sources "{other}" and "{name}" both read {file}, but hold out different parts of it, so '
                    "evaluation sees training data. Give both a val_path, or neither, and likewise a test_path.",
                    stacklevel=2,
                )
                return


def shortage(train: OpenSplit, options: Options, batch_size: int, ranks: int, parts: int = 1) -> str:
    """Why the training rows cannot fill a batch, and what would. In a phase, `batch_size` may count parts of rows."""
    rows, needed, tokens = train.rows.count, batch_size * ranks // parts, train.stream.size
    fixes = [f"batch_size={rows // ranks * parts}"] if rows >= ranks else []
    if isinstance(train.rows, Windows):
        seq_len = tokens - 1 - (needed - 1) * options.stride if options.stride else (tokens - 1) // needed
        fixes += [f"seq_len={seq_len}"] if seq_len > 0 else []
    elif unfit := train.dropped - train.unanswered:
        fixes.append(f"a larger seq_len, since {unfit:,} examples were dropped")
    fix = f"Use {' or '.join(fixes)}, or add data." if fixes else "Add data, or hold less of it out."
    return (
        f"{tokens:,} training tokens give {rows:,} rows at seq_len={options.seq_len}, and a batch takes "
        f"{needed:,} (batch_size={batch_size} on {ranks} rank{'s' * (ranks > 1)}). {fix}"
    )


def check_room(trains: list[OpenSplit], cache: Cache, limit: int | None) -> None:
    """Refuse an order that would fill the disk with remote shards, or download them again and again."""
    total = at_once = largest_pairs = 0
    for train in trains:
        sizes = sorted(shard.file.size for shard in train.stream.corpus.files if shard.file.remote)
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
