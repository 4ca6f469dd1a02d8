"""The conventions that a stored run gives the sources of today's config, and the code that only old ones need."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.hashing import order_key
from lm_datamodule.cache.entry import Entry
from lm_datamodule.encoding.chunk_encoder import ChunkEncoder
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.order.permutation import permute
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.conventions import Conventions
from lm_datamodule.sources.split_rule import SplitRule
from lm_datamodule.sources.stream_validation import HeldShare, sample_of

_MAX_HELD_OUT_CHUNKS = 4
_MAX_CHUNK_SHARE = 0.3  # of the stream's bytes. A larger chunk is not held out


def context_for(context: OpenContext, state: Mapping[str, Any] | None) -> OpenContext:
    """Return the context in which the tokenizer's name means what it did in the state's run.

    A model has one tokenizer, so this holds for sources that are added too, unless no kind of source remains.
    """
    backends = {member.backend for member in context.source.members.values()}
    for fingerprint in reversed(state["sources"] if state else ()):  # sources that have left a Mix come earlier
        if fingerprint["backend"] in backends:
            shared = Conventions(tokenizer=fingerprint["conventions"]["tokenizer"])
            return dataclasses.replace(context, conventions=shared)
    return context


def conventions_for(context: OpenContext, state: Mapping[str, Any] | None) -> dict[str, Conventions]:
    """Return each member's conventions, in the context that `context_for` gives.

    A member that the state does not know gets those of a new run.
    """
    source = context.source
    stored = {fingerprint["name"]: fingerprint for fingerprint in state["sources"]} if state else {}
    found = {}
    for name, member in source.members.items():
        found[name] = new = member.conventions(context)
        fingerprint = stored.get(source.stored_name(name), {})
        if (fingerprint.get("backend"), fingerprint.get("stream", False)) == (member.backend, member.is_streamed):
            today = new.today and (fingerprint["conventions"].get("today") or new.today)
            kept = fingerprint["conventions"] | {"today": today, "tokenizer": new.tokenizer}
            found[name] = dataclasses.replace(new, **kept, hold_out_chunks=_hold_out_chunks)
    return found


def _hold_out_chunks(source: ChunkEncoder, rule: SplitRule, fraction: float, named: Sequence[Encoded]) -> HeldShare:
    """Validate a stream on a few whole chunks, as release 0.2.0 did. Its checkpoints depend on every detail.

    Training leaves out those chunks, and each duplicate of their documents or of the `named` files.
    """
    held = _choose_chunks(source, fraction) if fraction else {}
    sample = sample_of([source.chunks[number] for number in held], list(held.values()), source) if held else None
    hashes = [rule.plain_hashes(encoded) for encoded in filter(None, [sample, *named])]
    dropped = np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]))
    return HeldShare(sample, dropped_hashes=dropped, chunks=list(held))


def _choose_chunks(source: ChunkEncoder, fraction: float) -> dict[int, Entry]:
    """Choose a few chunks that have text, whatever the seed. A Parquet chunk may be empty, or larger than listed."""
    sizes, held = source.chunks.sizes, {}
    total, covered = int(sizes.sum()), 0
    for number in permute(np.arange(len(sizes)), len(sizes), order_key("held-out pieces")).tolist():
        if sizes[number] <= _MAX_CHUNK_SHARE * total:
            (entry,) = source.entries([number])
            if entry.count("tokens") > 1 and entry.manifest["covered"] <= _MAX_CHUNK_SHARE * total:
                held[number], covered = entry, covered + entry.manifest["covered"]
        if len(held) == _MAX_HELD_OUT_CHUNKS or covered >= fraction * total:
            break
    if not held:
        raise ConfigError(
            f"The stream ({source.chunks[0][0].input.name}) has too few chunks with text to hold one out for "
            "validation. Give it a val_path, set val_fraction=0, or leave out stream."
        )
    return held
