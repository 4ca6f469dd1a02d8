"""An opened source or mix: its rows in each split, and their order."""

import shutil
from collections.abc import Sequence
from functools import cached_property

from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.hashing import order_key
from lm_datamodule.corpus.splits import Split
from lm_datamodule.order.batching import START, Cursor
from lm_datamodule.order.schedule import Change, Schedule
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.rows.block import Rows
from lm_datamodule.rows.mixed import Mixed
from lm_datamodule.sources.context import OpenContext, OpenSource, OpenSplit, Vocabulary
from lm_datamodule.sources.mix import Mix, Source, is_padded, members_of


def _of(name: str) -> str:
    return f' of source "{name}"' if name else ""


class OpenData:
    def __init__(self, source: Source, context: OpenContext) -> None:
        self.source, self.context = source, context
        self.mix = source if isinstance(source, Mix) else None
        if self.mix is not None:
            context.shared = self.vocabulary
        self.members: dict[str, OpenSource] = {name: m.open(context) for name, m in members_of(source).items()}
        self._refuse_leaks()
        self.sizes = {name: member.splits["train"].rows.count for name, member in self.members.items()}
        self.epoch_rows = (self.mix.epoch_rows if self.mix else None) or sum(self.sizes.values())
        options = context.options
        self.shuffles = {
            name: Shuffle(
                self.sizes[name],
                order_key(options.seed, name) if options.shuffle else None,
                member.splits["train"].locality,
            )
            for name, member in self.members.items()
        }

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.source.vocabulary(self.context)

    def has(self, split: Split) -> bool:
        return any(split in member.splits for member in self.members.values())

    @property
    def has_masks(self) -> bool:
        """Whether rows can hold padding, masked targets or several documents that are kept apart."""
        return self.context.segmented or is_padded(self.source)

    def epoch_batches(self, global_batch: int, accumulate: int) -> int:
        """A mix is endless, so its epoch can end on a whole optimizer step and leave no row out."""
        if self.mix is None:
            return self.epoch_rows // global_batch
        return max(1, self.epoch_rows // (global_batch * accumulate)) * accumulate

    def rows(self, split: Split) -> Rows:
        members = [member.splits[split].rows if split in member.splits else None for member in self.members.values()]
        return members[0] if self.mix is None and members[0] is not None else Mixed(members)

    def splits(self, split: Split) -> list[OpenSplit]:
        """That split of each source that has rows in it."""
        found = (member.splits.get(split) for member in self.members.values())
        return [opened for opened in found if opened is not None and opened.rows.count]

    def schedule(
        self, cursor: Cursor = START, past: Sequence[Change] = (), restarted: Sequence[str] = ()
    ) -> Schedule | None:
        if self.mix is None:
            return None
        for name in self.sizes:
            if not self.sizes[name] and self.mix.ever_draws(name):
                raise DataError(f'Mix source "{name}": {self.shortage(name, 1, 1)} Or give it the weight 0.')
        return Schedule(
            self.mix.plan(self.sizes, self.context.options.seq_len, cursor), past, cursor.consumed, restarted
        )

    def shortage(self, name: str, batch_size: int, ranks: int) -> str:
        """Why the source cannot fill a batch, and what would."""
        train, options = self.members[name].splits["train"], self.context.options
        rows, needed, tokens = train.rows.count, batch_size * ranks, train.stream.size
        fixes = [f"batch_size={rows // ranks}"] if rows >= ranks else []
        if "stride" in self.members[name].identity:
            seq_len = tokens - 1 - (needed - 1) * options.stride if options.stride else (tokens - 1) // needed
            fixes += [f"seq_len={seq_len}"] if seq_len > 0 else []
        elif train.dropped:
            fixes.append(f"a larger seq_len, since {train.dropped:,} examples were dropped")
        fix = f"Use {' or '.join(fixes)}, or add data." if fixes else "Add data, or hold less of it out."
        return (
            f"{tokens:,} training tokens give {rows:,} rows at seq_len={options.seq_len}, and a batch takes "
            f"{needed:,} (batch_size={batch_size} on {ranks} rank{'s' * (ranks > 1)}). {fix}"
        )

    def check_room(self) -> None:
        """Refuse an order that would download remote shards again and again."""
        needs, pairs = 0, 0
        for train in (member.splits["train"] for member in self.members.values()):
            sizes = sorted(shard.file.size for shard in train.stream.corpus.files if shard.file.remote)
            # The group that is being read, and the next.
            needs += sum(sizes if train.locality is None else sizes[-2 * train.locality.group :])
            pairs += sum(sizes[-2:])
        limit = self.context.options.cache_bytes
        if limit is not None and needs > limit:
            group = f"shuffle_shards={limit // pairs} on each remote source, or " if limit >= pairs else ""
            least = "" if group else f" With shuffle_shards=1, {pairs} is enough."
            raise ConfigError(
                f"cache_limit is {limit:,} bytes, but this order reads from {needs:,} bytes of remote shards at a "
                f"time, so they would be downloaded again and again. Set {group}cache_limit={needs}.{least}"
            )
        if limit is None and needs:
            self._check_disk()

    def _refuse_leaks(self) -> None:
        """No file that is named for validation or testing may train: in any source, under any name."""
        trained = {
            digest: (name, file)
            for name, member in self.members.items()
            if self.mix is None or self.mix.ever_draws(name)
            for file, digest in member.splits["train"].collection.contents
        }
        for name, member in self.members.items():
            for split, opened in member.splits.items():
                is_own = opened.collection is not member.splits["train"].collection
                for file, digest in opened.collection.contents if is_own else ():
                    if digest in trained:
                        other, twin = trained[digest]
                        raise ConfigError(
                            f"{file} is {split} data{_of(name)}, but the same content is training data{_of(other)}, "
                            f"in {twin}. Leave it out of one of them."
                        )

    def _check_disk(self) -> None:
        cache = self.context.cache
        files = [shard.file for m in self.members.values() for shard in m.splits["train"].stream.corpus.files]
        total = sum(file.size for file in files if file.remote)
        with cache.writing():
            cache.root.mkdir(parents=True, exist_ok=True)
            room = shutil.disk_usage(cache.root).free + cache.copied_bytes()
        if total > room:
            raise ConfigError(
                f"The remote shards take {total:,} bytes, and {cache.root} has room for {room:,}. "
                f"Set cache_limit={room // 2} and shuffle_shards, so that they stream."
            )
