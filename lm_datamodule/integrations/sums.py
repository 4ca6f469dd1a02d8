"""From a value for each target of a batch to a sum for each example."""

from collections.abc import Mapping
from typing import Any

import torch

from lm_datamodule.base.errors import ConfigError


def example_sums(values: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """Return the sum over the targets of each example: a tensor of `num_examples`.

    `values` has the shape of the batch's targets, such as their log-probabilities. Sums are in float32 at the least.
    """
    if "example_ids" in batch:
        ids, count = batch["example_ids"], batch["num_examples"]
    elif "side_ids" in batch:
        ids, count = batch["side_ids"], 2 * batch["num_pairs"]
    else:
        raise ConfigError("example_sums() takes a batch that has example_ids. Give the source carry=[].")
    if values.shape not in (ids.shape, (ids.numel(),)):
        raise ConfigError(
            f"The sums take a value for each target, {list(ids.shape)}, and got {list(values.shape)}. "
            "The targets are already shifted, so cut no column off the logits."
        )
    values = values.flatten().to(torch.promote_types(values.dtype, torch.float32))
    # The first sum takes all that is no target, so that even a NaN there does no harm.
    return values.new_zeros(1 + count).index_add(0, ids.flatten() + 1, values)[1:]


def pair_sums(values: torch.Tensor, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `example_sums` of the chosen sides, and of the rejected sides: two tensors of `num_pairs`."""
    if "side_ids" not in batch:
        raise ConfigError("pair_sums() takes a batch of Pairs, which has side_ids.")
    sums = example_sums(values, batch)
    return sums[::2], sums[1::2]
