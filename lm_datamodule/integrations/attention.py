"""From `document_ids` to what attention kernels take, so that no token sees another document."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def sdpa_mask(document_ids: torch.Tensor) -> torch.Tensor:
    """[B, 1, T, T], True where a query may attend: causal within each document. Pass it with `is_causal=False`."""
    return (document_ids[:, :, None] == document_ids[:, None, :]).tril()[:, None]


def flex_mask(document_ids: torch.Tensor) -> "BlockMask":
    """The same mask for `flex_attention(..., block_mask=)`."""
    from torch.nn.attention.flex_attention import create_block_mask

    def may_attend(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (query >= key) & (document_ids[row, query] == document_ids[row, key])

    rows, width = document_ids.shape
    return create_block_mask(may_attend, rows, None, width, width, device=document_ids.device)


def cu_seqlens(document_ids: torch.Tensor) -> torch.Tensor:
    """The int32 edges of the documents in the batch flattened to [B * T], from 0 to B * T, for varlen kernels."""
    is_start = torch.ones_like(document_ids, dtype=torch.bool)
    is_start[:, 1:] = document_ids[:, 1:] != document_ids[:, :-1]
    return torch.cat([is_start.flatten(), is_start.new_ones(1)]).nonzero().flatten().to(torch.int32)
