"""A stream's validation: the documents of a bounded sample that fall in the hash share which training leaves out."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.background import Threads
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.hashing import content_key
from lm_datamodule.cache.entry import Entry
from lm_datamodule.encoding.chunk_encoder import ChunkEncoder
from lm_datamodule.encoding.chunks import get_or_build_entry
from lm_datamodule.encoding.documents import DocumentEncoder
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.stream_sample import sample_chunks
from lm_datamodule.sources.held_out import is_among
from lm_datamodule.sources.split_rule import MANY_RECORDS, SplitRule, common_keys

_REMOTE_THREADS, _LOCAL_THREADS = 16, min(4, os.cpu_count() or 1)
_WIDER_SHARES = (1 / 64, 1 / 8, 1)  # to find the nearest document in, without tokenizing all
_LARGEST_TO_SPARE = 0.3  # of the sample's tokens


@dataclass(frozen=True)
class HeldShare:
    """What a stream validates on, and which documents it therefore does not train on."""

    sample: Encoded | None = None
    """Its documents that `leaves_out` gives are the validation split."""
    below: int = 0
    """Training leaves out every hash below this, and those in `dropped_hashes`."""
    dropped_hashes: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    chunks: Sequence[int] = ()
    """Training leaves these out whole."""

    def leaves_out(self, hashes: Array) -> Array:
        return (hashes < np.uint64(self.below)) | is_among(hashes, self.dropped_hashes)


def held_share(source: ChunkEncoder, rule: SplitRule, fraction: float) -> HeldShare:
    """Where the share has no target in the sample, the document that is nearest to it is held out too."""
    if not fraction:
        return HeldShare()
    below = int(fraction * 2**64)
    if (sample := _read_sample(source, below)).corpus.size > 1:
        _refuse_common_keys(sample, rule)
        return HeldShare(sample, below)
    for wider in (share for share in _WIDER_SHARES if share > fraction and rule.split_by is None):
        sample = _read_sample(source, int(wider * 2**64) if wider < 1 else None)
        if sample.documents and len(spare := _hashes_to_spare(sample)):
            return HeldShare(sample, below, spare[:1])
    _refuse_common_keys(sample, rule)
    sample.stats.refuse_mostly_bad(len(sample.parts), sample.documents)
    reason = f'values of "{rule.split_by}"' if rule.split_by else "documents"
    if filtered := sample.stats.counts["filtered"]:
        reason += f" (filters left out {filtered:,} rows)"
    raise ConfigError(
        f"The stream ({source.chunks.inputs[0].name}) has too few {reason} to hold one out for validation. "
        "Give it a val_path, set val_fraction=0, or leave out stream."
    )


def sample_of(chunks: Sequence[list[InputPart]], entries: Sequence[Entry], source: ChunkEncoder) -> Encoded:
    encoded = Encoded(chunks, entries, source.encoder, source.cache)
    # Ranks compare these, and a local file has another stamp on each node.
    checksum, names = encoded.checksum, dict(encoded.contents)
    encoded.contents = [(name, content_key(checksum, number)) for number, name in enumerate(names)]
    return encoded


def _hashes_to_spare(sample: Encoded) -> Array:
    """Return, in ascending order, the hashes whose documents have a target and are no large part of the sample."""
    distinct, owners, counts = np.unique(sample.index["hashes"], return_inverse=True, return_counts=True)
    tokens = np.bincount(owners, np.diff(sample.index["starts"], append=sample.corpus.size))
    return distinct[(tokens > 1) & (tokens <= _LARGEST_TO_SPARE * sample.corpus.size) & (counts < MANY_RECORDS)]


def _refuse_common_keys(sample: Encoded, rule: SplitRule) -> None:
    """All the documents of such a key would validate, and none would train."""
    records = sample.documents + sample.stats.counts["not sampled"]
    if rule.split_by is None and sample.documents and len(common := common_keys(sample, records)):
        place = sample.place(int(np.argmax(sample.index["hashes"] == common[0])))
        raise ConfigError(
            f"{place}: many documents of the stream have this one's split key, which is its text or its template's "
            "longest field, so they would all validate. Set split_by to a column that tells them apart, or give "
            "a val_path."
        )


def _read_sample(source: ChunkEncoder, hashes_below: int | None) -> Encoded:
    assert isinstance(source.encoder, DocumentEncoder)
    chunks, encoder = (
        sample_chunks(source.chunks.inputs),
        dataclasses.replace(source.encoder, hashes_below=hashes_below),
    )
    with Threads(_REMOTE_THREADS if source.chunks.inputs[0].file.remote else _LOCAL_THREADS) as pool:
        return sample_of(
            chunks, list(pool.map(lambda chunk: get_or_build_entry(chunk, encoder, source.cache), chunks)), source
        )
