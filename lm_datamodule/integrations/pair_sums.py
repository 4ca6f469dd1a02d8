"""From a value for each target of a batch of pairs to a sum for each side."""

from collections.abc import Mapping
from typing import Any

import torch

from lm_datamodule.base.errors import ConfigError


def pair_sums(values: torch.Tensor, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The sums over the targets of each pair's chosen side, and of its rejected side: two tensors of `num_pairs`.

    `values` has the shape of the batch's targets, such as their log-probabilities. Sums are in float32 at the least.
    """
    if "side_ids" not in batch:
        raise ConfigError("pair_sums() takes a batch of Pairs, which has side_ids.")
    sides = batch["side_ids"]
    if values.shape not in (sides.shape, (sides.numel(),)):
        raise ConfigError(
            f"pair_sums() takes a value for each target, {list(sides.shape)}, and got {list(values.shape)}. "
            "The targets are already shifted, so cut no column off the logits."
        )
    values = values.flatten().to(torch.promote_types(values.dtype, torch.float32))
    # The first sum takes all that is no target, so that even a NaN there does no harm.
    sums = values.new_zeros(1 + 2 * batch["num_pairs"]).index_add(0, sides.flatten() + 1, values)
    return sums[1::2], sums[2::2]
