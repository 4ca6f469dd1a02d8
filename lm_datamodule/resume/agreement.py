"""The check that all ranks would take their slices of the same batches."""

from collections.abc import Callable
from typing import Any

from lm_datamodule.base.errors import DataError
from lm_datamodule.base.hashing import content_key
from lm_datamodule.resume.fingerprints import fingerprints_of
from lm_datamodule.sources.open_data import OpenData

_UNKNOWN = 0


def check_agreement(
    data: OpenData, batch_size: int, accumulate: int, all_gather: Callable[[list[int]], list[list[int]]]
) -> None:
    """Raise if the ranks differ in data or options. `all_gather` takes this rank's numbers and gives every rank's."""
    options, fingerprints = data.options, fingerprints_of(data)
    file_fingerprints = [fingerprint.pop("evidence").get("shards") for fingerprint in fingerprints.values()]
    for fingerprint in fingerprints.values():
        del fingerprint["weights"]  # they are compared below, under their own name
    held_out = {
        f"{set_name}/{name}": [
            [split, opened.rows.count, [digest for _, digest in opened.indexed_corpus.contents]]
            for split, opened in member.splits.items()
        ]
        for set_name, data_set in {"": data, **data.eval_sets}.items()
        for name, member in data_set.members.items()
    }
    evaluation = [held_out, list(data.eval_sets), options.eval_stride, options.eval_tokens, options.eval_seq_len]
    facts: dict[str, Any] = {
        "the training data or its options": list(fingerprints.values()),
        "the content of the shards": file_fingerprints
        if any(file_fingerprints)
        else None,  # a rank that streams them has no hashes
        "the evaluation data or its options": evaluation,
        "the Mix's weights, caps, phases or epoch_rows": [
            data.source.with_members({name: {} for name in data.members})
        ],
        "batch_size": batch_size,
        "max_tokens, phases or skip": [options.max_tokens, options.phases, options.skip],
        "the number of accumulated batches": accumulate,
        "balance or trim_padding": options.balance and data.batch_cost,
    }
    hashes_by_rank = all_gather([_UNKNOWN if fact is None else _short_hash(fact) for fact in facts.values()])
    for subject, hashes in zip(facts, zip(*hashes_by_rank)):
        ranks = [rank for rank, value in enumerate(hashes) if value != _UNKNOWN]
        for rank in ranks:
            if hashes[rank] != hashes[ranks[0]]:
                raise DataError(
                    f"Rank {rank} has other data or options than rank {ranks[0]}: they differ in {subject}. "
                    "Give every node the same files and config."
                )


def _short_hash(fact: Any) -> int:
    """Return a hash that fits in an int64 tensor."""
    return int(content_key(fact)[:15], 16)
