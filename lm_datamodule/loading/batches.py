"""Blocks to batches of fresh int64 tensors, in each format.

At 8 x 256 a batch takes 3 microseconds, so every Python call per batch shows. The work is done a block at a time, and
chains of `map` hand the batches out.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from lm_datamodule.base.arrays import Array, edges_of
from lm_datamodule.loading.blocks import BlockRequest
from lm_datamodule.loading.pair_keys import paired
from lm_datamodule.options import BatchFormat
from lm_datamodule.rows.block import IGNORE, Block


class Batch(NamedTuple):
    """A batch in the "tuple" format. The targets are already shifted."""

    inputs: torch.Tensor
    targets: torch.Tensor


@dataclass(frozen=True)
class BatchSpec:
    """What a config's batches look like."""

    format: BatchFormat
    padded: bool
    trim: bool
    pin: bool
    paired: bool = False
    eval_set: str | None = None


def batches_of(request: BlockRequest, block: Block, size: int, spec: BatchSpec) -> Iterator[Any]:
    """The block's batches of `size` rows.

    Each is widened to int64 only when it is asked for, so that it is still in the processor's cache when it is used.
    """
    pairs, row_ids = paired(block, len(request.rows), size) if spec.paired else None, request.row_ids
    if pairs is not None:
        block, size = pairs.block, size * len(block.tokens) // len(request.rows)
        row_ids = None if row_ids is None else row_ids[pairs.rows]
    inputs = block.tokens[:, :-1]
    targets = block.tokens[:, 1:] if block.targets is None else block.targets
    rows, width = inputs.shape
    lengths = np.full(rows, width) if block.lengths is None else block.lengths

    def split(array: Array) -> Iterable[Array]:
        batches = array.reshape(-1, size, *array.shape[1:])
        if not spec.trim or array.ndim == 1:
            return batches
        widths = (lengths.reshape(-1, size).max(1) + 7) // 8 * 8
        return [batch[:, :own] for batch, own in zip(batches, widths.tolist())]

    def tensors(array: Array, dtype: type = np.int64) -> Iterator[torch.Tensor]:
        if spec.pin:
            return map(_pinned, split(array), repeat(dtype))
        return map(torch.from_numpy, map(np.ndarray.astype, split(array), repeat(np.dtype(dtype))))

    def padding() -> Array:
        runs = np.stack([lengths, width - lengths], 1).ravel()
        return np.tile([False, True], rows).repeat(runs).reshape(rows, width)

    if spec.format == "tuple":
        return map(Batch, tensors(inputs), tensors(targets))
    counts = np.maximum(1, block.target_counts().reshape(-1, size).sum(1)).tolist()
    divisors = request.loss_divisors or map(float, counts if pairs is None else np.maximum(1, pairs.pair_counts))
    columns: dict[str, Iterable[Any]] = {"input_ids": tensors(inputs)}
    if spec.format == "dict":
        columns |= {"targets": tensors(targets), "num_targets": counts, "loss_divisor": divisors}
        columns |= {"padding_mask": tensors(padding(), bool)} if spec.padded else {}
        columns |= {} if block.document_ids is None else {"document_ids": tensors(block.document_ids)}
    else:
        columns |= {"labels": tensors(_unshifted(inputs, targets)), "shift_labels": tensors(targets)}
        columns["num_items_in_batch"] = divisors
        if block.position_ids is not None:
            # Restarting positions isolate documents only where there is no attention_mask and no cache.
            columns |= {"use_cache": repeat(False), **_kernel_keys(split(block.position_ids))}
        elif spec.padded:
            columns["attention_mask"] = tensors(~padding())
    if pairs is not None:
        columns |= {"side_ids": tensors(pairs.side_ids), "num_pairs": pairs.pair_counts}
    if spec.eval_set is not None:
        columns["eval_set"] = repeat(spec.eval_set)
    optional = {"position_ids": block.position_ids, "source_ids": block.source_ids, "row_ids": row_ids}
    columns |= {key: tensors(array) for key, array in optional.items() if array is not None}
    return map(dict, map(zip, repeat(tuple(columns)), zip(*columns.values())))


def _pinned(array: Array, dtype: type) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=torch.bool if dtype is bool else torch.int64, pin_memory=True)
    np.copyto(tensor.numpy(), array, casting="unsafe")
    return tensor


def _unshifted(inputs: Array, targets: Array) -> Array:
    """transformers shifts `labels` itself and never reads the first, which is masked where the one after it is."""
    labels = np.empty(inputs.shape, np.int32)
    labels[:, 1:] = targets[:, :-1]
    labels[:, 0] = inputs[:, 0]
    labels[targets[:, 0] == IGNORE, 0] = IGNORE
    return labels


def _kernel_keys(positions: Iterable[Array]) -> dict[str, Iterable[Any]]:
    """Each batch's documents as flash attention takes them, and as the other layers of hybrid models do."""
    batches = list(positions)
    flat, batch_edges = np.concatenate(batches, axis=None), edges_of([batch.size for batch in batches])
    edges = np.append(np.flatnonzero(flat == 0), len(flat))  # of all documents in the block
    lengths, firsts = np.diff(edges), edges.searchsorted(batch_edges)
    longest = np.maximum.reduceat(lengths, firsts[:-1]).tolist()
    numbers = (np.arange(len(lengths)) - firsts[:-1].repeat(np.diff(firsts))).astype(np.int32).repeat(lengths)
    edges = edges.astype(np.int32)

    def own_edges() -> Iterator[torch.Tensor]:
        return (torch.from_numpy(edges[low : high + 1] - edges[low]) for low, high in pairwise(firsts.tolist()))

    own_numbers = (
        torch.from_numpy(numbers[start : start + batch.size].reshape(batch.shape).copy())
        for start, batch in zip(batch_edges.tolist(), batches)
    )
    keys = {"cu_seq_lens_q": own_edges(), "cu_seq_lens_k": own_edges(), "seq_idx": own_numbers}
    return {**keys, "max_length_q": longest, "max_length_k": longest}
