"""From a model's last hidden states to the losses of its targets, a tile of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from lm_datamodule.integrations.models import replaced

_TILE_LOGITS = 1 << 28  # in the model's dtype. Smaller tiles would add up the head's gradient more often
_KEPT_TILES = 2  # the others are computed again in the backward pass
_FLOAT_LOGITS = 1 << 25


def final_logits(logits: torch.Tensor, config: Any) -> torch.Tensor:
    """What families such as Cohere, Granite and Gemma do to their head's output. The probe checks it."""
    if (factor := getattr(config, "logit_scale", None)) not in (None, 1):
        logits = logits * factor
    if (divisor := getattr(config, "logits_scaling", None)) not in (None, 1):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits


def call_with_tiled_head(
    call: Callable[[], Any], model: Any, width: int, positions: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, Any]:
    """Return the losses of `targets`, which are at flat `positions` of rows of `width`, and the model's outputs.

    The work is done in place of the head's `forward`, where FSDP has gathered its weights and autocast is on.
    """
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    forward, losses = head.forward, []

    def score(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return logit_losses(final_logits(forward(hidden), config), targets)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def only_targets(_: Any, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        return at_positions(arguments[0], width, positions)[None]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def tiled(hidden: torch.Tensor) -> torch.Tensor:
        size = max(1, _TILE_LOGITS // config.vocab_size)
        tiles = list(zip(hidden.squeeze(0).split(size), targets.to(hidden.device).split(size)))
        recomputed = [checkpoint(score, *tile, use_reentrant=False) for tile in tiles[:-_KEPT_TILES]]
        losses.append(torch.cat(recomputed + [score(*tile) for tile in tiles[-_KEPT_TILES:]]))
        return losses[0][None, :, None].clone()

    with head.register_forward_pre_hook(only_targets, prepend=True), replaced(head, forward=tiled):
        outputs = call()
    # The model may scale or round what it takes for logits. For DDP and FSDP, the gradient must still pass it.
    return losses[0] + 0 * outputs.logits.flatten().to(losses[0].device), outputs


def at_positions(values: torch.Tensor, width: int, positions: torch.Tensor) -> torch.Tensor:
    """[B, T, n] to [positions, n]. Prompt tuning puts positions of its own before the last `width`."""
    return values[:, -width:].flatten(0, 1).index_select(0, positions.to(values.device))


def logit_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Cross-entropy in float32, which keeps no copy of the logits in that precision."""
    losses: torch.Tensor = _CrossEntropy.apply(logits, targets.to(logits.device))  # type: ignore[no-untyped-call]
    return losses


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        size = max(1, _FLOAT_LOGITS // logits.shape[1])
        parts = zip(logits.split(size), targets.split(size))
        losses = torch.cat([cross_entropy(part.float(), wanted, reduction="none") for part, wanted in parts])
        context.save_for_backward(logits, targets, losses)
        return losses

    @staticmethod
    def backward(context: Any, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, targets, losses = context.saved_tensors
        # Small probabilities would vanish in float16 before a scaled loss has made them large.
        gradient = logits.softmax(1, dtype=torch.float32 if logits.dtype == torch.float16 else None)
        # At the target it is p - 1, of which a rounded p would leave nothing where p is near 1.
        gradient.scatter_(1, targets[:, None], (-losses).expm1()[:, None].to(gradient.dtype))
        return gradient.mul_(weights[:, None]).to(logits.dtype), None
