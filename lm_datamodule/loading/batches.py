"""Blocks to batches of fresh int64 tensors, in each format. All that can be is worked out a block at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from lm_datamodule.base.arrays import Array, edges_of
from lm_datamodule.loading.blocks import BlockRequest
from lm_datamodule.loading.example_keys import find_examples
from lm_datamodule.loading.example_table import ExampleTable
from lm_datamodule.loading.tree_keys import attention_ends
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
    eval_set: str | None = None
    sides: int = 1
    """2 for pairs."""
    counts_examples: bool = False
    """The loss is a mean over examples or pairs, and not over targets."""
    examples: ExampleTable | None = None
    """Where batches say which targets are of which example or pair."""
    numbers_examples: bool = False
    has_trees: bool = False
    """Batches have `attention_ends` in place of `document_ids`."""


def batches_of(request: BlockRequest, block: Block, size: int, spec: BatchSpec) -> Iterator[Any]:
    """Return the block's batches of `size` rows."""
    lines_per_row = len(block.tokens) // len(request.rows)
    lines_per_batch = size * lines_per_row
    if request.row_ids is not None:
        block.named["row_ids"] = request.row_ids.repeat(lines_per_row)
    if spec.has_trees:
        del block.named["document_ids"]
        lengths = np.full(*block.named["position_ids"].shape) if block.lengths is None else block.lengths
        block.named["attention_ends"] = attention_ends(block.named["position_ids"], lengths)
    examples = None
    if spec.examples is not None:
        examples = find_examples(block, lines_per_batch, spec.examples)
        names = ["side_ids"] * (spec.sides > 1) + ["example_ids"] * spec.numbers_examples
        block.named |= dict.fromkeys(names, examples.ids)
    # As in TRL, a batch of padded pairs has all its chosen sides first.
    order = np.arange(len(block.tokens)).reshape(-1, size, lines_per_row).transpose(0, 2, 1).ravel()
    cutter = _Cutter(block.take(order) if lines_per_row > 1 else block, lines_per_batch, spec)
    if spec.format == "tuple":
        return map(Batch, cutter.tensors(cutter.inputs), cutter.tensors(cutter.targets))

    terms = examples.counts // spec.sides if examples and spec.counts_examples else cutter.target_counts
    divisors = request.loss_divisors or np.maximum(1.0, terms).tolist()
    columns = _dict_columns(cutter, divisors) if spec.format == "dict" else _hf_columns(cutter, divisors)
    if spec.sides > 1:
        columns["num_pairs"] = terms.tolist()
    if spec.eval_set is not None:
        columns["eval_set"] = repeat(spec.eval_set)
    keys = tuple(columns)
    batches = (dict(zip(keys, values)) for values in zip(*columns.values()))
    if examples is None or not spec.numbers_examples:
        return batches
    lines = order.argsort() % lines_per_batch
    return (
        batch | examples.keys_of(number, lines, batch["input_ids"].shape[1], spec.sides)
        for number, batch in enumerate(batches)
    )


class _Cutter:
    """Cuts the arrays of a block into batches."""

    def __init__(self, block: Block, lines_per_batch: int, spec: BatchSpec) -> None:
        self.block, self.spec, self._size = block, spec, lines_per_batch
        self.inputs = block.tokens[:, :-1]
        self.targets = block.tokens[:, 1:] if block.targets is None else block.targets
        self._lengths = np.full(*self.inputs.shape) if block.lengths is None else block.lengths
        self.target_counts = block.target_counts().reshape(-1, lines_per_batch).sum(1)

    def arrays(self, array: Array) -> Iterable[Array]:
        batches = array.reshape(-1, self._size, *array.shape[1:])
        if not self.spec.trim or array.ndim == 1:
            return batches
        widths = (self._lengths.reshape(-1, self._size).max(1) + 7) // 8 * 8
        return [batch[:, :width] for batch, width in zip(batches, widths.tolist())]

    def tensors(self, array: Array, dtype: type = np.int64) -> Iterator[torch.Tensor]:
        """A batch is widened only when it is asked for, so that it is still in the processor's cache when used."""
        if self.spec.pin:
            return (_pinned(batch, dtype) for batch in self.arrays(array))
        return (torch.from_numpy(batch.astype(dtype)) for batch in self.arrays(array))

    def padding(self) -> Array:
        runs = np.stack([self._lengths, self.inputs.shape[1] - self._lengths], 1).ravel()
        return np.tile([False, True], len(self.inputs)).repeat(runs).reshape(self.inputs.shape)


def _dict_columns(cutter: _Cutter, divisors: list[float]) -> dict[str, Iterable[Any]]:
    """Return each key of the batches, with its value in one batch after the other."""
    columns: dict[str, Iterable[Any]] = {
        "input_ids": cutter.tensors(cutter.inputs),
        "targets": cutter.tensors(cutter.targets),
        "num_targets": np.maximum(1, cutter.target_counts).tolist(),
        "loss_divisor": divisors,
    }
    if cutter.spec.padded:
        columns["padding_mask"] = cutter.tensors(cutter.padding(), bool)
    return columns | {key: cutter.tensors(array) for key, array in cutter.block.named.items()}


def _hf_columns(cutter: _Cutter, divisors: list[float]) -> dict[str, Iterable[Any]]:
    named = cutter.block.named
    columns: dict[str, Iterable[Any]] = {
        "input_ids": cutter.tensors(cutter.inputs),
        "labels": cutter.tensors(_unshifted(cutter.inputs, cutter.targets)),
        "shift_labels": cutter.tensors(cutter.targets),
        "num_items_in_batch": divisors,
    }
    if "position_ids" in named:
        # Restarting positions isolate documents only where there is no attention_mask and no cache.
        columns |= {"use_cache": repeat(False), **kernel_keys(cutter.arrays(named["position_ids"]))}
    elif cutter.spec.padded:
        columns["attention_mask"] = cutter.tensors(~cutter.padding())
    return columns | {key: cutter.tensors(array) for key, array in named.items() if key != "document_ids"}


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


def kernel_keys(positions: Iterable[Array]) -> dict[str, Iterable[Any]]:
    """Each batch's documents as flash attention takes them, and as the other layers of hybrid models do."""
    batches = list(positions)
    flat, batch_edges = np.concatenate(batches, axis=None), edges_of([batch.size for batch in batches])
    edges = np.append(np.flatnonzero(flat == 0), len(flat))  # of all documents in the block
    lengths, firsts = np.diff(edges), edges.searchsorted(batch_edges)
    longest = np.maximum.reduceat(lengths, firsts[:-1]).tolist()
    numbers = (np.arange(len(lengths)) - firsts[:-1].repeat(np.diff(firsts))).astype(np.int32).repeat(lengths)
    edges = edges.astype(np.int32)

    def edges_by_batch() -> Iterator[torch.Tensor]:
        return (torch.from_numpy(edges[low : high + 1] - edges[low]) for low, high in pairwise(firsts.tolist()))

    numbers_by_batch = (
        torch.from_numpy(numbers[start : start + batch.size].reshape(batch.shape).copy())
        for start, batch in zip(batch_edges.tolist(), batches)
    )
    keys = {"cu_seq_lens_q": edges_by_batch(), "cu_seq_lens_k": edges_by_batch(), "seq_idx": numbers_by_batch}
    return {**keys, "max_length_q": longest, "max_length_k": longest}
