"""How Text opens as a stream: from the listing alone, but for its held-out data."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.hashing import byte_hashes, content_key, order_key
from lm_datamodule.base.storage import File
from lm_datamodule.cache.bounded import BoundedCache
from lm_datamodule.cache.entry import Entry
from lm_datamodule.cache.store import Cache
from lm_datamodule.corpus.corpus import Corpus
from lm_datamodule.corpus.indexed_corpus import FileFingerprints, Place
from lm_datamodule.corpus.split_tokens import SplitTokens, spans_of
from lm_datamodule.corpus.splits import Split, spans_of_chosen
from lm_datamodule.encoding.chunk_encoder import ChunkEncoder
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.encoder import Encoder
from lm_datamodule.order.groups import ChunkOrder
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.stream_chunks import StreamChunks
from lm_datamodule.rows.grouped import GroupedRows
from lm_datamodule.rows.windows import COUNTED_ROWS
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.groups import StreamGroups
from lm_datamodule.sources.opened import OpenSource, OpenSplit
from lm_datamodule.sources.split_rule import SplitRule
from lm_datamodule.sources.stream_validation import HeldShare, held_share
from lm_datamodule.sources.windowed import RowCutter

_GROUP_BYTES_PER_COLUMN = 128  # checkpoints imply this
_SAMPLED_FILES, _SAMPLE_BYTES = 10_000, 4096  # and these
_DEFAULT_LIMIT = 4 * 10**9


@dataclass(frozen=True)
class _Listed:
    """The `IndexedCorpus` of a stream as a whole. Its tokens are in its groups."""

    contents: list[tuple[str, str]]
    corpus: Corpus
    key: str = ""
    index: None = None

    def places(self, start: int, stop: int) -> list[Place]:
        return []


@dataclass(frozen=True)
class _Training:
    """What becomes of each group once it is encoded."""

    cutter: RowCutter
    cache: Cache
    rule: SplitRule
    share: HeldShare
    room: int | None
    """What `cache_limit` leaves for the groups, if it is set."""
    check_first: Callable[[Encoded], None] | None

    def check(self, number: int, encoded: Encoded, entries: Sequence[Entry]) -> None:
        if self.room is not None and (size := sum(entry.manifest["bytes"] for entry in entries)) > self.room:
            raise ConfigError(
                f"cache_limit leaves {self.room:,} bytes for this stream, and a group of {len(entries)} of its chunks "
                f"takes {size:,}. Raise it to three times that."
            )
        if self.check_first is not None and not number:
            self.check_first(encoded)

    def rows(self, encoded: Encoded) -> OpenSplit:
        spans = spans_of([0], [0])
        if encoded.documents:
            is_kept = ~self.share.leaves_out(self.rule.plain_hashes(encoded))
            spans = spans_of_chosen(encoded.index["starts"], encoded.corpus.size, is_kept)
        return self.cutter.split(encoded, SplitTokens(encoded.corpus, spans), "train", self.cache)


def open_stream(
    inputs: Sequence[FileInput],
    held_out: Mapping[Split, Encoded],
    encoder: Encoder,
    cutter: RowCutter,
    rule: SplitRule,
    context: OpenContext,
    group_size: int,
    check_first: Callable[[Encoded], None] | None,
) -> OpenSource:
    """`held_out` has the splits with files of their own. `check_first` is given the first group."""
    options, chunks, limit = context.options, StreamChunks(inputs), context.options.cache_bytes
    val_fraction = 0.0 if "val" in held_out else float(options.val_fraction)
    source, conventions = ChunkEncoder(chunks, encoder, context.cache), context.conventions
    if conventions.stream_validation == "pieces" and conventions.hold_out_chunks is not None:
        share = conventions.hold_out_chunks(source, rule, val_fraction, list(held_out.values()))
    else:
        share = held_share(source, rule, val_fraction)
    training, total_bytes = np.delete(np.arange(len(chunks.sizes)), list(share.chunks)), int(chunks.sizes.sum())
    evaluated = {split: (encoded, spans_of([0], [encoded.corpus.size])) for split, encoded in held_out.items()}
    if (sample := share.sample) is not None:
        is_held_out = share.leaves_out(rule.plain_hashes(sample))
        evaluated["val"] = sample, spans_of_chosen(sample.index["starts"], sample.corpus.size, is_held_out)
        total_bytes -= sample.total("covered") if share.chunks else 0
        limit = None if limit is None else limit - sample.total("bytes")
    group_bytes = _checked_group_bytes(chunks, group_size, limit)
    cache = BoundedCache(context.cache, limit or max(_DEFAULT_LIMIT, 8 * group_bytes))
    each_group = _Training(cutter, cache, rule, share, limit, check_first)
    key = order_key(options.seed, "stream") if options.shuffle else None
    order = ChunkOrder(training, chunks.sizes[training], key, group_size, _GROUP_BYTES_PER_COLUMN * options.seq_len)
    groups = StreamGroups(order, ChunkEncoder(chunks, encoder, cache), total_bytes, each_group.rows, each_group.check)

    files = [input.file for input in inputs if input.size]
    listed = _Listed([(file.name, content_key(file.size)) for file in files], Corpus([], encoder.id_limit))
    rows = GroupedRows(groups, COUNTED_ROWS if options.isolate_documents and not cutter.packs else math.inf)
    splits: dict[Split, OpenSplit] = {
        "train": OpenSplit(rows, listed, SplitTokens(listed.corpus, spans_of([0], [0])), groups=groups)
    }
    for split, (encoded, spans) in sorted(evaluated.items(), reverse=True):
        splits[split] = cutter.split(encoded, SplitTokens(encoded.corpus, spans), split, cache)
    fingerprint: dict[str, Any] = {"stream": True, "shuffle_shards": group_size, "val_fraction": val_fraction}
    found = {"etags": FileFingerprints.of_etags(files), "samples": _samples(files, context.cache)}
    file_fingerprints = {kind: known for kind, known in found.items() if known.contents}
    return OpenSource(
        splits, fingerprint | cutter.fingerprint, file_fingerprints, may_overlap_itself=not rule.goes_by_keys
    )


def _samples(files: Sequence[File], cache: Cache) -> FileFingerprints:
    """Hashes of both ends of local files, which a resume could not otherwise tell from others of their size."""

    def sample(file: File) -> str:
        ends = file.read(0, _SAMPLE_BYTES), file.read(max(_SAMPLE_BYTES, file.size - _SAMPLE_BYTES), file.size)
        return content_key(*byte_hashes(ends))

    local = [number for number, file in enumerate(files) if not file.remote]
    numbers = sorted(heapq.nlargest(_SAMPLED_FILES, local, key=lambda number: files[number].size))
    hashes = cache.memo.about([files[number] for number in numbers], "ends", sample)
    return FileFingerprints(numbers, [(files[number].name, found) for number, found in zip(numbers, hashes)])


def _checked_group_bytes(chunks: StreamChunks, group_size: int, limit: int | None) -> int:
    """The stored bytes of the largest group. Two groups' tokens take about as much, so they must fit `limit`."""
    sizes = np.sort(chunks.sizes)[-group_size:]
    largest, total = int(sizes[-1]), int(sizes.sum())
    if limit is not None and largest > limit:
        name = chunks[int(chunks.sizes.argmax())][0].input.name
        raise ConfigError(
            f"A chunk of {name} has {largest:,} bytes, and cache_limit leaves {max(0, limit):,}. Raise it by "
            f"{3 * total - limit:,} or more. A compressed file is one chunk: smaller files need less."
        )
    if limit is not None and total > limit:
        raise ConfigError(
            f"cache_limit leaves {limit:,} bytes, but this stream reads from {total:,} bytes at a time. "
            f"Set shuffle_shards={max(1, limit // (3 * largest))}, or raise cache_limit by {3 * total - limit:,}."
        )
    return total
