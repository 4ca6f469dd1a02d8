"""From a batch to what attention kernels take, so that no token sees another document or another branch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from lm_datamodule.base.errors import ConfigError

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def attention_ends(batch: Mapping[str, Any] | torch.Tensor) -> torch.Tensor:
    """[B, T], for a batch, its `document_ids` or its `attention_ends`: q sees key k where `k <= q < ends[k]`."""
    if isinstance(batch, torch.Tensor):
        documents = (batch != batch.roll(1, 1)).cumsum(1)
        return batch.where(_are_ends(batch), torch.searchsorted(documents, documents, right=True))
    if "attention_ends" in batch:
        return torch.as_tensor(batch["attention_ends"])
    if "position_ids" in batch:
        documents = (batch["position_ids"] == 0).cumsum(1)
    else:
        documents = torch.zeros_like(batch["input_ids"])
    return torch.searchsorted(documents, documents, right=True)


def sdpa_mask(batch: Mapping[str, Any] | torch.Tensor) -> torch.Tensor:
    """[B, 1, T, T], True where a query may attend, for a batch or its `document_ids`. Pass `is_causal=False`."""
    ends = attention_ends(batch)
    queries = torch.arange(ends.shape[1], device=ends.device)
    return (queries[:, None] < ends[:, None, :]).tril()[:, None]


def flex_mask(batch: Mapping[str, Any] | torch.Tensor) -> "BlockMask":
    """The same mask for `flex_attention(..., block_mask=)`."""
    from torch.nn.attention.flex_attention import create_block_mask

    ends = attention_ends(batch)

    def may_attend(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (query >= key) & (query < ends[row, key])

    rows, width = ends.shape
    return create_block_mask(may_attend, rows, None, width, width, device=ends.device)


def cu_seqlens(document_ids: torch.Tensor) -> torch.Tensor:
    """The int32 edges of the documents in the batch flattened to [B * T], from 0 to B * T, for varlen kernels."""
    if not isinstance(document_ids, torch.Tensor) or _are_ends(document_ids):
        raise ConfigError("cu_seqlens() takes document_ids. The trees of share_prefixes need sdpa_mask or flex_mask.")
    is_start = torch.ones_like(document_ids, dtype=torch.bool)
    is_start[:, 1:] = document_ids[:, 1:] != document_ids[:, :-1]
    return torch.cat([is_start.flatten(), is_start.new_ones(1)]).nonzero().flatten().to(torch.int32)


def _are_ends(values: torch.Tensor) -> torch.Tensor:
    """Every row of `attention_ends` ends in its width, which `document_ids` never reach."""
    return (values[:, -1] == values.shape[1]).all()
