"""The validation of a stream that release 0.2.0 began. Its checkpoints imply all of this."""

from collections.abc import Sequence

import numpy as np

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.hashing import order_key
from lm_datamodule.cache.entry import Entry
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.piece_encoder import PieceEncoder
from lm_datamodule.order.permutation import permute
from lm_datamodule.sources.split_rule import SplitRule
from lm_datamodule.sources.stream_validation import HeldShare, sample_of

_MOST_HELD_OUT, _LARGEST_TO_SPARE = 4, 0.3


def held_out_pieces(source: PieceEncoder, rule: SplitRule, fraction: float, named: Sequence[Encoded]) -> HeldShare:
    """A few whole pieces validate. Training leaves out those, and each duplicate of them or of the `named` files."""
    held = _chosen_pieces(source, fraction) if fraction else {}
    sample = sample_of(list(map(source.pieces.job, held)), list(held.values()), source) if held else None
    hashes = [rule.plain_hashes(encoded) for encoded in filter(None, [sample, *named])]
    dropped = np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]))
    return HeldShare(sample, dropped_hashes=dropped, pieces=list(held))


def _chosen_pieces(source: PieceEncoder, fraction: float) -> dict[int, Entry]:
    """A few pieces that have text, whatever the seed. A Parquet piece may turn out empty, or far larger than listed."""
    sizes, held = source.pieces.sizes, {}
    total, covered = int(sizes.sum()), 0
    for number in permute(np.arange(len(sizes)), len(sizes), order_key("held-out pieces")).tolist():
        if sizes[number] <= _LARGEST_TO_SPARE * total:
            (entry,) = source.entries([number])
            if entry.count("tokens") > 1 and entry.manifest["covered"] <= _LARGEST_TO_SPARE * total:
                held[number], covered = entry, covered + entry.manifest["covered"]
        if len(held) == _MOST_HELD_OUT or covered >= fraction * total:
            break
    if not held:
        raise ConfigError(
            f"The stream ({source.pieces.job(0)[0].input.name}) has too few pieces with text to hold one out for "
            "validation. Give it a val_path, set val_fraction=0, or leave out stream."
        )
    return held
