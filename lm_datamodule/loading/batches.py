"""Blocks to batches of fresh int64 tensors, in each format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lm_datamodule.memory import Array
from lm_datamodule.options import BatchFormat
from lm_datamodule.rows.block import IGNORE, Block

_Widen = Callable[[Array], torch.Tensor]


class Batch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor


@dataclass(frozen=True)
class Form:
    """What a config's batches look like."""

    format: BatchFormat
    padded: bool
    trim: bool
    pin: bool


def batches_of(block: Block, size: int, form: Form, row_ids: Array | None = None) -> Iterator[Any]:
    """Each batch is widened only when it is asked for, while it is still in the processor's cache."""
    rows, width = len(block.tokens), block.tokens.shape[1] - 1
    lengths = np.full(rows, width) if block.lengths is None else block.lengths
    columns = {
        "input_ids": block.tokens[:, :-1],
        "targets": block.tokens[:, 1:] if block.targets is None else block.targets,
        "position_ids": block.position_ids,
        "document_ids": block.document_ids,
        "source_ids": block.source_ids,
        "row_ids": row_ids,
    }
    if form.padded:
        runs = np.stack([lengths, width - lengths], 1).ravel()
        columns["padding_mask"] = np.tile([False, True], rows).repeat(runs).reshape(rows, width)
    split = {key: array.reshape(-1, size, *array.shape[1:]) for key, array in columns.items() if array is not None}
    if block.targets is None:
        counts = [size * width] * (rows // size)
    else:
        counts = [max(1, np.count_nonzero(kept)) for kept in split["targets"] != IGNORE]
    if form.format == "dict" and not form.pin and len(split) == 2 and not form.trim:
        return _plain_batches(split["input_ids"], split["targets"], counts)
    widths = np.minimum(width, (lengths.reshape(-1, size).max(1) + 7) // 8 * 8).tolist() if form.trim else None
    return _any_batches(split, counts, widths, form)


def _plain_batches(inputs: Array, targets: Array, counts: list[int]) -> Iterator[dict[str, Any]]:
    """The commonest case, spelt out: at 8 x 256 a batch takes 3 microseconds, and every call shows."""
    tensor, wide = torch.from_numpy, np.dtype(np.int64)
    for x, y, count in zip(inputs, targets, counts):
        yield {"input_ids": tensor(x.astype(wide)), "targets": tensor(y.astype(wide)), "num_targets": int(count)}


def _any_batches(split: dict[str, Array], counts: list[int], widths: list[int] | None, form: Form) -> Iterator[Any]:
    widen = _pinned if form.pin else _fresh
    for number, (count, *parts) in enumerate(zip(counts, *split.values())):
        if widths is not None:
            parts = [part[:, : widths[number]] if part.ndim == 2 else part for part in parts]
        if form.format == "tuple":
            yield Batch(widen(parts[0]), widen(parts[1]))
        elif form.format == "hf":
            yield _for_transformers(dict(zip(split, parts)), int(count), widen)
        else:
            yield dict(zip(split, map(widen, parts)), num_targets=int(count))


def _fresh(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.astype(bool if array.dtype == bool else np.int64))


def _pinned(array: Array) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=torch.bool if array.dtype == bool else torch.int64, pin_memory=True)
    np.copyto(tensor.numpy(), array, casting="unsafe")
    return tensor


def _for_transformers(arrays: dict[str, Array], count: int, widen: _Widen) -> dict[str, Any]:
    inputs, targets = arrays["input_ids"], arrays["targets"]
    # transformers shifts `labels` itself and never reads the first, which is masked where the one after it is.
    labels = np.empty(inputs.shape, np.int32)
    labels[:, 1:] = targets[:, :-1]
    labels[:, 0] = np.where(targets[:, 0].astype(np.int32) == IGNORE, IGNORE, inputs[:, 0].astype(np.int32))
    batch: dict[str, Any] = {"input_ids": widen(inputs), "labels": widen(labels), "shift_labels": widen(targets)}
    batch["num_items_in_batch"] = count
    if "position_ids" in arrays:
        # Restarting positions isolate documents only where there is no attention_mask and no cache.
        positions = arrays["position_ids"]
        edges = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
        batch |= {"position_ids": widen(positions), "use_cache": False}
        for side in "qk":
            batch |= {f"cu_seq_lens_{side}": torch.tensor(edges), f"max_length_{side}": int(np.diff(edges).max())}
    elif "padding_mask" in arrays:
        batch["attention_mask"] = widen((~arrays["padding_mask"]).view(np.uint8))
    return batch | {key: widen(arrays[key]) for key in ("source_ids", "row_ids") if key in arrays}
